//! For each scenario: its size, its peers, and its target.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use fascicle_loadtest::report::rounded;
use fascicle_loadtest::scenario::{Limit, find_limit};
use fascicle_loadtest::{Outcome, Plan, Scenario, Sizes};
use rustix::process::{Resource, getrlimit};

use crate::capsule::{self, Command};
use crate::entrant::{Arena, Entrant};
use crate::guarded;
use crate::standing::{Run, Standing};

/// What one trial may take beyond the time that it measures.
const OVERHEAD_WITHIN: Duration = Duration::from_secs(180);
/// Descriptors that a server or the generator needs besides its connections.
const SPARE_DESCRIPTORS: u64 = 200;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Row {
    Burst,
    Fleet,
    Audience,
    Ingest,
    Replicated,
    Replay,
    Agents,
    Capsule,
    Idle,
}

impl Row {
    pub fn is_a_cost(self) -> bool {
        matches!(self, Self::Idle | Self::Agents | Self::Capsule)
    }
}

pub enum Work {
    Load(Plan),
    /// The figure is the largest size held. The search starts at this size, or else where each system's limit has been.
    Search(Plan, Limit, Option<u32>),
    Capsule(Command),
}

pub struct Contest {
    pub row: Row,
    pub work: Work,
    pub rounds: u32,
    /// The scenario's ratio is against the best of these.
    pub rivals: Vec<Entrant>,
    /// Reported beside them.
    others: Vec<Entrant>,
    scale: f64,
    /// The work and the rivals are those that the target speaks of.
    pub is_as_stated: bool,
}

impl Contest {
    pub fn of(row: Row, quick: bool) -> Vec<Self> {
        use Entrant::*;
        const DURABLE: &[Entrant] = &[ValkeyStreams, Jetstream, DurableStreams];
        let plan =
            |scenario| Plan { duration: Duration::from_secs(if quick { 2 } else { 5 }), ..Plan::usual(scenario) };
        let hurried = Limit { resolution: 1.11, within: Duration::from_secs(25), ..Limit::default() };
        let load = |scenario| Work::Load(plan(scenario));
        let search = |scenario| Work::Search(plan(scenario), if quick { hurried } else { Limit::default() }, None);
        let (many, few) = if quick { (2, 1) } else { (5, 3) };
        let one = |work, rounds, rivals: &[_], others: &[_]| Self {
            row,
            work,
            rounds,
            rivals: rivals.into(),
            others: others.into(),
            scale: 1.0,
            is_as_stated: true,
        };
        vec![match row {
            Row::Burst => {
                let rivals = [ValkeyTlsJson, ValkeyTls, Valkey, NatsTls, Nats, DurableStreams];
                one(load(Scenario::Burst), many, &rivals, &[FascicleSse])
            }
            Row::Fleet => one(search(Scenario::Fleet), few, DURABLE, &[]),
            Row::Audience => one(
                search(Scenario::Audience),
                few,
                &[ValkeyTls, NatsTls],
                &[Valkey, Nats, DurableStreams, FascicleSse],
            ),
            Row::Ingest => one(load(Scenario::Ingest), many, DURABLE, &[FascicleBatched]),
            Row::Replicated => one(load(Scenario::Replicated), few, &[Jetstream], &[]),
            Row::Replay => one(
                Work::Load(Plan { entries: 1_000_000, ..plan(Scenario::Replay) }),
                few,
                DURABLE,
                &[FascicleSse, DurableStreamsSse],
            ),
            Row::Agents => one(load(Scenario::Agents), many, &[Pi], &[]),
            Row::Capsule => {
                let first = one(Work::Capsule(Command::FirstTypescript), many, &[Bun, Node], &[]);
                return vec![first, one(Work::Capsule(Command::LiveShell), many, &[Bubblewrap], &[])];
            }
            Row::Idle => {
                let plan = Plan { connections: 10_000, threads: 1_000_000, ..plan(Scenario::Idle) };
                one(Work::Load(plan), few, &[ValkeyTls, NatsTls], &[])
            }
        }]
    }

    /// The scenario's name, with the command where it has two.
    pub fn name(&self) -> String {
        match self.work {
            Work::Capsule(Command::FirstTypescript) => "capsule-typescript".into(),
            Work::Capsule(Command::LiveShell) => "capsule-shell".into(),
            _ => crate::name(self.row),
        }
    }

