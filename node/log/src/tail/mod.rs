//! The newest entries of each watched thread, in memory.
//!
//! A subscriber is a cursor into a tail, with no queue of its own. A tail may forget any of its entries, since a reader
//! that is behind it pages from history and then rejoins it.

#[cfg(test)]
mod tests;
mod waiting;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use bytes::Bytes;
use dashmap::DashMap;
use fascicle_wire::{Batch, BatchBuilder, Fault, Run};
use parking_lot::Mutex;

use self::waiting::Waiting;

/// The most that one tail keeps, however few there are.
const MAX_TAIL_BYTES: usize = 4 << 20;
/// What a tail keeps for each of its readers while they are all at the head, when it serves only those who join.
const KEPT_PER_READER_BYTES: usize = 1 << 10;
/// Small commits are joined up to this size while nobody reads them.
const SEGMENT_BYTES: usize = 32 << 10;
/// What a segment costs beside its entries.
const SEGMENT_OVERHEAD_BYTES: usize = 192;

/// Every watched thread's tail, under one budget.
pub struct Tails {
    by_thread: DashMap<Arc<str>, Weak<Tail>, foldhash::fast::RandomState>,
    count: AtomicUsize,
    opened: AtomicU64,
    budget_bytes: usize,
}

impl Tails {
    pub fn new(budget_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            by_thread: DashMap::default(),
            count: AtomicUsize::new(0),
            opened: AtomicU64::new(0),
            budget_bytes,
        })
    }

    /// Starts to watch a thread. Call it before reading the thread's head, then pass that to [`Tail::advance`]: an
    /// entry committed during the read would otherwise wake nobody.
    pub fn watch(self: &Arc<Self>, thread: &str) -> Watch {
        let mut slot = self.by_thread.entry(thread.into()).or_default();
        let tail = slot.upgrade().unwrap_or_else(|| {
            self.count.fetch_add(1, Relaxed);
            self.opened.fetch_add(1, AcqRel);
            let (thread, tails) = (slot.key().clone(), self.clone());
            let tail = Arc::new(Tail { thread, tails, next_watch: AtomicU64::new(0), state: Mutex::default() });
            *slot = Arc::downgrade(&tail);
            tail
        });
        drop(slot);
        Watch::new(tail)
    }

    /// The thread's tail, if someone watches it.
    #[inline]
    pub fn get(&self, thread: &str) -> Option<Arc<Tail>> {
        self.by_thread.get(thread)?.upgrade()
    }

    /// How many tails were ever opened. While it stays the same, an earlier [`get`](Self::get) missed none.
    #[inline]
    pub fn opened(&self) -> u64 {
        self.opened.load(Acquire)
    }

    /// Every tail, for when entries arrived without being published, as in a snapshot.
    pub fn all(&self) -> Vec<Arc<Tail>> {
        self.by_thread.iter().filter_map(|slot| slot.upgrade()).collect()
    }

    pub fn watched_threads(&self) -> usize {
        self.count.load(Relaxed)
    }
}

/// One thread's newest entries. It lives as long as someone holds it.
pub struct Tail {
    thread: Arc<str>,
    tails: Arc<Tails>,
    next_watch: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    head: u64,
    closed: bool,
    failed: Option<Fault>,
    /// With `open` after them, these are consecutive and end at `head`.
    segments: VecDeque<Arc<Segment>>,
    segment_bytes: usize,
    open: BatchBuilder,
    readers: usize,
    waiting: Waiting,
}

/// Consecutive entries, with the forms in which readers have asked for them.
pub struct Segment {
    pub run: Run,
    renderings: Mutex<Vec<(u64, Bytes)>>,
}

impl Tail {
    pub fn thread(&self) -> &Arc<str> {
        &self.thread
    }

    /// The last `seq` that this tail has heard of.
    pub fn head(&self) -> u64 {
        self.state.lock().head
    }

    /// The segment that has `seq`, if the tail still does.
    pub fn segment_with(&self, seq: u64) -> Option<Arc<Segment>> {
        let segments = &self.state.lock().segments;
        let at = segments.partition_point(|segment| segment.run.last() < seq);
        segments.get(at).filter(|segment| segment.run.first <= seq).cloned()
    }

    /// Shows committed entries, which history must already be able to serve. Repeats and gaps do no harm.
    pub fn publish(&self, first: u64, batch: &Batch) {
        let share_bytes = (self.tails.budget_bytes / self.tails.watched_threads().max(1)).min(MAX_TAIL_BYTES);
        let last = first + u64::from(batch.count()) - 1;
        self.change(|state| {
            if last <= state.head {
                return;
            }
            if state.readers > 0 && state.waiting.len() == state.readers {
                state.trim(state.readers * KEPT_PER_READER_BYTES);
            }
            let fits = batch.bytes().len() <= share_bytes;
            if first != state.head + 1 || !fits {
                state.forget();
            }
            if fits {
                // A copy, since the batch may be a small part of a large proposal.
                state.open.push_batch(batch);
            }
            state.head = last;
            if state.open.bytes().len() >= SEGMENT_BYTES.min(share_bytes) {
                state.seal();
            }
            state.trim(share_bytes);
        });
    }

    /// Says that history reaches `head`, and whether the thread is closed there.
    pub fn advance(&self, head: u64, closed: bool) {
        self.change(|state| {
            if head > state.head {
                state.forget();
                state.head = head;
            }
            state.closed |= closed;
        });
    }

