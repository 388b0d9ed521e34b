//! A limit on requests, as the generic cell rate algorithm: one number says when the allowance is whole again.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const WINDOW: Duration = Duration::from_secs(60);

/// Allows a minute's requests at once, and refills evenly.
pub struct Rate {
    interval: Duration,
    whole_at: Mutex<Instant>,
}

impl Rate {
    pub fn per_minute(requests: u32, now: Instant) -> Self {
        Self { interval: WINDOW / requests.max(1), whole_at: Mutex::new(now) }
    }

    /// Counts one request, or says how long to wait.
    pub fn take(&self, now: Instant) -> Result<(), Duration> {
        let mut whole_at = self.whole_at.lock();
        let next = whole_at.max(now) + self.interval;
        if next > now + WINDOW {
            return Err(next - (now + WINDOW));
        }
        *whole_at = next;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_allowance_can_go_at_once_and_comes_back_evenly() {
        let start = Instant::now();
        let rate = Rate::per_minute(3, start);
        let at = |seconds| rate.take(start + Duration::from_secs(seconds)).map_err(|wait| wait.as_secs());
        assert_eq!([0, 0, 0, 0, 19, 20, 20].map(at), [Ok(()), Ok(()), Ok(()), Err(20), Err(1), Ok(()), Err(20)]);
        assert_eq!([900; 4].map(at), [Ok(()), Ok(()), Ok(()), Err(20)]);
    }
}
