//! Keeps the work that reads a whole store from crowding out the node's real work.

use std::io;
use std::time::{Duration, Instant};

use crate::health::Health;

const BYTES_PER_SECOND: f64 = (32 << 20) as f64;
const STEP_BYTES: usize = 1 << 20;

pub(crate) struct Throttle<'a> {
    health: &'a Health,
    step_began: Instant,
    step_bytes: usize,
}

impl<'a> Throttle<'a> {
    pub fn new(health: &'a Health) -> Self {
        Self { health, step_began: Instant::now(), step_bytes: 0 }
    }

    /// Blocks for as long as `bytes` should take, and fails once the node stops. True at the end of a step.
    pub fn spend(&mut self, bytes: usize) -> io::Result<bool> {
        if self.health.is_stopping() {
            return Err(io::Error::other("the node is stopping"));
        }
        self.step_bytes += bytes;
        if self.step_bytes < STEP_BYTES {
            return Ok(false);
        }
        let due = Duration::from_secs_f64(std::mem::take(&mut self.step_bytes) as f64 / BYTES_PER_SECOND);
        std::thread::sleep(due.saturating_sub(self.step_began.elapsed()));
        self.step_began = Instant::now();
        Ok(true)
    }
}
