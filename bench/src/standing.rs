//! Medians, ranges and ratios, and whether they meet the target.

use anyhow::Result;
use fascicle_loadtest::report::rounded;
use fascicle_loadtest::{Figure, Latency, Outcome, Profile};
use serde::{Deserialize, Serialize};

use crate::contest::{Contest, Row};
use crate::entrant::Entrant;

/// One scenario's result.
#[derive(Serialize)]
pub struct Standing {
    #[serde(flatten)]
    pub verdict: Verdict,
    /// Fascicle is first.
    pub systems: Vec<Score>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    pub scenario: String,
    /// Fascicle's advantage over `peer`, the best of those that the target names. Above 1, Fascicle is ahead.
    pub ratio: Option<f64>,
    pub peer: Option<String>,
    /// It never is while a rival has no figure or an unknown limit. Other work than the target's is not judged.
    pub met: Option<bool>,
    /// Tells apart the figures of a scenario that has two.
    pub name: String,
    pub unit: String,
    pub less_is_better: bool,
    /// The two medians behind the ratio.
    pub ours: Option<f64>,
    pub theirs: Option<f64>,
    pub target_ratio: Option<f64>,
    pub bounds: Vec<Bound>,
}

/// A figure of Fascicle's that the target limits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bound {
    pub figure: String,
    pub value: f64,
    pub most: f64,
    pub unit: String,
}

/// One system's runs.
#[derive(Serialize)]
pub struct Score {
    #[serde(skip)]
    pub entrant: Entrant,
    pub name: String,
    /// Whether the target names it.
    pub rival: bool,
    /// Of the headline figure.
    #[serde(flatten)]
    pub spread: Option<Spread>,
    /// Fascicle's advantage over it.
    pub ratio: Option<f64>,
    /// In the order of their headline figures.
    pub runs: Vec<Run>,
    pub failures: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub work: String,
    pub system: Profile,
    /// The first is the headline.
    pub figures: Vec<Figure>,
    pub latency: Option<Latency>,
    pub server_busy: Option<f64>,
    pub generator_busy: Option<f64>,
}

impl From<Outcome> for Run {
    fn from(Outcome { plan, system, figures, latency, server_busy, generator_busy, .. }: Outcome) -> Self {
        Self { work: plan.to_string(), system, figures, latency, server_busy, generator_busy: Some(generator_busy) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let (&min, &max) = values.first().zip(values.last())?;
        Some(Self { median: values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]), min, max })
    }

    pub fn range(&self) -> String {
        format!("{} to {}", rounded(self.min), rounded(self.max))
    }
}

impl Score {
    /// The run in the middle.
    pub fn typical(&self) -> Option<&Run> {
        self.runs.get(self.runs.len() / 2)
    }

    /// It held the largest size that its search may try.
    pub fn is_lower_bound(&self) -> bool {
        self.typical().is_some_and(|run| run.figures[0].name.ends_with("at least"))
    }

    /// The named figure, as the median of the runs that have it.
    pub fn figure(&self, name: &str) -> Option<Figure> {
        let named = || self.runs.iter().flat_map(|run| &run.figures).filter(|figure| figure.name == name);
        Some(Figure { value: Spread::of(named().map(|figure| figure.value))?.median, ..*named().next()? })
    }

    /// The system's name, as a reader knows it.
    pub fn label(&self) -> String {
        match (self.entrant, self.typical()) {
            (Entrant::FascicleBatched, _) => "Fascicle, batched".into(),
            (_, Some(run)) => run.system.name.clone(),
            (_, None) => self.name.clone(),
        }
    }
}

impl Standing {
    pub fn new(contest: &Contest, runs: Vec<(Entrant, Vec<Result<Run>>)>) -> Self {
        let score = |(entrant, results): (Entrant, Vec<Result<Run>>)| {
            let failures = results.iter().filter_map(|run| Some(format!("{:#}", run.as_ref().err()?))).collect();
            let mut runs: Vec<_> = results.into_iter().flatten().collect();
            runs.sort_by(|a, b| a.figures[0].value.total_cmp(&b.figures[0].value));
            let spread = Spread::of(runs.iter().map(|run| run.figures[0].value));
            let rival = contest.rivals.contains(&entrant);
            Score { entrant, name: entrant.to_string(), rival, spread, ratio: None, runs, failures }
        };
        let mut systems: Vec<_> = runs.into_iter().map(score).collect();
        for index in 1..systems.len() {
            let both = opposite(&systems, systems[index].entrant).zip(systems[index].spread);
            systems[index].ratio = both.map(|(ours, theirs)| advantage(contest.row, ours, theirs.median));
        }
        Self { verdict: Verdict::new(contest, &systems), systems }
    }

    /// How Fascicle's SSE compares with that of Durable Streams.
    pub fn sse_ratio(&self) -> Option<f64> {
        let median = |entrant| Some(self.systems.iter().find(|score| score.entrant == entrant)?.spread?.median);
        let is_replay = self.verdict.scenario == crate::name(Row::Replay);
        let theirs = if is_replay { Entrant::DurableStreamsSse } else { Entrant::DurableStreams };
        Some(median(Entrant::FascicleSse)? / median(theirs)?)
    }
}

