//! Reading a child's log as it grows.

use std::collections::VecDeque;
use std::time::Duration;

use fascicle_wire::journal::Read;
use fascicle_wire::{Entry, Fault, Filter, Kind};

use crate::Thread;

const PAGE_ENTRIES: u32 = 256;
const PAGE_BYTES: u32 = 256 << 10;
const RETRY: Duration = Duration::from_millis(50);

pub(super) struct Follower<'a> {
    /// Any thread of the child's shard.
    via: &'a Thread,
    child: &'a str,
    after: u64,
    wants: fn(Kind) -> bool,
    unread: VecDeque<Entry>,
}

pub(super) fn is_escalation(kind: Kind) -> bool {
    matches!(kind, Kind::CapsuleEscalating | Kind::EscalationResolved)
}

impl<'a> Follower<'a> {
    pub fn new(via: &'a Thread, child: &'a str, after: u64, wants: fn(Kind) -> bool) -> Self {
        Self { via, child, after, wants, unread: VecDeque::new() }
    }

    /// `None` once the child is closed. It is cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Entry>, Fault> {
        while self.unread.is_empty() {
            match self.read().await {
                Ok(true) => {}
                Ok(false) => break,
                // Should the shard have moved, this task stops with its thread.
                Err(fault) if fault.code.is_transient() => tokio::time::sleep(RETRY).await,
                Err(fault) => return Err(fault),
            }
        }
        Ok(self.unread.pop_front())
    }

    /// Says whether more may follow.
    async fn read(&mut self) -> Result<bool, Fault> {
        let journal = self.via.journal();
        journal.wait_past(self.child, self.after).await?;
        let filter = Filter { without_deltas: !(self.wants)(Kind::MessageDelta), ..Filter::default() };
        let (thread, after) = (self.child.to_owned(), self.after);
        let slice =
            journal.read(Read { thread, after, filter, max_entries: PAGE_ENTRIES, max_bytes: PAGE_BYTES }).await?;
        for (seq, record) in slice.runs.iter().flat_map(|run| run.iter()) {
            if record.kind().is_some_and(self.wants) {
                self.unread.push_back(record.to_entry(self.child, seq)?);
            }
        }
        self.after = slice.through;
        Ok(!slice.closed || slice.through < slice.head)
    }
}
