//! Decides, for the whole node, when proposals may leave.
//!
//! A proposal costs about as much as a hundred writes in it, so a busy node must not send one for every few. Proposals
//! draw on a budget of time. While it lasts they leave at once, so an idle node waits on no timer. When it is spent a
//! gate closes, and the shards leave together, in rounds. A round ends after a few milliseconds, or as soon as nearly as
//! many writes wait as were unanswered in the round before: callers that await their answers have nothing more to send.
//! If most of a crowd is not back by then, the round is given its time once more. The few would otherwise take each
//! shard's one place in flight, and the many wait behind them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// Also the shortest time that a round is given.
const BUDGET: Duration = Duration::from_millis(2);
/// With this many proposals in quick succession the gate closes, and after a round of fewer writes it opens.
const BUDGET_PROPOSALS: u32 = 12;
/// It also closes when this many writes are unanswered, as they are when each proposal takes long.
const CROWD_WRITES: usize = 64;
/// A round is given this much longer for each write of the last, since a node that busy has no time for small ones.
const TIME_PER_WRITE: Duration = Duration::from_micros(2);
const MAX_TIME_FOR_WRITES: Duration = Duration::from_millis(6);
/// And longer by this many times its wait for a core. On a machine that has none to spare, larger rounds are quicker.
const LAG_FACTOR: u32 = 16;
const LONGEST_ROUND: Duration = Duration::from_millis(24);
/// How late tokio's timers are when nothing is wrong.
const TIMER_STEP: Duration = Duration::from_millis(1);
/// A proposal of this size has nothing to gain from waiting.
const WORTHWHILE_BYTES: usize = 128 << 10;
/// Nor has a round of this many writes.
const WORTHWHILE_WRITES: usize = 2048;
/// A round that expects fewer writes is never prolonged: there the wait costs more than a small proposal.
const PROLONGED_FROM_WRITES: usize = 256;
/// Writes without a fence are refused while this much is unanswered.
const MAX_UNANSWERED_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Pace {
    unanswered_bytes: AtomicUsize,
    waiting_writes: AtomicUsize,
    /// The number of waiting writes that ends the round, or 0 while the gate is open.
    expected_writes: AtomicUsize,
    round: AtomicU64,
    gate: Mutex<Gate>,
    next_round: Notify,
}

#[derive(Default)]
struct Gate {
    /// When the whole budget is back.
    repaid: Option<Instant>,
    /// When the round ends at the latest. The gate is open without one.
    deadline: Option<Instant>,
    /// What the deadline may still be put off by.
    grace: Option<Duration>,
    flying_writes: usize,
    /// The most that were unanswered at once in this round.
    peak_writes: usize,
    /// How long a round has lately had to wait for a core.
    lag: Duration,
    /// When the last round was over, until its first proposal leaves.
    ended: Option<Instant>,
}

/// What some writes weigh together.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub writes: usize,
    pub bytes: usize,
}

impl Pace {
    #[inline]
    pub fn is_overloaded(&self) -> bool {
        self.unanswered_bytes.load(Relaxed) >= MAX_UNANSWERED_BYTES
    }

    #[inline]
    pub fn round(&self) -> u64 {
        self.round.load(Relaxed)
    }

    #[inline]
    pub fn arrive(self: &Arc<Self>, bytes: usize) {
        self.unanswered_bytes.fetch_add(bytes, Relaxed);
        if self.waiting_writes.fetch_add(1, Relaxed) + 1 == self.expected_writes.load(Relaxed) {
            self.end_round_soon();
        }
    }