    /// Ends every subscription, as when the thread is deleted.
    pub fn fail(&self, fault: Fault) {
        self.change(|state| {
            state.forget();
            state.failed = Some(fault);
        });
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        // Wakers only queue their task, so they are safe to call under the lock, and the map keeps its room.
        state.waiting.wake();
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.tails.by_thread.remove_if(&self.thread, |_, slot| slot.strong_count() == 0);
        self.tails.count.fetch_sub(1, Relaxed);
    }
}

impl State {
    fn forget(&mut self) {
        (self.segments, self.segment_bytes, self.open) = Default::default();
    }

    fn trim(&mut self, kept_bytes: usize) {
        while self.segment_bytes > kept_bytes
            && let Some(oldest) = self.segments.pop_front()
        {
            self.segment_bytes -= oldest.cost_bytes();
        }
    }

    fn seal(&mut self) {
        let batch = std::mem::take(&mut self.open).finish();
        if !batch.is_empty() {
            let segment = Segment::new(Run { first: self.head + 1 - u64::from(batch.count()), batch });
            self.segment_bytes += segment.cost_bytes();
            self.segments.push_back(segment);
        }
    }
}

impl Segment {
    /// Text is about four times the size of the records, so only a few forms are kept.
    const MAX_RENDERINGS: usize = 3;

    pub fn new(run: Run) -> Arc<Self> {
        Arc::new(Self { run, renderings: Mutex::default() })
    }

    /// The rendering that an earlier reader kept under `form`.
    pub fn rendering(&self, form: u64) -> Option<Bytes> {
        self.renderings.lock().iter().find(|(kept, _)| *kept == form).map(|(_, bytes)| bytes.clone())
    }

    pub fn keep_rendering(&self, form: u64, bytes: Bytes) {
        let mut renderings = self.renderings.lock();
        if renderings.len() < Self::MAX_RENDERINGS && renderings.iter().all(|(kept, _)| *kept != form) {
            renderings.push((form, bytes));
        }
    }

    fn cost_bytes(&self) -> usize {
        self.run.batch.bytes().len() + SEGMENT_OVERHEAD_BYTES
    }
}

/// Where a cursor stands in a tail.
#[derive(Debug, PartialEq)]
pub enum Position {
    /// The tail holds more after the cursor.
    Inside,
    /// The next entry is only in history.
    Behind,
    /// The cursor is at the head.
    Live,
    /// The cursor is at the last entry of a closed thread.
    Ended,
    Failed(Fault),
}

/// One reader's hold on a tail.
pub struct Watch {
    tail: Arc<Tail>,
    id: u64,
}

impl Watch {
    fn new(tail: Arc<Tail>) -> Self {
        tail.state.lock().readers += 1;
        Self { id: tail.next_watch.fetch_add(1, Relaxed), tail }
    }

    pub fn tail(&self) -> &Arc<Tail> {
        &self.tail
    }

    /// Hands `take` each segment with entries after `cursor` until it returns false, and says where that leaves the
    /// cursor. The first segment may start before the cursor. At [`Position::Live`], the next change wakes `waker`.
    ///
    /// `take` runs under the tail's lock, so it should only copy.
    pub fn read(&self, cursor: u64, waker: &Waker, mut take: impl FnMut(&Arc<Segment>) -> bool) -> Position {
        let mut state = self.tail.state.lock();
        if let Some(fault) = &state.failed {
            return Position::Failed(fault.clone());
        }
        if cursor < state.head {
            state.seal();
            if state.segments.front().is_none_or(|oldest| oldest.run.first > cursor + 1) {
                return Position::Behind;
            }
            // From the back, since nearly every reader is close to the head.
            let unread = state.segments.iter().rev().take_while(|segment| segment.run.last() > cursor).count();
            for segment in state.segments.range(state.segments.len() - unread..) {
                if !take(segment) && segment.run.last() < state.head {
                    return Position::Inside;
                }
            }
        }
        if state.closed {
            return Position::Ended;
        }
        state.waiting.insert(self.id, waker);
        Position::Live
    }

    /// A shorter way to [`Position::Live`] for a tail's only reader, when it lacks just a few new entries. They go to
    /// `take`, under the lock, and the tail forgets them, so nothing is allocated. False if it must [`read`](Self::read).
    #[inline]
    pub fn consume(&self, cursor: u64, waker: &Waker, take: impl FnOnce(&BatchBuilder)) -> bool {
        let mut state = self.tail.state.lock();
        let is_few = (1..=KEPT_PER_READER_BYTES).contains(&state.open.bytes().len());
        let is_next = cursor + u64::from(state.open.count()) == state.head;
        if !(state.readers == 1 && is_few && is_next && !state.closed && state.failed.is_none()) {
            return false;
        }
        take(&state.open);
        state.open.clear();
        state.trim(0);
        state.waiting.insert(self.id, waker);
        true
    }

    /// Waits for the segments after `cursor`, up to about `max_bytes`. With none, the position says why.
    pub async fn next(&self, cursor: u64, max_bytes: usize) -> (Vec<Arc<Segment>>, Position) {
        poll_fn(|cx| {
            let (mut segments, mut bytes) = (Vec::new(), 0);
            let position = self.read(cursor, cx.waker(), |segment| {
                segments.push(segment.clone());
                bytes += segment.run.batch.bytes().len();
                bytes < max_bytes
            });
            if segments.is_empty() && position == Position::Live {
                Poll::Pending
            } else {
                Poll::Ready((segments, position))
            }
        })
        .await
    }
}

impl Clone for Watch {
    fn clone(&self) -> Self {
        Self::new(self.tail.clone())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut state = self.tail.state.lock();
        state.readers -= 1;
        state.waiting.remove(self.id);
    }
}
