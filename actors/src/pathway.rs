//! The Pathway actor: one for each invocation, from its middleware to its ending.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fascicle_wire::Json;
use fascicle_wire::payload::{AgentError, InputQueued};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::time::sleep;

use crate::journal::now_ms;
use crate::{Budget, Definition, Ending, Halt, Invocation, agent_loop};

/// The route of the agent loop.
pub const DEFAULT_PATHWAY: &str = "default";

/// A handler for a route other than the default one. Unlike the agent loop, it cannot be resumed after a crash.
#[async_trait]
pub trait Pathway: Send + Sync {
    /// What it returns is the `result` of `pathway:complete`.
    async fn run(&self, invocation: &Invocation, input: InputQueued) -> Result<Option<Json>, Halt>;

    /// How long it has to return after a cancel, before its future is dropped.
    fn cancel_grace(&self) -> Duration {
        Duration::from_millis(250)
    }
}

/// A pathway takes no messages: it is cancelled through its [`Invocation`].
pub(crate) enum NoMessage {}

pub(crate) struct PathwayActor;

impl Actor for PathwayActor {
    type Msg = NoMessage;
    type State = Invocation;
    type Arguments = Invocation;

    async fn pre_start(
        &self,
        _: ActorRef<NoMessage>,
        invocation: Invocation,
    ) -> Result<Invocation, ActorProcessingErr> {
        Ok(invocation)
    }

    // A kill interrupts this, and a panic in it reaches the Thread as a failure.
    async fn post_start(
        &self,
        myself: ActorRef<NoMessage>,
        invocation: &mut Invocation,
    ) -> Result<(), ActorProcessingErr> {
        let thread = invocation.thread();
        let mut work = pin!(invoke(invocation));
        // All that the pathway logs between two waits is one write, and nothing that it logs is left waiting with it.
        poll_fn(|context| {
            let poll = work.as_mut().poll(context);
            thread.settle(&mut thread.lock());
            poll
        })
        .await;
        myself.stop(None);
        Ok(())
    }
}

async fn invoke(invocation: &Invocation) {
    let thread = invocation.thread();
    let outcome = tokio::select! {
        biased;
        outcome = handle(invocation) => outcome,
        never = enforce_time_limit(invocation) => match never {},
    };
    let ending = match outcome {
        Err(Halt::Cancelled) => invocation.why_stopped(),
        _ if invocation.is_cancelled() => invocation.why_stopped(),
        Ok(result) => Ending::Complete { result },
        Err(Halt::Error(error)) => Ending::Error(error),
    };
    let children: Vec<_> = {
        let mut core = thread.lock();
        invocation.stop_taking_input();
        core.children_of(invocation.id()).iter().filter_map(|id| core.stop(id, Ending::parent_ended())).collect()
    };
    futures_util::future::join_all(children).await;
    for extension in thread.extensions() {
        extension.before_ending(invocation).await;
    }
    thread.end(invocation.id(), ending);
}

async fn handle(invocation: &Invocation) -> Result<Option<Json>, Halt> {
    let input = invocation.unless_cancelled(prepare(invocation)).await??;
    if invocation.pathway() == DEFAULT_PATHWAY {
        return agent_loop::run(invocation).await.map(|()| None);
    }
    let agent = invocation.agent();
    let pathway = agent.pathways.get(invocation.pathway()).ok_or_else(|| not_found(&agent, invocation.pathway()))?;
    let overdue = async {
        invocation.cancelled().await;
        sleep(pathway.cancel_grace()).await;
    };
    let result = tokio::select! {
        result = pathway.run(invocation, input.unwrap_or_default()) => result?,
        () = overdue => return Err(Halt::Cancelled),
    };
    invocation.thread().check_size("the result", result.as_ref().map_or(0, |result| result.as_str().len()))?;
    Ok(result)
}

/// Equips the agent and runs its middleware. It gives the message, unless the loop has already taken it.
async fn prepare(invocation: &Invocation) -> Result<Option<InputQueued>, Halt> {
    let (input, max_cost_usd, spent) = invocation.step(|steps| {
        let open = steps.open();
        (open.prompt.as_ref().map(|prompt| prompt.input.clone()), open.max_cost_usd, open.billing.nano_usd())
    })?;
    let mut agent = Definition::clone(&invocation.agent());
    let narrowing = invocation.step(|steps| steps.open().policy.clone())?;
    agent.narrowings.extend(narrowing.map(|policy| policy.decode()).transpose()?);
    // A nested invocation has its parent's budget already.
    let own_limit = agent.limits.cost_usd.filter(|_| !invocation.is_nested());
    if let Some(limit) = own_limit.into_iter().chain(max_cost_usd).reduce(f64::min) {
        let budget = Budget::new(limit);
        budget.charge(spent);
        agent.budgets.push(Arc::new(budget));
    }
    if invocation.is_nested() {
        invocation.set_agent(agent);
        return Ok(input);
    }
    for extension in invocation.thread().extensions() {
        extension.equip(invocation, &mut agent).await?;
    }
    invocation.step(|steps| agent.offer_only(steps.settings().tools.as_deref()))?;
    invocation.set_agent(agent);
    if let Some(input) = &input {
        for hooks in &invocation.agent().hooks {
            hooks.before_invocation(invocation, input).await?;
        }
    }
    Ok(input)
}

async fn enforce_time_limit(invocation: &Invocation) -> NoMessage {
    let limit = invocation.agent().limits.time_s.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    if let (Some(limit), Ok(started_ms)) = (limit, invocation.step(|steps| steps.open().started_ms)) {
        sleep(limit.saturating_sub(Duration::from_millis(now_ms().saturating_sub(started_ms)))).await;
        invocation.stop(Ending::Error(AgentError::Timeout {
            message: format!("the invocation passed its time limit of {limit:?}; raise limits.time_s to allow more"),
            operation: Some("invocation".into()),
            limit_ms: Some(limit.as_millis() as u64),
        }));
    }
    pending().await
}

fn not_found(agent: &Definition, pathway: &str) -> AgentError {
    let available: Vec<_> = [DEFAULT_PATHWAY.to_owned()].into_iter().chain(agent.pathways.keys().cloned()).collect();
    let message = format!("{} has no pathway {pathway:?}; it has {}", agent.name, available.join(", "));
    AgentError::PathwayNotFound { message, pathway: pathway.to_owned(), available }
}
