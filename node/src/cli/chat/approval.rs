//! Asks the person at the terminal about each escalation.

use std::time::Duration;

use anyhow::Context;
use fascicle_wire::payload::CapsuleEscalating;
use fascicle_wire::{Entry, Payload};

use super::Session;
use super::prompt::Typed;
use crate::cli::{escalations, terminal};

/// A question waits for this much silence, since the entries that follow it may hold its answer.
const SILENCE: Duration = Duration::from_millis(100);
const CHOICES: &str = "Type y to allow it, or n and perhaps a reason. Ctrl-D leaves it to someone else.";

impl Session {
    /// Keeps track of the escalations that are pending.
    pub(super) fn note(&mut self, entry: &Entry) {
        match &entry.payload {
            Payload::CapsuleEscalating(asked) if self.prompt.is_interactive() => self.asked.push_back(asked.clone()),
            Payload::EscalationResolved(done) => self.asked.retain(|asked| asked.escalation_id != done.escalation_id),
            _ => {}
        }
    }

    pub(super) async fn next_entry(&mut self) -> anyhow::Result<Entry> {
        loop {
            tokio::select! {
                biased;
                entry = self.entries.next() => return Ok(entry.context("the thread was closed")??),
                () = tokio::time::sleep(SILENCE), if !self.asked.is_empty() => {}
            }
            if let Some(asked) = self.asked.pop_front() {
                self.ask(asked).await?;
            }
        }
    }

    async fn ask(&mut self, asked: CapsuleEscalating) -> anyhow::Result<()> {
        // Whole, however long: what is cut from view could be what matters.
        terminal::line(format_args!("Allow {}?", escalations::describe(&asked.module, &asked.r#fn, &asked.args)))?;
        loop {
            self.screen.aside(CHOICES)?;
            let line = match self.prompt.read()? {
                Typed::Line(line) => line,
                Typed::Interrupt => return Ok(self.client.cancel(&self.thread).await?),
                Typed::End => return Ok(()),
            };
            let (word, reason) =
                line.trim().split_once(' ').map_or((line.trim(), None), |(word, rest)| (word, Some(rest)));
            let allow = match word.trim_end_matches([',', ':']).to_lowercase().as_str() {
                "y" | "yes" if reason.is_none() => true,
                "n" | "no" => false,
                _ => continue,
            };
            return match escalations::answer(&self.client, &asked.escalation_id, allow, reason).await {
                Ok(()) => Ok(()),
                // Somebody else may have answered, or this token may not. The invocation is still worth following.
                Err(fault) => self.screen.problem(fault),
            };
        }
    }
}
