//! The timers of a pump's connections. A deadline moves with every packet, so a timer is never moved or removed: it
//! fires early, and is set again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use quinn_proto::ConnectionHandle;

#[derive(Default)]
pub(crate) struct Timers(BinaryHeap<Reverse<(Instant, ConnectionHandle)>>);

/// The timers that one connection counts on. Any other of its own is stale.
#[derive(Default)]
pub(crate) struct Armed {
    first: Option<Instant>,
    /// Most often for the idle timeout, which would otherwise be set anew after each packet's timer, and pile up.
    later: Option<Instant>,
}

impl Timers {
    /// Makes sure of a timer at or before `deadline`.
    pub fn arm(&mut self, handle: ConnectionHandle, armed: &mut Armed, deadline: Instant) {
        if armed.first.is_none_or(|first| deadline < first) {
            armed.later = armed.later.or(armed.first.replace(deadline));
            self.0.push(Reverse((deadline, handle)));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.0.peek().map(|Reverse((deadline, _))| *deadline)
    }

    pub fn pop(&mut self, now: Instant) -> Option<(Instant, ConnectionHandle)> {
        self.next().filter(|deadline| *deadline <= now)?;
        self.0.pop().map(|Reverse(timer)| timer)
    }
}

impl Armed {
    /// Takes a timer that has come due, and says whether it counts.
    pub fn fire(&mut self, deadline: Instant) -> bool {
        let counts = self.first == Some(deadline);
        if counts {
            self.first = self.later.take();
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn short_timers_fire_and_leave_only_one_long_one_behind() {
        let (mut timers, mut armed, handle) = (Timers::default(), Armed::default(), ConnectionHandle(0));
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        for ms in 1..100 {
            timers.arm(handle, &mut armed, at(30_000 + ms));
            timers.arm(handle, &mut armed, at(ms));
            assert_eq!(timers.pop(at(ms - 1)), None);
            assert!(armed.fire(timers.pop(at(ms)).unwrap().0));
        }
        assert_eq!((timers.0.len(), armed.fire(at(30_000)), armed.fire(at(30_001))), (1, false, true));
    }
}
