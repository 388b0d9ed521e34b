//! Samples a tally and the processes' CPU over the measured part of a run.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::tally::{Tally, histogram};
use crate::{Figure, Latency, Outcome, Plan, Profile, Sample, Usage, host};

#[derive(Clone, Copy)]
struct Mark {
    time: Instant,
    count: u64,
    server: Option<Usage>,
    generator: Usage,
}

impl Mark {
    fn now(tally: &Tally, server: Option<Usage>) -> Self {
        Self { time: Instant::now(), count: tally.count(), server, generator: host::usage(std::process::id()) }
    }

    fn per_second_since(&self, earlier: &Self) -> f64 {
        (self.count - earlier.count) as f64 / (self.time - earlier.time).as_secs_f64()
    }
}

pub(super) struct Meter {
    first: Mark,
    last: Mark,
    /// By quarter of the plan's time. The last also has whatever came later.
    latency: [Histogram<u64>; 4],
    quarter: Duration,
    timeline: Vec<Sample>,
}

impl Meter {
    /// What came before was the warm-up.
    pub fn start(plan: &Plan, tally: &Tally, server: Option<Usage>) -> Self {
        tally.take_latency();
        let first = Mark::now(tally, server);
        let (latency, quarter) = (std::array::from_fn(|_| histogram()), plan.duration / 4);
        Self { first, last: first, latency, quarter, timeline: Vec::new() }
    }

    /// Often enough for a plot, and seldom enough that a long run's report stays small.
    pub fn interval(plan: &Plan) -> Duration {
        (plan.duration / 8).min(Duration::from_millis(250)).max(plan.duration / 1000)
    }

    pub fn sample(&mut self, tally: &Tally, server: Option<Usage>) -> &Sample {
        let (mark, latency) = (Mark::now(tally, server), tally.take_latency());
        let ms = |quantile| (!latency.is_empty()).then(|| latency.value_at_quantile(quantile) as f64 / 1000.0);
        self.timeline.push(Sample {
            seconds: (mark.time - self.first.time).as_secs_f64(),
            per_second: mark.per_second_since(&self.last),
            p50_ms: ms(0.5),
            p99_ms: ms(0.99),
            server_resident_bytes: server.map(|usage| usage.resident_bytes),
            generator_resident_bytes: mark.generator.resident_bytes,
        });
        self.latency[(self.elapsed().div_duration_f64(self.quarter) as usize).min(3)] += latency;
        self.last = mark;
        &self.timeline[self.timeline.len() - 1]
    }

    /// Ends the measurement at the tally's last count, which came before the last sample.
    pub fn trim(&mut self, tally: &Tally) {
        self.last.time = tally.last_counted().max(self.first.time + Duration::from_micros(1));
    }

    pub fn elapsed(&self) -> Duration {
        self.last.time - self.first.time
    }

    pub fn per_second(&self) -> f64 {
        self.last.per_second_since(&self.first)
    }

    /// Call it once everything has arrived: the latest tokens count towards latency too.
    pub fn finish(mut self, plan: &Plan, system: Profile, tally: &Tally, figures: Vec<Figure>) -> Outcome {
        self.latency[3] += tally.take_latency();
        let seconds = self.elapsed().as_secs_f64();
        let busy = |before: Usage, after: Usage| after.cpu.saturating_sub(before.cpu).as_secs_f64() / seconds;
        Outcome {
            plan: plan.clone(),
            system,
            figures,
            verified: tally.count(),
            seconds,
            latency: Latency::of(&self.latency.iter().fold(histogram(), |all, quarter| all + quarter)),
            quarters: self.latency.each_ref().map(Latency::of),
            server_busy: self.first.server.zip(self.last.server).map(|(before, after)| busy(before, after)),
            generator_busy: busy(self.first.generator, self.last.generator),
            timeline: self.timeline,
        }
    }
}
