//! The required replies that a group still waits for. Each leaves here once: by its answer, or by a notice.

use std::collections::{BTreeMap, BTreeSet};

use fascicle_wire::journal::{Note, Table};
use fascicle_wire::payload::{CouncilReply, ReplyState};
use fascicle_wire::{Code, Fault};
use serde::{Deserialize, Serialize};

use super::index;
use crate::notes;

const MAX_AWAITED: usize = 1 << 16;

/// A request, required or not, that its recipient has not answered.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ask {
    pub entry_id: u64,
    /// The member to tell. A person reads the log instead.
    pub requester: Option<String>,
    pub is_required: bool,
    /// Pays for waking the requester, whoever paid for the answer.
    pub account: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Awaited {
    pub entry_id: u64,
    pub thread_id: u64,
    pub recipient: String,
    pub requester: Option<String>,
    pub due_ms: u64,
    pub hops: u32,
    pub account: Option<String>,
}

#[derive(Default)]
pub(super) struct Requests {
    awaited: BTreeMap<(u64, String), Awaited>,
    by_deadline: BTreeSet<(u64, u64, String)>,
}

impl Awaited {
    pub fn state_note(&self, state: ReplyState, entry_id: Option<u64>, reason: Option<String>) -> Note {
        let reply = CouncilReply { session_id: self.recipient.clone(), state, entry_id, reason };
        notes::put(Table::Council, index::replies(self.entry_id) + &self.recipient, &reply)
    }

    pub fn opening_notes(&self) -> [Note; 2] {
        let own = notes::put(Table::Council, index::awaited(self.entry_id, &self.recipient), self);
        [own, self.state_note(ReplyState::Pending, None, None)]
    }

    /// `by` is the entry of the answer, or of the notice.
    pub fn closing_notes(&self, state: ReplyState, by: u64, reason: Option<String>) -> [Note; 3] {
        [
            notes::remove(Table::Council, index::awaited(self.entry_id, &self.recipient)),
            notes::remove(Table::Council, index::ask(self.thread_id, &self.recipient, self.entry_id)),
            self.state_note(state, Some(by), reason),
        ]
    }
}

impl Requests {
    pub fn is_empty(&self) -> bool {
        self.awaited.is_empty()
    }

    pub fn check_room(&self, more: usize) -> Result<(), Fault> {
        if self.awaited.len() + more > MAX_AWAITED {
            return Err(Fault::new(Code::Busy, format_args!("the group already waits for {MAX_AWAITED} replies")));
        }
        Ok(())
    }

    pub fn insert(&mut self, awaited: Awaited) {
        self.by_deadline.insert((awaited.due_ms, awaited.entry_id, awaited.recipient.clone()));
        self.awaited.insert((awaited.entry_id, awaited.recipient.clone()), awaited);
    }

    pub fn get(&self, entry_id: u64, recipient: &str) -> Option<&Awaited> {
        self.awaited.get(&(entry_id, recipient.to_owned()))
    }

    pub fn remove(&mut self, entry_id: u64, recipient: &str) -> Option<Awaited> {
        let awaited = self.awaited.remove(&(entry_id, recipient.to_owned()))?;
        self.by_deadline.remove(&(awaited.due_ms, entry_id, recipient.to_owned()));
        Some(awaited)
    }

    pub fn next_deadline_ms(&self) -> Option<u64> {
        self.by_deadline.first().map(|(due_ms, ..)| *due_ms)
    }

    pub fn remove_overdue(&mut self, now_ms: u64) -> Vec<Awaited> {
        let overdue = self.by_deadline.iter().take_while(|(due_ms, ..)| *due_ms <= now_ms).cloned();
        let overdue: Vec<_> = overdue.collect();
        overdue.into_iter().filter_map(|(_, entry_id, recipient)| self.remove(entry_id, &recipient)).collect()
    }

    pub fn remove_all_to(&mut self, recipient: &str) -> Vec<Awaited> {
        let entries: Vec<_> = self.awaited.keys().filter(|(_, to)| to == recipient).map(|(id, _)| *id).collect();
        entries.into_iter().filter_map(|entry_id| self.remove(entry_id, recipient)).collect()
    }
}
