//! Checks of the names in a request that only the log or the extensions can answer.

use std::collections::BTreeSet;

use fascicle_wire::journal::Read;
use fascicle_wire::{Code, Fault, Filter};

use super::Thread;
use crate::{Cancel, Control, clip};

/// An invocation that a cancel has just missed is within this many entries of the end.
const RECENT_ENTRIES: u64 = 1000;
const QUOTED_BYTES: usize = 256;

impl Thread {
    pub(super) async fn check_names(&self, control: &Control) -> Result<(), Fault> {
        match control {
            Control::Settings(settings) => self.check_tools(settings.tools.as_deref().unwrap_or_default()).await,
            // Such a thread's state knows none of its entries, and no run waits for its actor.
            Control::Cancel(Cancel { invocation_id: Some(id), .. }) if self.is_plain() => {
                self.check_invocation(id).await
            }
            _ => Ok(()),
        }
    }

    async fn check_tools(&self, names: &[String]) -> Result<(), Fault> {
        if names.is_empty() {
            return Ok(());
        }
        let agent = self.agent()?;
        let mut known = BTreeSet::from_iter(agent.tool_names());
        for extension in self.extensions() {
            known.extend(extension.tool_names(&agent).await?);
        }
        let Some(unknown) = names.iter().find(|name| !known.contains(*name)) else { return Ok(()) };
        let known = if known.is_empty() { "none".into() } else { Vec::from_iter(known).join(", ") };
        let unknown = clip(unknown.clone(), QUOTED_BYTES);
        Err(Fault::bad_request(format_args!("tools: {} has no tool {unknown:?}; it has {known}", agent.name)))
    }

    /// Refuses an id that no entry has.
    pub(super) async fn check_invocation(&self, id: &str) -> Result<(), Fault> {
        if !self.is_plain() {
            self.committed().await?;
        }
        let recent = self.journal().thread(self.id()).await?.seq.saturating_sub(RECENT_ENTRIES);
        if !id.is_empty() && (self.has_entry_of(id, recent).await? || (recent > 0 && self.has_entry_of(id, 0).await?)) {
            return Ok(());
        }
        let id = clip(id.to_owned(), QUOTED_BYTES);
        Err(Fault::new(Code::NotFound, format_args!("the thread has no invocation {id:?}")))
    }

    async fn has_entry_of(&self, invocation: &str, after: u64) -> Result<bool, Fault> {
        let filter = Filter { without_deltas: true, invocation: Some(invocation.to_owned()), ..Filter::default() };
        let mut read = Read { thread: self.id().to_owned(), after, filter, max_entries: 1, max_bytes: 1 };
        loop {
            let slice = self.journal().read(read.clone()).await?;
            if !slice.runs.is_empty() || slice.through >= slice.head {
                return Ok(!slice.runs.is_empty());
            }
            read.after = slice.through;
        }
    }
}