/// Our median with the same batching and interface as this peer's. One failed run of ours forfeits the comparison.
fn opposite(systems: &[Score], peer: Entrant) -> Option<f64> {
    let like = |entrant| systems.iter().find(|score| score.entrant == entrant);
    let ours = match peer {
        Entrant::DurableStreams => like(Entrant::FascicleBatched).unwrap_or(&systems[0]),
        Entrant::DurableStreamsSse => like(Entrant::FascicleSse)?,
        _ => &systems[0],
    };
    ours.spread.filter(|_| ours.failures.is_empty() && !peer.is_ours()).map(|spread| spread.median)
}

fn advantage(row: Row, ours: f64, theirs: f64) -> f64 {
    if row.is_a_cost() { theirs / ours } else { ours / theirs }
}

impl Verdict {
    fn new(contest: &Contest, systems: &[Score]) -> Self {
        let (rivals, (target_ratio, limits)) = (|| systems.iter().filter(|score| score.rival), contest.target());
        let best = rivals().filter_map(|score| Some((score.ratio?, score))).min_by(|a, b| a.0.total_cmp(&b.0));
        let (ratio, peer) = best.unzip();
        let bound = |&(name, most): &(&str, f64)| {
            let Figure { value, unit, .. } = systems[0].figure(name)?;
            Some(Bound { figure: name.into(), value, most, unit: unit.into() })
        };
        let bounds: Vec<_> = limits.iter().filter_map(bound).collect();
        let is_ahead =
            |target| ratio >= Some(target) && rivals().all(|score| score.ratio.is_some() && !score.is_lower_bound());
        let is_within = bounds.iter().filter(|bound| bound.value <= bound.most).count() == limits.len();
        Self {
            scenario: crate::name(contest.row),
            ratio,
            peer: peer.map(|score| score.name.clone()),
            met: contest
                .is_as_stated
                .then(|| systems[0].failures.is_empty() && is_within && target_ratio.is_none_or(is_ahead)),
            name: contest.name(),
            unit: systems.iter().find_map(Score::typical).map_or("", |run| run.figures[0].unit).into(),
            ours: peer.map_or(systems[0].spread.map(|ours| ours.median), |peer| opposite(systems, peer.entrant)),
            theirs: peer.and_then(|score| Some(score.spread?.median)),
            less_is_better: contest.row.is_a_cost(),
            target_ratio,
            bounds,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Entrant::*;
    use super::*;

    /// A figure of 0 stands for a failed run.
    fn verdict(row: Row, runs: &[(Entrant, &[f64])]) -> (Option<f64>, Option<String>, bool) {
        let run = |&value: &f64| {
            anyhow::ensure!(value > 0.0, "a failed run");
            Ok(Run {
                work: String::new(),
                system: Profile { name: String::new(), synced: true, encrypted: true },
                figures: vec![Figure::new("", value, "")],
                latency: None,
                server_busy: None,
                generator_busy: None,
            })
        };
        let runs = runs.iter().map(|(entrant, values)| (*entrant, values.iter().map(run).collect()));
        let Verdict { ratio, peer, met, .. } = Standing::new(&Contest::of(row, true)[0], runs.collect()).verdict;
        (ratio, peer, met.unwrap())
    }

    #[test]
    fn the_ratio_is_of_medians_against_the_best_peer_that_the_target_names() {
        let runs: [(_, &[_]); 4] =
            [(Fascicle, &[90.0, 10.0, 12.0]), (ValkeyTls, &[2.0, 4.0]), (NatsTls, &[6.0, 0.0]), (Nats, &[24.0])];
        assert_eq!(verdict(Row::Audience, &runs), (Some(2.0), Some("nats-tls".into()), true));
        assert_eq!(verdict(Row::Idle, &runs), (Some(0.25), Some("valkey-tls".into()), false));
    }

    #[test]
    fn a_peer_is_set_against_the_same_batching() {
        let runs: [(_, &[_]); 4] =
            [(Fascicle, &[6.0]), (Jetstream, &[2.0]), (DurableStreams, &[10.0]), (FascicleBatched, &[15.0])];
        assert_eq!(verdict(Row::Ingest, &runs), (Some(1.5), Some("durable-streams".into()), false));
    }

    #[test]
    fn no_target_is_met_after_a_failed_run_of_ours_or_without_a_rival() {
        assert_eq!(verdict(Row::Burst, &[(Fascicle, &[9.0, 0.0]), (Nats, &[1.0])]), (None, None, false));
        let runs: [(_, &[_]); 3] = [(Fascicle, &[9.0]), (Nats, &[1.0]), (Valkey, &[0.0])];
        assert_eq!(verdict(Row::Burst, &runs), (Some(9.0), Some("nats".into()), false));
    }
}
