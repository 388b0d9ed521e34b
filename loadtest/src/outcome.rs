//! What a run measured.

use std::fmt;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::{Plan, Profile};

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    #[serde(flatten)]
    pub plan: Plan,
    pub system: Profile,
    /// The first is the scenario's headline.
    pub figures: Vec<Figure>,
    /// Entries whose order and content were checked.
    pub verified: u64,
    pub seconds: f64,
    pub latency: Option<Latency>,
    /// In cores.
    pub server_busy: Option<f64>,
    pub generator_busy: f64,
    pub timeline: Vec<Sample>,
    /// The latency in each quarter of the plan's time.
    pub quarters: [Option<Latency>; 4],
}

/// The context of an error that ended a measurement part-way: what had been measured until then.
#[derive(Debug)]
pub struct Unfinished(pub Outcome);

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "after {:.1} s of load", self.0.seconds)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Figure {
    pub name: &'static str,
    pub value: f64,
    pub unit: &'static str,
}

impl Figure {
    pub fn new(name: &'static str, value: f64, unit: &'static str) -> Self {
        Self { name, value, unit }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", crate::report::rounded(self.value), self.unit)
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Latency {
    pub p50_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
    pub max_ms: f64,
    /// Milliseconds against the percentile's count of nines: 1 is p90, and 2 is p99.
    #[serde(skip)]
    pub curve: Vec<(f64, f64)>,
}

impl Latency {
    pub(crate) fn of(histogram: &Histogram<u64>) -> Option<Self> {
        let ms = |quantile| histogram.value_at_quantile(quantile) as f64 / 1000.0;
        let nines = (0..=80).map(|step| f64::from(step) / 20.0);
        (!histogram.is_empty()).then(|| Self {
            p50_ms: ms(0.5),
            p90_ms: ms(0.9),
            p99_ms: ms(0.99),
            p999_ms: ms(0.999),
            max_ms: ms(1.0),
            curve: nines.map(|nines| (nines, ms(1.0 - 0.1f64.powf(nines)))).collect(),
        })
    }
}

/// One interval of a run.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    /// When it ended.
    pub seconds: f64,
    pub per_second: f64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub server_resident_bytes: Option<u64>,
    pub generator_resident_bytes: u64,
}
