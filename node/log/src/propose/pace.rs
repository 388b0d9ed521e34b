//! Decides, for the whole node, when proposals may leave.
//!
//! A proposal costs about as much as a hundred writes in it, so a busy node must not send one for every few. Proposals
//! draw on a budget of time. While it lasts they leave at once, so an idle node waits on no timer. When it is spent a
//! gate closes until the budget is back, or until enough has gathered, and then all shards leave together.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// The longest that a write waits at the gate.
const BUDGET: Duration = Duration::from_millis(2);
/// What one proposal takes of the budget. It allows a round of the default twelve shards.
const COST: Duration = Duration::from_micros(170);
/// The gate opens early once this much waits, which is about 1,300 small appends.
const GATHERED_BYTES: usize = 192 << 10;
/// Writes without a fence are refused while this much is unanswered.
const MAX_UNANSWERED_BYTES: usize = 64 << 20;

pub struct Pace {
    /// Running totals, so that a write costs one atomic addition.
    arrived_bytes: AtomicUsize,
    departed_bytes: AtomicUsize,
    answered_bytes: AtomicUsize,
    gate: Mutex<Gate>,
    opened: Notify,
}

struct Gate {
    /// When the whole budget is back.
    repaid: Instant,
    closed: bool,
}

impl Default for Pace {
    fn default() -> Self {
        let (arrived_bytes, departed_bytes, answered_bytes, opened) = Default::default();
        let gate = Mutex::new(Gate { repaid: Instant::now(), closed: false });
        Self { arrived_bytes, departed_bytes, answered_bytes, gate, opened }
    }
}

impl Pace {
    #[inline]
    pub fn is_overloaded(&self) -> bool {
        self.since(&self.answered_bytes) >= MAX_UNANSWERED_BYTES
    }

    #[inline]
    pub fn arrive(&self, bytes: usize) {
        let departed = self.departed_bytes.load(Relaxed);
        let waiting = self.arrived_bytes.fetch_add(bytes, Relaxed).wrapping_sub(departed);
        if waiting < GATHERED_BYTES && waiting + bytes >= GATHERED_BYTES {
            self.open();
        }
    }

    /// Waits while the gate is closed.
    pub async fn pass(&self) {
        let opened = self.opened.notified();
        let repaid = match &*self.gate.lock() {
            Gate { closed: true, repaid } => *repaid,
            Gate { closed: false, .. } => return,
        };
        if Instant::now() < repaid
            && self.since(&self.departed_bytes) < GATHERED_BYTES
            && tokio::time::timeout_at(repaid, opened).await.is_ok()
        {
            return;
        }
        if self.gate.lock().repaid == repaid {
            self.open();
        }
    }

    pub fn depart(&self, bytes: usize, writes: usize) {
        self.departed_bytes.fetch_add(bytes, Relaxed);
        // A caller that waits for each answer before its next write has nothing to gather with.
        if writes == 1 && self.since(&self.answered_bytes) == bytes {
            return;
        }
        let (mut gate, now) = (self.gate.lock(), Instant::now());
        if !gate.closed {
            gate.repaid = (gate.repaid.max(now) + COST).min(now + BUDGET);
            gate.closed = gate.repaid + COST > now + BUDGET;
        }
    }

    pub fn answer(&self, bytes: usize) {
        self.answered_bytes.fetch_add(bytes, Relaxed);
    }

    fn open(&self) {
        *self.gate.lock() = Gate { repaid: Instant::now(), closed: false };
        self.opened.notify_waiters();
    }

    #[inline]
    fn since(&self, total: &AtomicUsize) -> usize {
        // In this order, since the other totals follow the arrivals.
        let total = total.load(Relaxed);
        self.arrived_bytes.load(Relaxed).saturating_sub(total)
    }
}
