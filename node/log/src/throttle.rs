//! Keeps the work that reads or rewrites a whole store from crowding out the node's real work.

use std::io;
use std::thread::Builder;
use std::time::{Duration, Instant};

use crate::health::Health;

const BYTES_PER_SECOND: f64 = (32 << 20) as f64;
const STEP_BYTES: usize = 1 << 20;

/// A thread this nice gets a tenth of a core that another wants too.
const NICENESS: i32 = 10;

/// Runs `work` at a low priority. It takes a new thread, since only root can raise a priority again.
pub(crate) fn behind_other_work(work: impl FnOnce() + Send) -> io::Result<()> {
    let lowered = || {
        // On Linux, this changes the calling thread alone. It fails if that is already nicer.
        _ = rustix::process::setpriority_process(None, NICENESS);
        work();
    };
    std::thread::scope(|scope| Builder::new().name("log-upkeep".into()).spawn_scoped(scope, lowered).map(drop))
}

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
