//! One run of a pathway, as its handler, tools and hooks see it.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fascicle_wire::api::SendMessage;
use fascicle_wire::payload::{AgentError, BillingTotal};
use fascicle_wire::{Code, Fault, Json};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::thread::{Open, Steps, to_input};
use crate::{Change, ContextMessage, DEFAULT_PATHWAY, Definition, Thread};

const LEASE_POLL: Duration = Duration::from_millis(10);

/// Why a pathway stops short.
#[derive(Clone, Debug, PartialEq)]
pub enum Halt {
    Cancelled,
    /// Becomes an `axon:agent:error`, then `pathway:error`.
    Error(AgentError),
}

impl Halt {
    /// An error of the kind `pathway:error`.
    pub fn failed(message: impl Display) -> Self {
        Self::Error(pathway_error(message))
    }
}

impl From<AgentError> for Halt {
    fn from(error: AgentError) -> Self {
        Self::Error(error)
    }
}

impl From<Fault> for Halt {
    fn from(fault: Fault) -> Self {
        Self::failed(fault)
    }
}

/// The pathway's name is filled in when it ends.
fn pathway_error(message: impl Display) -> AgentError {
    AgentError::Pathway { message: message.to_string(), pathway: String::new() }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Complete { result: Option<Json> },
    Abort { reason: Option<String> },
    Error(AgentError),
}

impl Ending {
    pub(crate) fn failed(message: impl Display) -> Self {
        Self::Error(pathway_error(message))
    }

    pub(crate) fn interrupted() -> Self {
        Self::Abort { reason: Some("interrupted".into()) }
    }

    pub(crate) fn parent_ended() -> Self {
        Self::Abort { reason: Some("its parent ended".into()) }
    }
}

/// What an invocation came to.
#[derive(Clone, Debug, PartialEq)]
pub struct Ended {
    pub ending: Ending,
    /// Its last `axon:agent:message`.
    pub text: Option<String>,
    /// `None` when no engine was called.
    pub billing: Option<BillingTotal>,
}

/// An invocation to start inside another.
#[derive(Default)]
pub struct Nest {
    /// Its `mode` is ignored: a nested invocation skips the queue.
    pub message: SendMessage,
    /// By default, the parent's, as it was equipped.
    pub agent: Option<Definition>,
    /// Gives it a conversation of its own. So does a loop that is already running on the thread's.
    pub isolated: bool,
}

/// A nested invocation. Dropping this cancels it.
pub struct Nested {
    pub invocation: Invocation,
    ended: BoxFuture<'static, Result<Ended, Fault>>,
    _cancel: DropGuard,
}

impl Nested {
    pub async fn ended(self) -> Result<Ended, Fault> {
        self.ended.await
    }
}

#[derive(Clone)]
pub struct Invocation(Arc<Shared>);

struct Shared {
    thread: Thread,
    id: String,
    pathway: String,
    is_nested: bool,
    agent: Mutex<Arc<Definition>>,
    cancel: CancellationToken,
    why: OnceLock<Ending>,
    /// Its loop has found its queues empty for the last time. Changed only under the thread's lock.
    is_finishing: AtomicBool,
}

pub(crate) fn has_ended() -> Fault {
    Fault::new(Code::Conflict, "the invocation has ended")
}

impl Invocation {
    pub(crate) fn new(thread: Thread, open: &Open, agent: Arc<Definition>, parent: Option<&Self>) -> Self {
        Self(Arc::new(Shared {
            thread,
            id: open.start.invocation_id.clone(),
            pathway: open.start.pathway.clone(),
            is_nested: parent.is_some(),
            agent: Mutex::new(agent),
            cancel: parent.map_or_else(CancellationToken::new, |parent| parent.0.cancel.child_token()),
            why: OnceLock::new(),
            is_finishing: AtomicBool::new(false),
        }))
    }

    pub fn id(&self) -> &str {
        &self.0.id
    }

    pub fn pathway(&self) -> &str {
        &self.0.pathway
    }

    pub fn is_nested(&self) -> bool {
        self.0.is_nested
    }

    pub fn thread(&self) -> &Thread {
        &self.0.thread
    }

    /// The version that it started with, with the thread's settings and its extensions' additions.
    pub fn agent(&self) -> Arc<Definition> {
        self.0.agent.lock().clone()
    }

