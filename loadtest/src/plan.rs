//! The scenarios and their sizes.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Scenario {
    /// One thread to many connections, as fast as they take it
    Burst,
    /// Many threads at a model's pace, with one subscriber each
    Fleet,
    /// One thread at a model's pace, to many connections
    Audience,
    /// Appends to many threads, as fast as they are acknowledged
    Ingest,
    /// `ingest` on three nodes
    Replicated,
    /// Many readers of one stored thread
    Replay,
    /// The memory that open connections and stored threads take
    Idle,
    /// Agents that the node runs, against a provider inside the harness
    Agents,
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no scenario is hidden").get_name())
    }
}

// Changes to a scenario's usual size. clap would show a doc comment as the command's own.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Size")]
pub struct Sizes {
    /// How long to measure, after a short warm-up [default: 5]
    #[arg(long, value_parser = seconds)]
    pub seconds: Option<Duration>,
    /// Threads [default: 1000 in fleet, ingest, replicated and agents; 10000 in idle]
    #[arg(long, value_parser = value_parser!(u32).range(1..=10_000_000))]
    pub threads: Option<u32>,
    /// Connections [default: 1000 in burst, audience and idle; 100 in replay; otherwise 50]
    #[arg(long, value_parser = value_parser!(u32).range(1..=100_000))]
    pub connections: Option<u32>,
    /// Tokens a second on each thread [default: 100 in audience; 50 in fleet and agents]
    #[arg(long, value_parser = value_parser!(u32).range(1..=100_000))]
    pub rate: Option<u32>,
    /// Tokens that a writer may be ahead [default: 2048 in burst; 64 in ingest and replicated]
    #[arg(long, value_parser = value_parser!(u32).range(1..=32_768))]
    pub in_flight: Option<u32>,
    /// Tokens in each append of burst, ingest and replicated [default: 1]
    #[arg(long, value_parser = value_parser!(u32).range(1..=32_768))]
    pub batch: Option<u32>,
    /// Entries in the thread of replay [default: 100000]
    #[arg(long, value_parser = value_parser!(u32).range(1..=100_000_000))]
    pub entries: Option<u32>,
}

fn seconds(text: &str) -> Result<Duration, String> {
    match text.strip_suffix('s').unwrap_or(text).parse() {
        Ok(seconds @ 0.1..=86_400.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give a number of seconds from 0.1 to 86400".into()),
    }
}

/// One run's load. A size that its scenario has no use for is 0.
///
/// Subscriber `n` reads thread `n % threads` on connection `n % connections`, and there are just enough subscribers to
/// use every thread and every connection.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub scenario: Scenario,
    pub threads: u32,
    pub connections: u32,
    pub rate: u32,
    pub in_flight: u32,
    pub batch: u32,
    pub entries: u32,
    #[serde(skip)]
    pub duration: Duration,
    /// How far the system may fall behind before the run is given up.
    #[serde(skip)]
    pub patience: Duration,
}

impl Plan {
    /// A scenario at its usual size, which suits a laptop.
    pub fn usual(scenario: Scenario) -> Self {
        let (duration, patience) = (Duration::from_secs(5), Duration::from_secs(30));
        let base = Self {
            scenario,
            threads: 1,
            connections: 1000,
            rate: 0,
            in_flight: 0,
            batch: 0,
            entries: 0,
            duration,
            patience,
        };
        let many = Self { threads: 1000, connections: 50, ..base };
        match scenario {
            Scenario::Burst => Self { in_flight: 2048, batch: 1, ..base },
            Scenario::Audience => Self { rate: 100, ..base },
            Scenario::Fleet | Scenario::Agents => Self { rate: 50, ..many },
            Scenario::Ingest | Scenario::Replicated => Self { in_flight: 64, batch: 1, ..many },
            Scenario::Replay => Self { connections: 100, entries: 100_000, ..base },
            Scenario::Idle => Self { threads: 10_000, ..base },
        }
    }

    /// Refuses a size that the scenario would ignore.
    pub fn resized(mut self, sizes: &Sizes) -> Result<Self> {
        let scenario = self.scenario;
        let one_thread = matches!(scenario, Scenario::Burst | Scenario::Audience | Scenario::Replay);
        ensure!(
            !one_thread || sizes.threads.is_none_or(|threads| threads == 1),
            "{scenario} has one thread; try fleet"
        );
        for (flag, size, given) in [
            ("threads", &mut self.threads, sizes.threads),
            ("connections", &mut self.connections, sizes.connections),
            ("rate", &mut self.rate, sizes.rate),
            ("in-flight", &mut self.in_flight, sizes.in_flight),
            ("batch", &mut self.batch, sizes.batch),
            ("entries", &mut self.entries, sizes.entries),
        ] {
            ensure!(given.is_none() || *size > 0, "{scenario} has no use for --{flag}; leave it out");
            *size = given.unwrap_or(*size);
        }
        ensure!(self.batch <= self.in_flight, "--batch is larger than --in-flight, which is {}", self.in_flight);
        if !one_thread && scenario != Scenario::Idle {
            self.connections = self.connections.min(self.threads);
        }
        self.duration = sizes.seconds.unwrap_or(self.duration);
        Ok(self)
    }

    pub fn subscribers(&self) -> u32 {
        self.threads.max(self.connections)
    }

    /// Connections for appends. Thread `n` is written on connection `n % writers`.
    pub fn writers(&self) -> u32 {
        self.threads.min(self.connections)
    }

    pub fn warm_up(&self) -> Duration {
        (self.duration / 4).min(Duration::from_secs(1))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { threads, connections, rate, in_flight, batch, entries, .. } = self;
        match self.scenario {
            Scenario::Burst => write!(f, "1 thread to {connections} connections, {in_flight} tokens in flight"),
            Scenario::Audience => write!(f, "1 thread at {rate} tokens/s to {connections} connections"),
            Scenario::Fleet => write!(f, "{threads} threads at {rate} tokens/s on {connections} connections"),
            Scenario::Agents => write!(f, "{threads} runs at {rate} tokens/s"),
            Scenario::Ingest | Scenario::Replicated => {
                write!(f, "{threads} threads, {connections} connections, {in_flight} tokens in flight on each")
            }
            Scenario::Replay => write!(f, "{connections} readers of {entries} entries"),
            Scenario::Idle if *threads == 1 => write!(f, "{connections} connections"),
            Scenario::Idle => write!(f, "{connections} connections, {threads} threads"),
        }?;
        if *batch > 1 {
            write!(f, ", {batch} to an append")?;
        }
        Ok(())
    }
}
