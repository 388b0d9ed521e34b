//! One timer for all of a shard's threads.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

type Alarm = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Alarms {
    /// The number keeps apart alarms for the same instant.
    set: Mutex<BTreeMap<(Instant, u64), Alarm>>,
    count: AtomicU64,
    earlier: Notify,
}

impl Alarms {
    /// `alarm` must be quick: the shard's other alarms wait for it.
    pub fn set(&self, at: Instant, alarm: impl FnOnce() + Send + 'static) {
        let mut alarms = self.set.lock();
        if alarms.first_key_value().is_none_or(|((first, _), _)| at < *first) {
            self.earlier.notify_one();
        }
        alarms.insert((at, self.count.fetch_add(1, Ordering::Relaxed)), Box::new(alarm));
    }

    pub async fn run(&self) {
        loop {
            let now = Instant::now();
            let (due, next) = {
                let mut alarms = self.set.lock();
                let due: Vec<_> = alarms.extract_if(..=(now, u64::MAX), |_, _| true).collect();
                (due, alarms.first_key_value().map(|((at, _), _)| *at))
            };
            due.into_iter().for_each(|(_, alarm)| alarm());
            tokio::select! {
                () = sleep_until(next.unwrap_or(now)), if next.is_some() => {}
                () = self.earlier.notified() => {}
            }
        }
    }
}
