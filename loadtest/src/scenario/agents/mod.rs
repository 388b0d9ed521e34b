//! `agents`: the system runs the agent loop, and the harness is both its provider and its audience.
//!
//! First come short turns that the provider answers at once, which show the time that the loop adds. Then every run's
//! answer is held open and fed as a `fleet` is, which shows the CPU for each token without that of starting a run.

mod provider;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use indicatif::ProgressBar;
use provider::ANSWER;
pub use provider::{Provider, endless_prompt, shell_prompt};
use tokio::time::timeout;

use super::session::Session;
use crate::tally::histogram;
use crate::{Figure, Latency, Outcome, Plan, Profile, Reading, Subscriber, System, Usage, Writer, WrongEntry};

const TURNS_IN_CONVERSATION: u32 = 10;
const CONVERSATIONS_PER_SECOND: f64 = 20.0;

/// A system that runs agents.
#[async_trait(?Send)]
pub trait Agents {
    fn profile(&self) -> Profile;

    fn usage(&self) -> Option<Usage>;

    /// Points its agent at a provider of OpenAI's chat completions.
    async fn configure(&self, base_url: &str) -> Result<()>;

    async fn conversation(&self) -> Result<Box<dyn Conversation>>;

    /// Opens a connection, and for each subscriber starts a run with the [`endless_prompt`] of its thread.
    async fn runs(&self, subscribers: Vec<Subscriber>) -> Result<Vec<Reading>>;
}

#[async_trait(?Send)]
pub trait Conversation {
    /// Returns the answer once the run is over.
    async fn turn(&mut self, prompt: &str) -> Result<String>;
}

pub async fn run(plan: &Plan, agents: &dyn Agents, progress: &ProgressBar) -> Result<Outcome> {
    let provider = Provider::start(plan.threads).await?;
    agents.configure(provider.base_url()).await?;
    progress.set_message("timing turns");
    let turns = time_turns(plan, agents).await?;

    let hosted = Hosted { agents, provider, plan };
    let mut outcome = super::paced::run(Session::open(plan, &hosted, progress, None).await?).await?;
    let (busy, per_second) =
        (outcome.server_busy.context("agents needs a server of its own")?, outcome.figures[0].value);
    outcome.figures = vec![
        Figure::new("server CPU", busy * 1e6 / per_second, "µs/token"),
        Figure::new("time added to a turn, median", turns.p50_ms, "ms"),
        Figure::new("time added to a turn, p99", turns.p99_ms, "ms"),
        Figure::new("delivered", per_second, "tokens/s"),
    ];
    Ok(outcome)
}

async fn time_turns(plan: &Plan, agents: &dyn Agents) -> Result<Latency> {
    let conversations = ((plan.duration.as_secs_f64() * CONVERSATIONS_PER_SECOND) as u32).clamp(2, 200);
    let mut times = histogram();
    for number in 0..conversations {
        // The first half is the warm-up, which a runtime that compiles as it goes needs.
        if number == conversations / 2 {
            times.reset();
        }
        let mut conversation = agents.conversation().await?;
        for _ in 0..TURNS_IN_CONVERSATION {
            let start = Instant::now();
            let answer = timeout(plan.patience, conversation.turn("Go on.")).await.context("a turn did not end")??;
            times.saturating_record(start.elapsed().as_micros() as u64);
            ensure!(answer == ANSWER, WrongEntry(format!("a turn gave {answer:?}, and the provider said {ANSWER:?}")));
        }
    }
    Latency::of(&times).context("no turn was timed")
}

/// Runs, seen as threads that are written through their provider.
struct Hosted<'a> {
    agents: &'a dyn Agents,
    provider: Provider,
    plan: &'a Plan,
}

#[async_trait(?Send)]
impl System for Hosted<'_> {
    fn profile(&self) -> Profile {
        self.agents.profile()
    }

    fn usage(&self) -> Option<Usage> {
        self.agents.usage()
    }

    async fn create(&self, _: &Plan) -> Result<()> {
        // Each run makes its own thread.
        Ok(())
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        let writer = timeout(self.plan.patience, self.provider.writer()).await;
        Ok(Box::new(writer.context("some runs never called the provider")?))
    }

    async fn reader(&self, subscribers: Vec<Subscriber>) -> Result<Vec<Reading>> {
        self.agents.runs(subscribers).await
    }
}
