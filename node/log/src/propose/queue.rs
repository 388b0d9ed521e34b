//! The writes that wait for a group's next proposal. They are encoded as they arrive.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fascicle_wire::journal::Written;
use fascicle_wire::{Code, Fault};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::encoding::Encoder;
use super::pace::{Load, Pace};

/// A proposal takes no further write past this size. A single larger write is staged in parts.
pub const PROPOSAL_BYTES: usize = 256 << 10;
/// What a waiting write costs beside its encoding.
const WRITE_OVERHEAD_BYTES: usize = 64;

/// Told what became of a write. It runs on a log thread, so it must be quick.
pub type Done = Box<dyn FnOnce(Result<Written, Fault>) + Send>;

/// It exists whether or not this node has a replica, and takes writes only while this node owns the group.
pub struct Queue {
    pace: Arc<Pace>,
    state: Mutex<State>,
    changed: Notify,
    closed: Notify,
    epoch: watch::Sender<Option<u64>>,
}

#[derive(Default)]
struct State {
    open: bool,
    /// Takes no more writes, but still proposes those that it has.
    sealed: bool,
    in_flight: bool,
    waiting: VecDeque<Gathering>,
    /// The bytes and writes of the last proposal, which the next is likely to need too.
    room: (usize, usize),
}

struct Gathering {
    encoder: Encoder,
    callers: Vec<Done>,
    load: Load,
    /// The round in which its first write arrived.
    round: u64,
}

/// The callers of a proposal that has left. Each is answered exactly once, even if this is dropped.
pub struct Callers {
    pace: Arc<Pace>,
    callers: Vec<Done>,
    load: Load,
}

impl Queue {
    pub fn new(pace: Arc<Pace>) -> Self {
        Self {
            pace,
            state: Mutex::default(),
            changed: Notify::new(),
            closed: Notify::new(),
            epoch: watch::Sender::default(),
        }
    }

    pub fn ownership(&self) -> watch::Receiver<Option<u64>> {
        self.epoch.subscribe()
    }

    /// Adds a write of about `size_bytes`, or gives `done` back if this node is not the owner.
    #[inline]
    pub fn push(&self, size_bytes: usize, encode: impl FnOnce(&mut Encoder), done: Done) -> Option<Done> {
        let mut state = self.state.lock();
        if !state.open || state.sealed {
            return Some(done);
        }
        let was_empty = state.waiting.is_empty();
        if state.waiting.back().is_none_or(|last| last.encoder.size() + size_bytes > PROPOSAL_BYTES) {
            let (bytes, writes) = state.room;
            let encoder = Encoder::with_capacity(bytes.max(size_bytes + WRITE_OVERHEAD_BYTES));
            let (callers, round) = (Vec::with_capacity(writes), self.pace.round());
            state.waiting.push_back(Gathering { encoder, callers, load: Load::default(), round });
        }
        let last = state.waiting.back_mut().expect("there is one now");
        let before = last.encoder.size();
        encode(&mut last.encoder);
        let cost_bytes = last.encoder.size() - before + WRITE_OVERHEAD_BYTES;
        last.load = Load { writes: last.load.writes + 1, bytes: last.load.bytes + cost_bytes };
        last.callers.push(done);
        self.pace.arrive(cost_bytes);
        drop(state);
        if was_empty {
            self.changed.notify_one();
        }
        None
    }

    /// The next proposal, once it may leave; `None` once the queue is closed.
    pub async fn next(&self, now_ms: impl Fn() -> u64) -> Option<(Bytes, Callers)> {
        loop {
            let round = self.pace.round();
            {
                let mut state = self.state.lock();
                if !state.open {
                    return None;
                }
                let next = state.waiting.pop_front_if(|next| self.pace.lets_go(next.round, next.load));
                state.in_flight = next.is_some();
                if let Some(next) = next {
                    state.room = (next.encoder.size().min(PROPOSAL_BYTES) * 5 / 4, next.callers.len() * 5 / 4);
                    drop(state);
                    let (encoder, callers) = self.depart(next);
                    return Some((encoder.finish(now_ms()), callers));
                }
            }
            self.pace.wait(round, &self.changed).await;
        }
    }

    pub fn open(&self, epoch: u64) {
        *self.state.lock() = State { open: true, ..State::default() };
        self.epoch.send_replace(Some(epoch));
    }

    pub fn is_open(&self) -> bool {
        self.epoch.borrow().is_some()
    }

    /// Resolves at the next [`close`](Self::close).
    pub fn closed(&self) -> impl Future<Output = ()> {
        self.closed.notified()
    }

    /// Gives up ownership for a handover, and waits up to `patience` until what was taken is answered. There is no new
    /// claim before the seal is dropped or the leader changes.
    pub async fn seal(&self, patience: Duration) -> Seal<'_> {
        let (seal, started) = (Seal(self), Instant::now());
        self.state.lock().sealed = true;
        self.epoch.send_if_modified(|epoch| epoch.take().is_some());
        let is_busy = |state: &State| state.in_flight || !state.waiting.is_empty();
        while is_busy(&self.state.lock()) && started.elapsed() < patience {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        seal
    }

    /// Gives up ownership, and refuses what has not left.
    pub fn close(&self) {
        let State { waiting, .. } = std::mem::take(&mut *self.state.lock());
        self.epoch.send_if_modified(|epoch| epoch.take().is_some());
        self.changed.notify_one();
        self.closed.notify_waiters();
        for gathering in waiting {
            self.depart(gathering).1.fail(&Fault::new(Code::NotOwner, "the shard changed its owner; try again"));
        }
    }

    fn depart(&self, Gathering { encoder, callers, load, .. }: Gathering) -> (Encoder, Callers) {
        self.pace.depart(load);
        (encoder, Callers { pace: self.pace.clone(), callers, load })
    }
}

pub struct Seal<'a>(&'a Queue);

impl Drop for Seal<'_> {
    fn drop(&mut self) {
        if self.0.state.lock().sealed {
            self.0.close();
        }
    }
}

impl Callers {
    pub fn answer(mut self, outcomes: impl IntoIterator<Item = Result<Written, Fault>>) {
        // Before the answers, since one may bring the caller's next write at once.
        self.pace.answer(std::mem::take(&mut self.load));
        let mut outcomes = outcomes.into_iter();
        for done in self.callers.drain(..) {
            done(outcomes.next().unwrap_or_else(|| Err(unknown())));
        }
    }

    pub fn fail(self, fault: &Fault) {
        self.answer(std::iter::repeat_with(|| Err(fault.clone())));
    }
}

impl Drop for Callers {
    fn drop(&mut self) {
        self.pace.answer(self.load);
        self.callers.drain(..).for_each(|done| done(Err(unknown())));
    }
}

pub fn unknown() -> Fault {
    Fault::unavailable("the shard lost its owner during the write, which may or may not be stored; repeat it")
}
