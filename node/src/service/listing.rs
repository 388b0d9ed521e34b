//! What a list of threads can tell beyond the log's own rows: which are the most recently active, and which are held.

use std::cmp::Reverse;

use fascicle_actors::HELD_NOTE;
use fascicle_wire::api::{ThreadInfo, ThreadList};
use fascicle_wire::journal::Table;
use fascicle_wire::{Code, Fault};

use super::{Service, owner};
use crate::Caller;

/// Each shard answers with a whole page, of which only the lowest ids are kept, so few large ones cost least.
const SCAN_PAGE: usize = 8192;

impl Service {
    /// The most recently active first. It reads every thread's row, since an index would cost each append a write.
    pub async fn recent_threads(&self, caller: &Caller, limit: usize) -> Result<ThreadList, Fault> {
        let (mut recent, mut after) = (ThreadList::default(), None);
        loop {
            let page = self.threads(caller, after.as_deref(), SCAN_PAGE).await?;
            recent.threads.extend(page.threads);
            recent.threads.sort_by_key(|thread| Reverse(thread.updated_ms));
            recent.has_more |= recent.threads.len() > limit;
            recent.threads.truncate(limit);
            if !page.has_more {
                return Ok(recent);
            }
            after = page.next_cursor;
        }
    }

    /// It does not wake the thread.
    pub async fn is_held(&self, thread: &ThreadInfo) -> Result<bool, Fault> {
        if thread.closed || thread.agent.is_none() {
            return Ok(false);
        }
        match owner::patiently(false, || self.log().note(Table::State, &thread.id, HELD_NOTE)).await {
            Err(fault) if fault.code == Code::Gone => Ok(false),
            note => Ok(note?.is_some()),
        }
    }
}
