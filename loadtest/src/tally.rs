//! What was sent, what arrived, and how late. The generator has one thread, so nothing here is locked.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

/// In microseconds, up to an hour.
pub(crate) fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(3_600_000_000, 3).expect("the bounds are valid")
}

/// A fixed schedule. Threads take turns, so their tokens are spread evenly over each period.
#[derive(Clone, Copy)]
pub(crate) struct Schedule {
    pub start: Instant,
    pub threads: u32,
    /// Tokens a second, on each thread.
    pub rate: u32,
}

impl Schedule {
    fn per_second(&self) -> f64 {
        f64::from(self.threads) * f64::from(self.rate)
    }

    /// When the token with this place among those of all threads is due.
    pub fn due(&self, place: u64) -> Instant {
        self.start + Duration::from_nanos((place as f64 * 1e9 / self.per_second()) as u64)
    }

    /// How many tokens are due by `now`.
    pub fn due_by(&self, now: Instant) -> u64 {
        now.checked_duration_since(self.start).map_or(0, |time| (time.as_secs_f64() * self.per_second()) as u64 + 1)
    }
}

/// The groups of tokens that a saturating writer has sent and some subscriber still lacks.
#[derive(Default)]
pub(crate) struct Groups {
    /// Tokens in each group.
    size: u32,
    /// How many groups came before the open ones.
    closed: u32,
    /// When each was sent, and how many deliveries of it are missing.
    open: VecDeque<(Instant, u64)>,
    writer: Option<Waker>,
}

/// The moment from which a token's latency counts.
pub(crate) enum Timing {
    Untimed,
    Scheduled(Schedule),
    Grouped(Groups),
}

impl Timing {
    pub fn grouped(size: u32) -> Self {
        Self::Grouped(Groups { size, ..Groups::default() })
    }
}

pub(crate) struct Tally {
    /// By thread.
    sent: Vec<Cell<u32>>,
    /// Deliveries, or acknowledgements where those are the figure.
    count: Cell<u64>,
    last_counted: Cell<Instant>,
    timing: RefCell<Timing>,
    latency: RefCell<Histogram<u64>>,
    stopped: Cell<bool>,
}

impl Tally {
    pub fn new(threads: u32) -> Rc<Self> {
        Rc::new(Self {
            sent: vec![Cell::new(0); threads as usize],
            count: Cell::new(0),
            last_counted: Cell::new(Instant::now()),
            timing: RefCell::new(Timing::Untimed),
            latency: RefCell::new(histogram()),
            stopped: Cell::new(false),
        })
    }

    /// A tally for reading the same tokens again.
    pub fn for_reading_back(&self) -> Rc<Self> {
        let tally = Self::new(self.sent.len() as u32);
        tally.sent.iter().zip(&self.sent).for_each(|(copy, sent)| copy.set(sent.get()));
        tally
    }

    pub fn time_by(&self, timing: Timing) {
        self.timing.replace(timing);
    }

    #[inline]
    pub fn sent(&self, thread: u32) -> u32 {
        self.sent[thread as usize].get()
    }

    /// Takes the indices of a thread's next tokens.
    #[inline]
    pub fn send(&self, thread: u32, count: u32) -> Range<u32> {
        let first = self.sent(thread);
        self.sent[thread as usize].set(first + count);
        first..first + count
    }

    /// Opens a group of tokens for this many subscribers, unless `limit` groups are open.
    pub fn poll_open_group(&self, subscribers: u32, limit: usize, waker: &Waker) -> Poll<()> {
        let Timing::Grouped(groups) = &mut *self.timing.borrow_mut() else { unreachable!("the tally has no groups") };
        if groups.open.len() >= limit {
            groups.writer = Some(waker.clone());
            return Poll::Pending;
        }
        groups.open.push_back((Instant::now(), u64::from(groups.size) * u64::from(subscribers)));
        Poll::Ready(())
    }

    pub fn delivered(&self, thread: u32, mut tokens: Range<u32>, now: Instant) {
        match &mut *self.timing.borrow_mut() {
            Timing::Untimed => self.add(tokens.len() as u64, now),
            Timing::Scheduled(schedule) => {
                for index in tokens {
                    self.record(
                        schedule.due(u64::from(index) * u64::from(schedule.threads) + u64::from(thread)),
                        now,
                        1,
                    );
                }
            }
            Timing::Grouped(groups) => {
                while !tokens.is_empty() {
                    let group = tokens.start / groups.size;
                    let count = tokens.end.min((group + 1) * groups.size) - tokens.start;
                    let (sent, missing) = &mut groups.open[(group - groups.closed) as usize];
                    self.record(*sent, now, count.into());
                    *missing -= u64::from(count);
                    tokens.start += count;
                }
                while groups.open.pop_front_if(|(_, missing)| *missing == 0).is_some() {
                    groups.closed += 1;
                    groups.writer.take().into_iter().for_each(Waker::wake);
                }
            }
        }
    }

    /// Counts tokens that share one latency.
    #[inline]
    pub fn record(&self, due: Instant, now: Instant, count: u64) {
        self.latency.borrow_mut().saturating_record_n(now.saturating_duration_since(due).as_micros() as u64, count);
        self.add(count, now);
    }

    #[inline]
    fn add(&self, count: u64, now: Instant) {
        self.count.set(self.count.get() + count);
        self.last_counted.set(now);
    }

    pub fn count(&self) -> u64 {
        self.count.get()
    }

    pub fn last_counted(&self) -> Instant {
        self.last_counted.get()
    }

    /// The latencies since the last call.
    pub fn take_latency(&self) -> Histogram<u64> {
        self.latency.replace(histogram())
    }

    /// Tells the writers to send no more.
    pub fn stop(&self) {
        self.stopped.set(true);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_counts_against_every_token_that_was_due_during_it() {
        let (tally, start) = (Tally::new(1), Instant::now());
        tally.time_by(Timing::Scheduled(Schedule { start, threads: 1, rate: 10 }));
        tally.delivered(0, 0..10, start + Duration::from_secs(1));
        let latency = tally.take_latency();
        assert_eq!([latency.min(), latency.max()].map(|micros| (micros + 500) / 1000), [100, 1000]);
        assert_eq!(latency.len(), 10);
    }

    #[test]
    fn a_group_stays_open_until_its_slowest_subscriber_has_it() {
        let tally = Tally::new(1);
        tally.time_by(Timing::grouped(4));
        let opens = || tally.poll_open_group(2, 2, Waker::noop()).is_ready();
        assert_eq!([opens(), opens(), opens()], [true, true, false]);
        tally.delivered(0, 0..8, Instant::now());
        tally.delivered(0, 0..3, Instant::now());
        assert!(!opens());
        tally.delivered(0, 3..5, Instant::now());
        assert_eq!([opens(), opens()], [true, false]);
    }
}
