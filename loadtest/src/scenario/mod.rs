//! The scenarios, each written once for every system.

pub mod agents;
mod burst;
mod ingest;
mod limit;
mod meter;
mod paced;
mod session;
mod stored;

use anyhow::{Result, bail};
use futures_util::future::LocalBoxFuture;
use indicatif::ProgressBar;
pub use limit::{Limit, find_limit};

use crate::{Figure, Outcome, Plan, Scenario, System};
use session::Session;

/// Something done to the system under load. The load lasts until it is over, and its figures join the run's.
pub type Disturbance<'a> = LocalBoxFuture<'a, Result<Vec<Figure>>>;

/// Runs a plan on a system that has no threads yet. It fails if an entry is wrong or the system falls behind for good.
pub async fn run(
    plan: &Plan,
    system: &dyn System,
    progress: &ProgressBar,
    disturbance: Option<Disturbance<'_>>,
) -> Result<Outcome> {
    // The stored threads of `idle` are measured apart, so that they do not hide what its connections take.
    let plan = &Plan { threads: if plan.scenario == Scenario::Idle { 1 } else { plan.threads }, ..plan.clone() };
    let session = Session::open(plan, system, progress, disturbance).await?;
    match plan.scenario {
        Scenario::Burst => burst::run(session).await,
        Scenario::Fleet | Scenario::Audience => paced::run(session).await,
        Scenario::Ingest | Scenario::Replicated => ingest::run(session).await,
        Scenario::Replay => stored::replay(session).await,
        Scenario::Idle => stored::idle(session).await,
        Scenario::Agents => bail!("agents needs a system that runs agents"),
    }
}
