//! A conversation in the terminal. It shows a thread's log, so it can leave and come back at any point.

mod approval;
mod prompt;
mod screen;

use std::collections::VecDeque;

use anyhow::bail;
use clap::Args;
use fascicle_client::{Client, SubscribeOptions, Subscription, path_segment};
use fascicle_wire::payload::CapsuleEscalating;
use fascicle_wire::{Entry, Fault, Filter, Kind, Payload, Projection};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::prompt::{Prompt, Typed};
use self::screen::Screen;
use super::talk::{WhichThread, cancel};
use super::target::Target;

/// How far back a thread is read when it is resumed, and how many of those entries are shown.
const BACKLOG_SEQS: u64 = 20_000;
const BACKLOG_ENTRIES: usize = 200;
const HELP: &str = "Ctrl-C cancels an answer, Ctrl-D leaves, and /reset makes the model forget.";

/// Talks with an agent in the terminal. Ctrl-C cancels an answer, and Ctrl-D leaves
#[derive(Args)]
#[command(after_help = "Examples:\n  fascicle chat demo\n  fascicle chat helper --name notes")]
pub struct Chat {
    /// The agent's name. Every node has `demo`
    agent: String,

    #[command(flatten)]
    which: WhichThread,

    #[command(flatten)]
    target: Target,
}

struct Session {
    client: Client,
    thread: String,
    entries: Subscription,
    screen: Screen,
    prompt: Prompt,
    /// Escalations that nobody has answered, and that were not yet put to the person.
    asked: VecDeque<CapsuleEscalating>,
}

impl Chat {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.target.connect().await?;
        let thread = self.which.open(&client, &self.agent).await?;
        let (backlog, after) = backlog(&client, &thread).await?;
        let entries = client.subscribe(&thread, SubscribeOptions { after, ..Default::default() }).await?;
        let mut session =
            Session { client, thread, entries, screen: Screen::new(), prompt: Prompt::new()?, asked: VecDeque::new() };
        session.screen.aside(format_args!("{}, in thread {}", self.agent, session.thread))?;
        session.screen.aside(HELP)?;
        let talked = session.talk(backlog).await;
        session.screen.aside(format_args!("To go on: fascicle chat {} --thread {}", self.agent, session.thread))?;
        talked
    }
}

/// The last stored entries without their deltas, and the cursor from which an answer that still streams is whole.
async fn backlog(client: &Client, thread: &str) -> anyhow::Result<(VecDeque<Entry>, u64)> {
    let info = client.thread(thread).await?;
    let projection = Projection { filter: Filter { without_deltas: true, ..Filter::default() }, ..Default::default() };
    let after = info.seq.saturating_sub(BACKLOG_SEQS);
    let options = SubscribeOptions { after, follow: false, projection, ..Default::default() };
    let (mut stored, mut entries, mut streaming) = (client.subscribe(thread, options).await?, VecDeque::new(), None);
    while let Some(entry) = stored.next().await.transpose()? {
        match entry.kind() {
            Kind::ModelStart => streaming = Some(entry.time.seq),
            Kind::ModelEnd => streaming = None,
            _ => {}
        }
        entries.push_back(entry);
        entries.drain(..entries.len().saturating_sub(BACKLOG_ENTRIES));
    }
    let cursor = streaming.unwrap_or(entries.back().map_or(after, |last| last.time.seq));
    entries.retain(|entry| entry.time.seq <= cursor);
    Ok((entries, cursor))
}

impl Session {
    async fn talk(&mut self, backlog: VecDeque<Entry>) -> anyhow::Result<()> {
        for entry in backlog {
            if let Payload::UserMessage(message) = &entry.payload {
                self.prompt.remember(&message.content)?;
            }
            self.note(&entry);
            self.screen.show(&entry)?;
        }
        let mut interrupts = signal(SignalKind::interrupt())?;
        while let Some(running) = self.screen.running().map(str::to_owned) {
            self.follow(&running, &mut interrupts).await?;
        }
        loop {
            self.screen.gap()?;
            let done = match self.prompt.read()? {
                Typed::End => return Ok(()),
                Typed::Interrupt => self.screen.aside(HELP),
                Typed::Line(line) => match line.trim() {
                    "" => Ok(()),
                    "/exit" | "/quit" => return Ok(()),
                    "/help" => self.screen.aside(HELP),
                    "/reset" => self.reset().await,
                    _ => self.say(line).await,
                },
            };
            match done {
                // The line stays in the history, and the next try may work.
                Err(error) if error.is::<Fault>() && self.prompt.is_interactive() => {
                    self.screen.problem(format_args!("{error:#}"))?;
                }
                done => done?,
            }
        }
    }

    async fn say(&mut self, line: String) -> anyhow::Result<()> {
        // Before the message, so that no Ctrl-C is lost, and none from an earlier answer counts.
        let mut interrupts = signal(SignalKind::interrupt())?;
        let accepted = self.client.send(&self.thread, &line.into()).await?;
        self.screen.typed = Some(accepted.seq);
        match self.follow(&accepted.invocation_id, &mut interrupts).await? {
            _ if self.prompt.is_interactive() => Ok(()),
            // The lines that follow were written for an answer that never came.
            Payload::PathwayError(failure) => bail!("{}", failure.error),
            Payload::PathwayAbort(abort) => bail!("cancelled: {}", abort.reason.as_deref().unwrap_or("no reason")),
            _ => Ok(()),
        }
    }

    async fn reset(&mut self) -> anyhow::Result<()> {
        let path = format!("/v1/threads/{}/reset", path_segment(&self.thread));
        self.client.post::<IgnoredAny>(&path, &json!({})).await?;
        while self.show_next().await?.kind() != Kind::ContextReset {}
        Ok(())
    }

    /// Shows the thread up to the invocation's ending, which it gives. One Ctrl-C cancels it, and another stops waiting.
    async fn follow(&mut self, invocation: &str, interrupts: &mut Signal) -> anyhow::Result<Payload> {
        let (client, thread) = (self.client.clone(), self.thread.clone());
        let interrupted = async {
            interrupts.recv().await;
            tokio::select! {
                Err(error) = cancel(&client, &thread, invocation) => error,
                _ = interrupts.recv() => anyhow::anyhow!("interrupted"),
            }
        };
        let shown = async {
            loop {
                let entry = self.show_next().await?;
                if entry.kind().is_ending() && entry.invocation_id.as_deref() == Some(invocation) {
                    return Ok(entry.payload);
                }
            }
        };
        tokio::select! {
            shown = shown => shown,
            error = interrupted => Err(error),
        }
    }

    async fn show_next(&mut self) -> anyhow::Result<Entry> {
        let entry = self.next_entry().await?;
        self.note(&entry);
        self.screen.show(&entry).map(|()| entry)
    }
}
