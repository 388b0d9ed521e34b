//! What is kept in memory of one group's log: where each entry stands, and the newest ones themselves.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use super::record::Change;
use crate::health::damage;
use crate::raft::{Entry, LogId, Vote};

/// How much is kept of entries that are already synced, for followers and the state machine.
const RECENT_BYTES: usize = 256 << 10;
/// What a recent entry costs beside its record.
const RECENT_OVERHEAD_BYTES: usize = 256;

#[derive(Default)]
pub struct GroupLog {
    pub vote: Option<Vote>,
    pub committed: Option<LogId>,
    pub purged: Option<LogId>,
    places: VecDeque<Place>,
    /// The entries of the last places. It holds at least every entry that is not yet written.
    recent: VecDeque<Entry>,
    recent_bytes: usize,
}

/// Where an entry's record stands.
#[derive(Clone, Copy)]
pub struct Place {
    pub log_id: LogId,
    pub position: u64,
    pub size: u32,
}

impl GroupLog {
    pub fn first(&self) -> Option<&Place> {
        self.places.front()
    }

    pub fn last(&self) -> Option<LogId> {
        self.places.back().map(|place| place.log_id).or(self.purged)
    }

    /// The last entry that stands before `position`, or that has `keep` entries after it.
    pub fn last_before(&self, position: u64, keep: usize) -> Option<LogId> {
        let count = self.places.partition_point(|place| place.position < position);
        Some(self.places[count.max(self.places.len().saturating_sub(keep)).checked_sub(1)?].log_id)
    }

    /// The entries in `range`, each with its content if that is in memory.
    pub fn entries(&self, range: Range<u64>) -> impl Iterator<Item = (&Place, Option<&Entry>)> {
        let first_recent = self.places.len() - self.recent.len();
        (self.offset(range.start)..self.offset(range.end))
            .map(move |at| (&self.places[at], at.checked_sub(first_recent).map(|at| &self.recent[at])))
    }

    /// Only recovery leaves out the `entry`, and then for every one.
    pub fn push(&mut self, place: Place, entry: Option<Entry>) -> io::Result<()> {
        let index = place.log_id.index;
        self.truncate(index);
        if let Some(last) = self.places.back().filter(|last| last.log_id.index + 1 != index) {
            return Err(damage(format_args!("Raft entry {index} follows entry {}", last.log_id.index)));
        }
        self.places.push_back(place);
        if let Some(entry) = entry {
            self.recent.push_back(entry);
            self.recent_bytes += place.cost_bytes();
        }
        Ok(())
    }

    pub fn change(&mut self, change: Change) {
        match change {
            Change::Vote(vote) => self.vote = Some(vote),
            Change::Committed(committed) => self.committed = committed,
            Change::Truncate { from } => self.truncate(from),
            Change::Purge(through) => {
                let count = self.offset(through.index + 1);
                while self.recent.len() > self.places.len() - count {
                    self.drop_oldest_recent();
                }
                self.places.drain(..count);
                self.purged = self.purged.max(Some(through));
            }
            Change::Forget => *self = Self { vote: self.vote, ..Self::default() },
        }
    }

    /// The changes that give a fresh log this one's state, entries aside.
    pub fn restatement(&self) -> impl Iterator<Item = Change> + use<> {
        [self.vote.map(Change::Vote), self.purged.map(Change::Purge), Some(Change::Committed(self.committed))]
            .into_iter()
            .flatten()
    }

    /// Lets go of entries that can be read back, which are those before `written`.
    pub fn trim(&mut self, written: u64) {
        while self.recent_bytes > RECENT_BYTES
            && self.recent.len() > 1
            && self.places[self.places.len() - self.recent.len()].position < written
        {
            self.drop_oldest_recent();
        }
    }

    fn drop_oldest_recent(&mut self) {
        self.recent_bytes -= self.places[self.places.len() - self.recent.len()].cost_bytes();
        self.recent.pop_front();
    }

    fn truncate(&mut self, from: u64) {
        while let Some(place) = self.places.pop_back_if(|place| place.log_id.index >= from) {
            if self.recent.pop_back().is_some() {
                self.recent_bytes -= place.cost_bytes();
            }
        }
    }

    /// How many entries come before `index`.
    fn offset(&self, index: u64) -> usize {
        let first = self.first().map_or(0, |place| place.log_id.index);
        index.saturating_sub(first).min(self.places.len() as u64) as usize
    }
}

impl Place {
    fn cost_bytes(&self) -> usize {
        self.size as usize + RECENT_OVERHEAD_BYTES
    }
}
