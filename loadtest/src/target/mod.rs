//! Fascicle as a system under test.

mod agents;
mod kills;
mod nodes;
mod quic;

use anyhow::Result;
use indicatif::ProgressBar;
pub use nodes::{Launch, Nodes};
pub use quic::Fascicle;

use crate::report::mib;
use crate::{Figure, Outcome, Plan, Scenario, System, scenario};

impl Fascicle {
    /// Runs any scenario, and kills a node this many times meanwhile.
    pub async fn test(&self, plan: &Plan, kills: u32, progress: &ProgressBar) -> Result<Outcome> {
        if plan.scenario == Scenario::Agents {
            return scenario::agents::run(plan, self, progress).await;
        }
        let disturbance = (kills > 0).then(|| Box::pin(kills::run(self, kills, progress)) as _);
        let mut outcome = scenario::run(plan, self, progress, disturbance).await?;
        if plan.scenario == Scenario::Idle {
            outcome.figures.extend(self.restart_with_threads(plan, progress).await?);
            outcome.plan = plan.clone();
        }
        Ok(outcome)
    }

    /// The second half of `idle`.
    async fn restart_with_threads(&self, plan: &Plan, progress: &ProgressBar) -> Result<[Figure; 2]> {
        progress.set_message("storing threads");
        self.create(plan).await?;
        progress.set_message("restarting");
        let nodes = self.nodes()?;
        nodes.kill(0);
        let start = std::time::Instant::now();
        nodes.start(0).await?;
        self.connect().await?.thread(&self.thread(plan.threads - 1)).await?;
        Ok([
            Figure::new("ready after a kill", start.elapsed().as_secs_f64() * 1000.0, "ms"),
            Figure::new("memory with the stored threads", mib(nodes.usage().resident_bytes), "MiB"),
        ])
    }
}
