//! What the node counts, and its form for Prometheus.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use parking_lot::Mutex;

/// Quantiles cover the last one to two windows.
const WINDOW: Duration = Duration::from_secs(60);
const MAX_MICROS: u64 = 3_600_000_000;
/// Two looks at the clock and a lock would be a tenth of an append's cost, so only some are timed.
const TIMED_APPENDS: u64 = 16;

#[derive(Default)]
pub struct Metrics {
    pub http_connections: AtomicUsize,
    pub sse_streams: AtomicUsize,
    /// The bytes of the request bodies that are being read or worked on.
    pub body_bytes: AtomicUsize,
    pub messages: AtomicU64,
    pub threads_created: AtomicU64,
    /// Entries from outside producers, and from this node's actors, as they are submitted.
    pub entries: AtomicU64,
    pub requests: Latency,
    pub commits: Latency,
    writes: AtomicU64,
    answers: Mutex<BTreeMap<u16, u64>>,
}

impl Metrics {
    pub(crate) fn answered(&self, status: u16, took: Duration) {
        *self.answers.lock().entry(status).or_default() += 1;
        self.requests.record(took);
    }

    /// Counts a write to the log. For a sample of them it gives the start time, to pass to [`Latency::record`].
    #[inline]
    pub(crate) fn writing(&self, entries: u32) -> Option<Instant> {
        self.entries.fetch_add(entries.into(), Relaxed);
        self.writes.fetch_add(1, Relaxed).is_multiple_of(TIMED_APPENDS).then(Instant::now)
    }

    pub(crate) fn render(&self, page: &mut Page) {
        page.gauge("http_connections", "HTTP connections that have shown a token", self.http_connections.load(Relaxed));
        page.gauge("sse_streams", "Open SSE streams", self.sse_streams.load(Relaxed));
        page.gauge("request_body_bytes", "Memory held by request bodies", self.body_bytes.load(Relaxed));
        page.counter("threads_created_total", "Threads created through this node", self.threads_created.load(Relaxed));
        page.counter("messages_total", "Messages accepted through this node", self.messages.load(Relaxed));
        page.counter("writes_total", "Writes submitted to the log", self.writes.load(Relaxed));
        page.counter("entries_total", "Entries submitted to the log", self.entries.load(Relaxed));
        page.family("requests_total", "counter", "API requests, by status");
        for (status, count) in self.answers.lock().iter() {
            page.sample(format_args!("requests_total{{status=\"{status}\"}}"), count);
        }
        self.requests.render(page, "request_seconds", "From an API request to the start of its answer");
        self.commits.render(page, "commit_seconds", "From submitting a write until a quorum has synced it, sampled");
    }
}

/// Recent durations.
pub struct Latency(Mutex<Windows>);

struct Windows {
    present: Histogram<u64>,
    previous: Histogram<u64>,
    since: Instant,
    count: u64,
    sum: Duration,
}

impl Default for Latency {
    fn default() -> Self {
        let present = Histogram::new_with_max(MAX_MICROS, 2).expect("the bounds are valid");
        let previous = present.clone();
        Self(Mutex::new(Windows { present, previous, since: Instant::now(), count: 0, sum: Duration::ZERO }))
    }
}

impl Latency {
    pub fn record(&self, took: Duration) {
        let mut windows = self.0.lock();
        windows.turn(Instant::now());
        windows.present.saturating_record(took.as_micros() as u64);
        windows.count += 1;
        windows.sum += took;
    }

    /// The quantiles of the recent durations, in seconds; NaN where there were none.
    pub fn quantiles<const N: usize>(&self, quantiles: [f64; N], now: Instant) -> [f64; N] {
        let mut windows = self.0.lock();
        windows.turn(now);
        let recent = windows.present.clone() + &windows.previous;
        quantiles.map(|at| if recent.is_empty() { f64::NAN } else { recent.value_at_quantile(at) as f64 / 1e6 })
    }

    fn render(&self, page: &mut Page, name: &str, help: &str) {
        const QUANTILES: [f64; 4] = [0.5, 0.9, 0.99, 0.999];
        page.family(name, "summary", help);
        for (quantile, seconds) in QUANTILES.iter().zip(self.quantiles(QUANTILES, Instant::now())) {
            page.sample(format_args!("{name}{{quantile=\"{quantile}\"}}"), seconds);
        }
        let windows = self.0.lock();
        page.sample(format_args!("{name}_sum"), windows.sum.as_secs_f64());
        page.sample(format_args!("{name}_count"), windows.count);
    }
}

impl Windows {
    fn turn(&mut self, now: Instant) {
        let age = now.saturating_duration_since(self.since);
        if age >= WINDOW {
            std::mem::swap(&mut self.present, &mut self.previous);
            self.present.reset();
            self.since = now;
        }
        if age >= 2 * WINDOW {
            self.previous.reset();
        }
    }
}

/// Prometheus's text format. Each name gets the prefix `fascicle_`.
#[derive(Default)]
pub(crate) struct Page(pub String);

impl Page {
    pub fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, "gauge", help);
        self.sample(name, value);
    }

    pub fn counter(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, "counter", help);
        self.sample(name, value);
    }

    pub fn family(&mut self, name: &str, kind: &str, help: &str) {
        writeln!(self.0, "# HELP fascicle_{name} {help}.\n# TYPE fascicle_{name} {kind}").expect("a string grows");
    }

    pub fn sample(&mut self, name: impl Display, value: impl Display) {
        writeln!(self.0, "fascicle_{name} {value}").expect("a string grows");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_of_recent_durations_alone() {
        let latency = Latency::default();
        (1..=100).for_each(|micros| latency.record(Duration::from_micros(micros)));
        let now = Instant::now();
        assert_eq!(latency.quantiles([0.5, 0.99], now + WINDOW), [50e-6, 99e-6]);
        assert!(latency.quantiles([0.5], now + 2 * WINDOW)[0].is_nan());
    }
}