    /// The ratio to reach, and the most that other figures may be.
    pub fn target(&self) -> (Option<f64>, &'static [(&'static str, f64)]) {
        match self.row {
            Row::Agents => (Some(5.0), &[("time added to a turn, median", 1.5)]),
            Row::Idle => {
                (None, &[("memory", 40.0), ("memory with the stored threads", 256.0), ("ready after a kill", 2000.0)])
            }
            _ => (Some(2.0), &[]),
        }
    }

    pub fn resize(&mut self, scale: f64, sizes: &Sizes) -> Result<()> {
        let scaled = |size: u32| (f64::from(size) * scale).ceil() as u32;
        let (plan, searched) = match &mut self.work {
            Work::Load(plan) => (plan, None),
            Work::Search(plan, limit, first) => {
                *first = if self.row == Row::Fleet { sizes.threads } else { sizes.connections };
                limit.most = scaled(limit.most);
                (plan, *first)
            }
            Work::Capsule(_) => return Ok(()),
        };
        let Sizes { threads, connections, rate, in_flight, batch, entries, .. } = *sizes;
        let changes = [threads, connections, rate, in_flight, batch, entries].iter().flatten().count();
        self.is_as_stated &= scale == 1.0 && changes == searched.iter().count();
        let threads = if plan.threads == 1 { 1 } else { scaled(plan.threads) };
        let (connections, entries) = (scaled(plan.connections), scaled(plan.entries));
        *plan = Plan { threads, connections, entries, ..plan.clone() }.resized(sizes)?;
        self.scale = scale;
        Ok(())
    }

    /// Leaves out the two searches that say least: an audience of plain pub/sub, which is neither synced nor encrypted.
    pub fn shorten(&mut self) {
        self.others.retain(|entrant| !matches!(entrant, Entrant::Valkey | Entrant::Nats));
    }

    /// Keeps only the chosen peers.
    pub fn choose(&mut self, chosen: &[Entrant]) {
        self.is_as_stated &= self.rivals.iter().all(|rival| chosen.contains(rival));
        self.rivals.retain(|entrant| chosen.contains(entrant));
        let batches = self.rivals.contains(&Entrant::DurableStreams);
        self.others.retain(|entrant| chosen.contains(entrant) || (batches && *entrant == Entrant::FascicleBatched));
    }

    /// Fascicle is first.
    pub fn entrants(&self) -> impl Iterator<Item = Entrant> {
        [Entrant::Fascicle].into_iter().chain(self.rivals.iter().chain(&self.others).copied())
    }

    /// Each round runs every system once, so that a slow minute of the machine falls on all of them.
    pub fn run(&self, arena: &Arena) -> Standing {
        let mut runs: Vec<_> = self.entrants().map(|entrant| (entrant, Vec::<Result<Run>>::new())).collect();
        for round in 0..=self.rounds {
            for (entrant, runs) in &mut runs {
                let last = runs.iter().flatten().last().map(|run| run.figures[0].value as u32);
                // A peer with no figure at the end gets one more chance.
                if round < self.rounds || (last.is_none() && !entrant.is_ours()) {
                    runs.push(self.measure(*entrant, last, arena));
                }
            }
        }
        Standing::new(self, runs)
    }

    /// Each run has a runtime of its own, so that none inherits another's tasks or sockets.
    fn measure(&self, entrant: Entrant, last: Option<u32>, arena: &Arena) -> Result<Run> {
        match &self.work {
            Work::Load(plan) => arena.host.generate(async || trial(entrant, plan, arena).await).map(Run::from),
            Work::Search(plan, limit, first) => {
                let first =
                    last.or(*first).unwrap_or((f64::from(self.expected_limit(entrant)) * self.scale).ceil() as u32);
                let plan = match self.row {
                    Row::Fleet => Plan { threads: first, ..plan.clone() },
                    _ => Plan { connections: first, ..plan.clone() },
                };
                let limit = Limit { most: limit.most.min(self.most_for_descriptors(entrant)), ..*limit };
                let search = async || find_limit(&plan, limit, async |plan| trial(entrant, plan, arena).await).await;
                arena.host.generate(search).map(Run::from)
            }
            // Bun and Node.js start faster with a second core.
            Work::Capsule(command) => {
                let arena = Arena { host: arena.host.unpinned(), ..arena.clone() };
                arena.host.generate(async || guarded(OVERHEAD_WITHIN, capsule::run(*command, entrant, &arena)).await)
            }
        }
    }

    /// Only where a search starts. A poor guess costs a few trials.
    fn expected_limit(&self, entrant: Entrant) -> u32 {
        match (self.row, entrant) {
            (Row::Fleet, Entrant::Fascicle) => 5000,
            (Row::Fleet, Entrant::ValkeyStreams) => 3000,
            (Row::Fleet, Entrant::Jetstream) => 1400,
            (Row::Fleet, _) => 600,
            (_, Entrant::Fascicle | Entrant::DurableStreams | Entrant::FascicleSse) => 5000,
            (_, Entrant::NatsTls) => 2000,
            _ => 3000,
        }
    }

    /// Running out of descriptors would pass for the system's own limit.
    fn most_for_descriptors(&self, entrant: Entrant) -> u32 {
        let each = match (self.row, entrant) {
            // A writer, a subscriber and a file.
            (Row::Fleet, Entrant::DurableStreams) => 3,
            (Row::Fleet, _) | (_, Entrant::Fascicle) => return u32::MAX,
            _ => 1,
        };
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        (descriptors.saturating_sub(SPARE_DESCRIPTORS) / each).try_into().unwrap_or(u32::MAX)
    }
}

/// Where there is no progress bar, each trial leaves a line on stderr.
pub async fn trial(entrant: Entrant, plan: &Plan, arena: &Arena) -> Result<Outcome> {
    let started = Instant::now();
    let outcome = guarded(plan.duration + OVERHEAD_WITHIN, entrant.run(plan, arena)).await;
    if arena.progress.is_hidden() {
        let result = match &outcome {
            Ok(Outcome { figures, latency: Some(latency), .. }) => {
                format!("{}, p99 {} ms", figures[0], rounded(latency.p99_ms))
            }
            Ok(Outcome { figures, .. }) => figures[0].to_string(),
            Err(error) => format!("{error:#}"),
        };
        eprintln!("{:>5.1} s  {} on {entrant}, {plan}: {result}", started.elapsed().as_secs_f64(), plan.scenario);
    }
    outcome
}
