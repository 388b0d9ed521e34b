//! Medians, ranges and ratios.

use anyhow::Result;
use fascicle_loadtest::{Outcome, Scenario};
use serde::Serialize;

use crate::contest::Contest;
use crate::entrant::Entrant;

/// One scenario's result.
#[derive(Serialize)]
pub struct Standing {
    pub scenario: Scenario,
    /// Fascicle's advantage over `peer`, the best of those that the target names. Above 1, Fascicle is ahead.
    pub ratio: Option<f64>,
    pub peer: Option<String>,
    /// Fascicle is first.
    pub systems: Vec<Score>,
}

/// One system's runs.
#[derive(Serialize)]
pub struct Score {
    pub name: String,
    /// Whether the target names it.
    pub rival: bool,
    /// Of the headline figure.
    #[serde(flatten)]
    pub spread: Option<Spread>,
    /// Fascicle's advantage over it.
    pub ratio: Option<f64>,
    /// In the order of their headline figures.
    pub runs: Vec<Outcome>,
    pub failures: Vec<String>,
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
}

impl Score {
    /// The run in the middle.
    pub fn typical(&self) -> Option<&Outcome> {
        self.runs.get(self.runs.len() / 2)
    }
}

impl Standing {
    pub fn new(contest: &Contest, runs: Vec<(Entrant, Vec<Result<Outcome>>)>) -> Self {
        let scenario = contest.plan.scenario;
        let score = |(entrant, results): (Entrant, Vec<Result<Outcome>>)| {
            let failures = results.iter().filter_map(|run| Some(format!("{:#}", run.as_ref().err()?))).collect();
            let mut runs: Vec<_> = results.into_iter().flatten().collect();
            runs.sort_by(|a, b| a.figures[0].value.total_cmp(&b.figures[0].value));
            let spread = Spread::of(runs.iter().map(|run| run.figures[0].value));
            let rival = contest.rivals.contains(&entrant);
            Score { name: entrant.to_string(), rival, spread, ratio: None, runs, failures }
        };
        let mut systems: Vec<_> = runs.into_iter().map(score).collect();
        // One failed run of ours forfeits the comparison.
        let ours = systems[0].spread.filter(|_| systems[0].failures.is_empty());
        for system in &mut systems[1..] {
            system.ratio =
                ours.zip(system.spread).map(|(ours, theirs)| advantage(scenario, ours.median, theirs.median));
        }
        let rivals = systems.iter().filter(|system| system.rival);
        let best =
            rivals.filter_map(|system| Some((system.ratio?, system.name.clone()))).min_by(|a, b| a.0.total_cmp(&b.0));
        let (ratio, peer) = best.unzip();
        Self { scenario, ratio, peer, systems }
    }
}

fn advantage(scenario: Scenario, ours: f64, theirs: f64) -> f64 {
    match scenario {
        // Their figures are costs.
        Scenario::Idle | Scenario::Agents => theirs / ours,
        _ => ours / theirs,
    }
}

#[cfg(test)]
mod tests {
    use fascicle_loadtest::{Figure, Plan, Profile};

    use super::*;

    fn standing(scenario: Scenario, runs: &[(Entrant, &[f64])]) -> Standing {
        let run = |&value: &f64| {
            anyhow::ensure!(value > 0.0, "a failed run");
            Ok(Outcome {
                plan: Plan::usual(scenario),
                system: Profile { name: String::new(), synced: true, encrypted: true },
                figures: vec![Figure::new("", value, "")],
                verified: 0,
                seconds: 1.0,
                latency: None,
                server_busy: None,
                generator_busy: 0.0,
                timeline: Vec::new(),
            })
        };
        let runs = runs.iter().map(|(entrant, values)| (*entrant, values.iter().map(run).collect()));
        Standing::new(&Contest::new(scenario, true), runs.collect())
    }

    #[test]
    fn the_ratio_is_of_medians_against_the_best_peer_that_the_target_names() {
        use Entrant::*;
        let runs: [(_, &[_]); 4] =
            [(Fascicle, &[90.0, 10.0, 12.0]), (ValkeyTls, &[2.0, 4.0]), (NatsTls, &[6.0, 0.0]), (Nats, &[24.0])];
        let audience = standing(Scenario::Audience, &runs);
        assert_eq!((audience.ratio, audience.peer.as_deref()), (Some(2.0), Some("nats-tls")));
        assert_eq!(audience.systems[3].ratio, Some(0.5));
        let idle = standing(Scenario::Idle, &runs);
        assert_eq!((idle.ratio, idle.peer.as_deref()), (Some(0.25), Some("valkey-tls")));
    }

    #[test]
    fn a_failed_run_of_ours_leaves_no_ratio() {
        let runs: [(_, &[_]); 2] = [(Entrant::Fascicle, &[9.0, 0.0]), (Entrant::Nats, &[1.0])];
        assert_eq!(standing(Scenario::Burst, &runs).ratio, None);
    }
}
