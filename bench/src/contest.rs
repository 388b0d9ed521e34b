//! For each scenario: its size, its peers, and which of them the target names.

use std::time::Duration;

use anyhow::{Result, ensure};
use fascicle_loadtest::scenario::{Limit, find_limit};
use fascicle_loadtest::{Outcome, Plan, Scenario};

use crate::entrant::{Arena, Entrant};
use crate::standing::Standing;

pub struct Contest {
    pub plan: Plan,
    pub rounds: u32,
    /// Set where the figure is the largest size held.
    limit: Option<Limit>,
    /// The scenario's ratio is against the best of these.
    pub rivals: Vec<Entrant>,
    /// Reported beside them.
    others: Vec<Entrant>,
}

impl Contest {
    pub fn new(scenario: Scenario, quick: bool) -> Self {
        use Entrant::*;
        const DURABLE: &[Entrant] = &[ValkeyStreams, Jetstream, DurableStreams];
        let usual = Plan { duration: Duration::from_secs(if quick { 2 } else { 5 }), ..Plan::usual(scenario) };
        let (plan, rivals, others): (_, &[_], &[_]) = match scenario {
            Scenario::Burst => {
                (usual, &[ValkeyTlsJson, ValkeyTls, Valkey, NatsTls, Nats, DurableStreams], &[FascicleSse])
            }
            Scenario::Fleet => (Plan { threads: 2000, ..usual }, DURABLE, &[]),
            Scenario::Audience => (
                Plan { connections: 2000, ..usual },
                &[ValkeyTls, NatsTls],
                &[Valkey, Nats, DurableStreams, FascicleSse],
            ),
            Scenario::Ingest => (usual, DURABLE, &[FascicleBatched]),
            Scenario::Replicated => (usual, &[Jetstream], &[]),
            Scenario::Replay => (Plan { entries: 1_000_000, ..usual }, DURABLE, &[FascicleSse]),
            Scenario::Idle => {
                let threads = if quick { 100_000 } else { 1_000_000 };
                (Plan { connections: 10_000, threads, ..usual }, &[ValkeyTls, NatsTls], &[])
            }
            Scenario::Agents => (usual, &[Pi], &[]),
        };
        let searches = matches!(scenario, Scenario::Fleet | Scenario::Audience);
        let limit = searches.then_some(Limit { most: 64_000, refinements: if quick { 2 } else { 3 } });
        let slow = searches || matches!(scenario, Scenario::Idle | Scenario::Replay | Scenario::Replicated);
        let rounds = match (quick, slow) {
            (true, true) => 1,
            (true, false) => 2,
            (false, true) => 3,
            (false, false) => 5,
        };
        Self { plan, rounds, limit, rivals: rivals.to_vec(), others: others.to_vec() }
    }

    /// Leaves out the two searches that say least: an audience of plain pub/sub, which is neither synced nor encrypted.
    pub fn shorten(&mut self) {
        self.others.retain(|entrant| !matches!(entrant, Entrant::Valkey | Entrant::Nats));
    }

    /// Keeps only the chosen peers.
    pub fn choose(&mut self, chosen: &[Entrant]) -> Result<()> {
        let all: Vec<_> = self.entrants().skip(1).map(|entrant| entrant.to_string()).collect();
        self.rivals.retain(|entrant| chosen.contains(entrant));
        self.others.retain(|entrant| chosen.contains(entrant));
        let (scenario, all) = (self.plan.scenario, all.join(", "));
        ensure!(self.entrants().count() > 1, "none of those peers takes part in {scenario}, which has {all}");
        Ok(())
    }

    /// Fascicle is first.
    pub fn entrants(&self) -> impl Iterator<Item = Entrant> {
        [Entrant::Fascicle].into_iter().chain(self.rivals.iter().chain(&self.others).copied())
    }

    /// Each round runs every system once, so that a slow minute of the machine falls on all of them.
    pub async fn run(&self, arena: &Arena) -> Standing {
        let mut runs: Vec<_> = self.entrants().map(|entrant| (entrant, Vec::new())).collect();
        for _ in 0..self.rounds {
            for (entrant, outcomes) in &mut runs {
                outcomes.push(self.measure(*entrant, arena).await);
            }
        }
        Standing::new(self, runs)
    }

    async fn measure(&self, entrant: Entrant, arena: &Arena) -> Result<Outcome> {
        match self.limit {
            Some(limit) => find_limit(&self.plan, limit, async |plan| entrant.run(plan, arena).await).await,
            None => entrant.run(&self.plan, arena).await,
        }
    }
}