    /// The caller's runtime first hands in whatever else it has.
    fn end_round_soon(self: &Arc<Self>) {
        let (pace, round) = (self.clone(), self.round());
        match Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn(async move {
                tokio::task::yield_now().await;
                pace.end_round(round);
            })),
            Err(_) => pace.end_round(round),
        }
    }

    /// Whether `load`, whose first write arrived in `round`, may leave.
    pub fn lets_go(&self, round: u64, load: Load) -> bool {
        round < self.round() || load.bytes >= WORTHWHILE_BYTES || self.gate.lock().deadline.is_none()
    }

    /// Waits for the end of `round`, or while the gate is open for an `arrival`. So a write behind the gate wakes nobody.
    pub async fn wait(&self, round: u64, arrival: &Notify) {
        let next_round = self.next_round.notified();
        let deadline = match self.gate.lock() {
            gate if self.round() == round => gate.deadline,
            _ => return,
        };
        match deadline {
            None => arrival.notified().await,
            Some(deadline) if Instant::now() < deadline && timeout_at(deadline, next_round).await.is_ok() => {}
            Some(_) if self.goes_on(Instant::now()) => {}
            Some(_) => self.end_round(round),
        }
    }

    pub fn depart(&self, load: Load) {
        let mut gate = self.gate.lock();
        let unanswered = self.waiting_writes.fetch_sub(load.writes, Relaxed) + gate.flying_writes;
        gate.flying_writes += load.writes;
        if let Some(ended) = gate.ended.take() {
            gate.lag = (7 * gate.lag + ended.elapsed().min(LONGEST_ROUND / 3)) / 8;
        }
        // A caller that waits for each answer before its next write has nothing to gather with.
        if gate.deadline.is_none() && unanswered > 1 && load.bytes < WORTHWHILE_BYTES {
            let now = Instant::now();
            let repaid = gate.repaid.map_or(now, |repaid| repaid.max(now)) + BUDGET / BUDGET_PROPOSALS;
            gate.repaid = Some(repaid);
            if repaid >= now + BUDGET || unanswered >= CROWD_WRITES {
                self.start_round(&mut gate, 0);
            }
        }
    }

    pub fn answer(&self, load: Load) {
        self.unanswered_bytes.fetch_sub(load.bytes, Relaxed);
        let mut gate = self.gate.lock();
        self.note_peak(&mut gate);
        gate.flying_writes -= load.writes;
    }

    /// Whether the round has time left, which it may just have been given.
    fn goes_on(&self, now: Instant) -> bool {
        let mut gate = self.gate.lock();
        if gate.deadline.is_some_and(|deadline| now < deadline) {
            return true;
        }
        let expected = self.expected_writes.load(Relaxed);
        let is_thin = expected >= PROLONGED_FROM_WRITES && self.waiting_writes.load(Relaxed) < expected / 2;
        gate.grace.take_if(|_| is_thin).map(|grace| gate.deadline = Some(now + grace)).is_some()
    }

    fn end_round(&self, round: u64) {
        let mut gate = self.gate.lock();
        if self.round() != round {
            return;
        }
        self.round.store(round + 1, Relaxed);
        let now = Instant::now();
        gate.ended = gate.deadline.map(|deadline| now.min(deadline + TIMER_STEP));
        match self.waiting_writes.load(Relaxed) {
            writes if writes >= BUDGET_PROPOSALS as usize => self.start_round(&mut gate, writes),
            _ => {
                *gate = Gate { flying_writes: gate.flying_writes, ..Gate::default() };
                self.expected_writes.store(0, Relaxed);
            }
        }
        drop(gate);
        self.next_round.notify_waiters();
    }

    fn start_round(&self, gate: &mut Gate, last_writes: usize) {
        self.note_peak(gate);
        let peak = std::mem::take(&mut gate.peak_writes);
        // Not quite all, so that a trickle of other writes does not hold up those who wait.
        self.expected_writes.store((peak - peak / 16).min(WORTHWHILE_WRITES), Relaxed);
        let time = BUDGET + TIME_PER_WRITE.saturating_mul(last_writes as u32).min(MAX_TIME_FOR_WRITES);
        let time = (time + LAG_FACTOR * gate.lag).min(LONGEST_ROUND);
        (gate.deadline, gate.grace) = (Some(Instant::now() + time), Some(time));
    }

    fn note_peak(&self, gate: &mut Gate) {
        gate.peak_writes = gate.peak_writes.max(self.waiting_writes.load(Relaxed) + gate.flying_writes);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const ONE: Load = Load { writes: 1, bytes: 0 };

    /// A pace whose gate has closed behind this many writes, which are all answered.
    fn after_burst(writes: usize) -> Arc<Pace> {
        let pace = Arc::<Pace>::default();
        (0..writes).for_each(|_| pace.arrive(0));
        pace.depart(Load { writes, bytes: 0 });
        pace.answer(Load { writes, bytes: 0 });
        pace
    }

    #[test]
    fn a_lone_caller_never_waits() {
        let pace = Arc::<Pace>::default();
        for _ in 0..1000 {
            pace.arrive(0);
            assert!(pace.lets_go(pace.round(), ONE));
            pace.depart(ONE);
            pace.answer(ONE);
        }
    }

    #[test]
    fn a_round_ends_once_the_callers_are_back() {
        let pace = after_burst(160);
        let round = pace.round();
        let held = (0..160).take_while(|_| {
            pace.arrive(0);
            !pace.lets_go(round, ONE)
        });
        assert_eq!(held.count(), 149);
        assert!(!pace.lets_go(pace.round(), ONE), "the gate stays closed for the next round");
        assert!(pace.lets_go(pace.round(), Load { writes: 1, bytes: WORTHWHILE_BYTES }));
    }

    #[test]
    fn a_large_round_does_not_wait_for_the_rest() {
        let pace = after_burst(10 * WORTHWHILE_WRITES);
        let round = pace.round();
        (0..WORTHWHILE_WRITES).for_each(|_| pace.arrive(0));
        assert!(pace.lets_go(round, ONE));
    }

    #[test]
    fn a_round_waits_once_more_if_most_of_a_crowd_is_missing() {
        let prolongations = |crowd, back| {
            let (pace, start) = (after_burst(crowd), Instant::now());
            (0..back).for_each(|_| pace.arrive(0));
            (1..9).take_while(|hours| pace.goes_on(start + Duration::from_secs(3600 * hours))).count()
        };
        assert_eq!([prolongations(1000, 100), prolongations(1000, 600), prolongations(100, 10)], [1, 0, 0]);
    }

    #[tokio::test]
    async fn the_gate_opens_after_a_thin_round_and_then_sets_no_timer() {
        let (pace, arrival) = (after_burst(160), Notify::new());
        pace.arrive(0);
        pace.wait(pace.round(), &arrival).await;
        assert!(pace.lets_go(pace.round(), ONE));
        arrival.notify_one();
        assert!(pace.wait(pace.round(), &arrival).now_or_never().is_some());
    }
}
