//! Unanswered appends: sent in order, repeated in order, and each stored once.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use fascicle_wire::frame::{Append, Head};
use fascicle_wire::{Batch, Code, Fault};
use foldhash::HashMap;
use tokio::sync::oneshot;

/// More are refused as busy.
const MAX_PENDING: usize = 1 << 16;
const MAX_PENDING_BYTES: usize = 256 << 20;
/// How many may be sent from the oldest unanswered one on. The node remembers that many answers.
const WINDOW: usize = 4096;

pub(crate) type Reply = oneshot::Sender<Result<u64, Fault>>;

struct Pending {
    thread: String,
    batch: Batch,
    reply: Reply,
    /// It waits for the next retry.
    held: bool,
    failing_since: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Appends {
    pending: BTreeMap<u64, Pending>,
    pending_bytes: usize,
    by_thread: HashMap<String, VecDeque<u64>>,
    unsent: VecDeque<u64>,
    held: Vec<u64>,
    /// The ids sent so far from the oldest unanswered one on, answered or not.
    window: VecDeque<u64>,
}

impl Appends {
    pub fn push(&mut self, id: u64, thread: &str, batch: Batch, reply: Reply) {
        if self.pending.len() >= MAX_PENDING || self.pending_bytes >= MAX_PENDING_BYTES {
            let _ = reply.send(Err(Fault::new(Code::Busy, "too many appends are unanswered; await some, then retry")));
            return;
        }
        self.pending_bytes += batch.bytes().len();
        self.pending.insert(id, Pending { thread: thread.to_owned(), batch, reply, held: false, failing_since: None });
        self.unsent.push_back(id);
        match self.by_thread.get_mut(thread) {
            Some(ids) => ids.push_back(id),
            None => drop(self.by_thread.insert(thread.to_owned(), [id].into())),
        }
    }

    pub fn contains(&self, id: u64) -> bool {
        self.pending.contains_key(&id)
    }

    /// Writes frames until `out` is `room` long.
    pub fn write(&mut self, out: &mut Vec<u8>, room: usize) {
        let Some(&floor) = self.pending.keys().next() else { return self.unsent.clear() };
        while self.window.pop_front_if(|id| *id < floor).is_some() {}
        while out.len() < room
            && let Some(&id) = self.unsent.front()
        {
            if self.window.back().is_none_or(|&newest| id > newest) {
                if self.window.len() == WINDOW {
                    return;
                }
                self.window.push_back(id);
            }
            self.unsent.pop_front();
            let Some(pending) = self.pending.get(&id) else { continue };
            let ids = &self.by_thread[&pending.thread];
            let follows = ids.partition_point(|&other| other < id).checked_sub(1).map_or(0, |index| ids[index]);
            if !self.held.is_empty() && self.pending.get(&follows).is_some_and(|earlier| earlier.held) {
                self.hold(id);
            } else {
                Append { id, follows, floor, thread: pending.thread.clone() }.write(out, pending.batch.bytes());
            }
        }
    }

    pub fn answer(&mut self, id: u64, result: Result<u64, Fault>) {
        let Some(pending) = self.pending.remove(&id) else { return };
        self.pending_bytes -= pending.batch.bytes().len();
        if let Some(ids) = self.by_thread.get_mut(&pending.thread) {
            ids.remove(ids.partition_point(|&other| other < id));
            if ids.is_empty() {
                self.by_thread.remove(&pending.thread);
            }
        }
        let _ = pending.reply.send(result);
    }

    /// Keeps an append that failed for a passing reason until [`Self::retry`].
    pub fn hold(&mut self, id: u64) {
        if let Some(pending) = self.pending.get_mut(&id).filter(|pending| !pending.held) {
            pending.held = true;
            pending.failing_since.get_or_insert_with(Instant::now);
            self.held.push(id);
        }
    }

    pub fn hold_all(&mut self) {
        self.unsent.clear();
        self.pending.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.hold(id));
    }

    /// Queues the held appends again, but fails those for which `give_up`, given when they began to fail, has a fault.
    pub fn retry(&mut self, give_up: impl Fn(Instant) -> Option<Fault>) {
        for id in std::mem::take(&mut self.held) {
            let Some(pending) = self.pending.get_mut(&id) else { continue };
            pending.held = false;
            match pending.failing_since.and_then(&give_up) {
                Some(fault) => self.answer(id, Err(fault)),
                None => self.unsent.push_back(id),
            }
        }
        self.unsent.make_contiguous().sort_unstable();
    }
}