    /// Whom its message named to pay for it.
    pub fn account(&self) -> Option<String> {
        self.step(|steps| steps.open().account.clone()).ok()?
    }

    /// Its conversation as it stands. An answer that calls tools enters together with their results.
    pub fn messages(&self) -> Vec<ContextMessage> {
        self.step(|steps| steps.conversation().messages()).unwrap_or_default()
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.cancel.is_cancelled()
    }

    /// Resolves when it is cancelled, has ended, or has lost its thread.
    pub async fn cancelled(&self) {
        self.0.cancel.cancelled().await;
    }

    /// Drops `work` if the invocation is cancelled first.
    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T, Halt> {
        tokio::select! {
            biased;
            () = self.cancelled() => Err(Halt::Cancelled),
            output = work => Ok(output),
        }
    }

    /// As [`Thread::write`], in this invocation. It is refused once the invocation has ended.
    pub async fn write(&self, change: impl Into<Change>) -> Result<u64, Fault> {
        self.write_if(change.into(), |_| true).await
    }

    /// Waits until all that has been written has committed, and this node is sure to be the only owner. Call it
    /// between recording an effect's intent and starting that effect.
    pub async fn ready_for_effect(&self) -> Result<(), Halt> {
        let thread = self.thread();
        let ready = async {
            thread.committed().await?;
            while thread.journal().lease_remaining(thread.shard()).is_none_or(|lease| lease.is_zero()) {
                tokio::time::sleep(LEASE_POLL).await;
            }
            Ok(())
        };
        self.unless_cancelled(ready).await?
    }

    /// Starts an invocation inside this one, with an id of its own. Its cost is added to this one's.
    pub fn nest(&self, nest: Nest) -> Result<Nested, Fault> {
        let input = to_input(self.thread(), nest.message)?;
        let agent = nest.agent.map_or_else(|| self.agent(), Arc::new);
        let (invocation, ended) = self.thread().nest(self, input, agent, nest.isolated)?;
        Ok(Nested { _cancel: invocation.0.cancel.clone().drop_guard(), invocation, ended: ended.boxed() })
    }

    /// Runs the agent loop on `message` as a nested invocation, and gives its last answer.
    pub async fn request(&self, message: impl Into<SendMessage>) -> Result<String, Halt> {
        let ended = self.nest(Nest { message: message.into(), ..Nest::default() })?.ended().await?;
        match ended.ending {
            Ending::Complete { .. } => Ok(ended.text.unwrap_or_default()),
            Ending::Abort { .. } => Err(Halt::Cancelled),
            Ending::Error(error) => Err(error.into()),
        }
    }

    pub(crate) async fn write_if(&self, change: Change, holds: impl FnOnce(&Open) -> bool) -> Result<u64, Fault> {
        let id = self.id();
        self.thread()
            .write_if(change, Some(id), |state| state.find(id).is_some_and(holds).then_some(()).ok_or_else(has_ended))
            .await
    }

    /// Stages entries under the thread's lock. The pathway's actor submits them when its task next waits.
    pub(crate) fn step<T>(&self, step: impl FnOnce(&mut Steps<'_>) -> T) -> Result<T, Halt> {
        self.thread().lock().steps(self.id()).map(|mut steps| step(&mut steps)).ok_or(Halt::Cancelled)
    }

    pub(crate) fn set_agent(&self, agent: Definition) {
        *self.0.agent.lock() = Arc::new(agent);
    }

    /// Cancels it. The first reason given is its ending.
    pub(crate) fn stop(&self, why: Ending) {
        self.0.why.get_or_init(|| why);
        self.0.cancel.cancel();
    }

    pub(crate) fn why_stopped(&self) -> Ending {
        self.0.why.get().cloned().unwrap_or(Ending::Abort { reason: None })
    }

    /// Whether steering or a follow-up would still be read.
    pub(crate) fn takes_input(&self) -> bool {
        self.pathway() == DEFAULT_PATHWAY && !self.is_cancelled() && !self.0.is_finishing.load(Ordering::Relaxed)
    }

    pub(crate) fn stop_taking_input(&self) {
        self.0.is_finishing.store(true, Ordering::Relaxed);
    }
}
