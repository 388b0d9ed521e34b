//! A program's handle on one thread of an agent.

use std::sync::Arc;

use fascicle_wire::api::{Accepted, CreateThread, SendMessage};
use fascicle_wire::payload::{AgentError, Mode, ThreadSettings};
use fascicle_wire::{Fault, Filter, Payload};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Entries, Host, Local};
use crate::{Cancel, ClearQueues, ContextMessage, Control, Definition, Ended, Ending, Options, Outcome, ThreadState};

/// One conversation with an agent. Clones share it.
///
/// ```
/// use fascicle_actors::engine::scripted::{Scripted, says};
/// use fascicle_actors::{Agent, Definition};
///
/// # #[tokio::main] async fn main() -> Result<(), fascicle_actors::BoxError> {
/// let agent = Agent::new(Definition::new("helper", Scripted::new([says("Hello.")]))).await?;
/// let ended = agent.prompt("Hi").await?.ended().await?;
/// assert_eq!(ended.text.as_deref(), Some("Hello."));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Agent(Arc<Shared>);

struct Shared {
    host: Box<dyn Host>,
    thread: String,
    dropped: CancellationToken,
    _on_drop: DropGuard,
}

impl Agent {
    /// An agent alone in this process. Its log is in memory, and its work stops when its last handle is dropped.
    pub async fn new(definition: Definition) -> Result<Self, Fault> {
        let (local, name) = (Local::new(Options::default()).await, definition.name.clone());
        local.register(definition);
        Self::start(local, &name).await
    }

    /// A new thread of an agent that `host` has.
    pub async fn start(host: impl Host, agent: &str) -> Result<Self, Fault> {
        let thread = host.create_thread(CreateThread { agent: Some(agent.into()), ..CreateThread::default() }).await?;
        Ok(Self::open(host, thread))
    }

    /// A thread that `host` has.
    pub fn open(host: impl Host, thread: impl Into<String>) -> Self {
        let dropped = CancellationToken::new();
        Self(Arc::new(Shared {
            host: Box::new(host),
            thread: thread.into(),
            _on_drop: dropped.clone().drop_guard(),
            dropped,
        }))
    }

    pub fn thread_id(&self) -> &str {
        &self.0.thread
    }

    pub async fn control(&self, control: Control) -> Result<Outcome, Fault> {
        self.0.host.control(&self.0.thread, control).await
    }

    /// Sends a message, in any of the five modes. It returns once the message has been accepted.
    pub async fn prompt(&self, message: impl Into<SendMessage>) -> Result<Prompted, Fault> {
        self.invoke(Control::Send(message.into())).await
    }

    /// Runs the loop on the conversation as it stands, after an error say.
    pub async fn continue_run(&self) -> Result<Prompted, Fault> {
        self.invoke(Control::Continue).await
    }

    async fn invoke(&self, control: Control) -> Result<Prompted, Fault> {
        match self.control(control).await? {
            Outcome::Accepted(accepted) => Ok(Prompted { agent: self.clone(), accepted }),
            other => Err(unexpected(other)),
        }
    }

    /// Queues a message for the next model call. It starts nothing.
    pub async fn steer(&self, message: impl Into<SendMessage>) -> Result<(), Fault> {
        self.act(Control::Enqueue(SendMessage { mode: Some(Mode::Steer), ..message.into() })).await
    }

    /// Queues a message for when the loop would stop. It starts nothing.
    pub async fn follow_up(&self, message: impl Into<SendMessage>) -> Result<(), Fault> {
        self.act(Control::Enqueue(SendMessage { mode: Some(Mode::FollowUp), ..message.into() })).await
    }

    /// Empties one queue, or all.
    pub async fn clear_queues(&self, mode: Option<Mode>) -> Result<(), Fault> {
        self.act(Control::ClearQueues(ClearQueues { mode })).await
    }

    /// Cancels the running invocation, and returns once it has ended.
    pub async fn abort(&self) -> Result<(), Fault> {
        self.act(Control::Cancel(Cancel::default())).await
    }

    pub async fn wait_for_idle(&self) -> Result<(), Fault> {
        self.act(Control::WaitIdle).await
    }

    /// Empties the model's context. It is refused during a run.
    pub async fn reset(&self) -> Result<(), Fault> {
        self.act(Control::Reset).await
    }

    /// Changes the settings that are present. It is refused during a run.
    pub async fn set(&self, settings: ThreadSettings) -> Result<(), Fault> {
        self.act(Control::Settings(settings)).await
    }

    /// Adds messages to the conversation without calling the model. It is refused during a run.
    pub async fn import(&self, messages: impl IntoIterator<Item = impl Into<ContextMessage>>) -> Result<(), Fault> {
        self.act(Control::Import(messages.into_iter().map(Into::into).collect())).await
    }

    pub async fn close(&self) -> Result<(), Fault> {
        self.act(Control::Close).await
    }

    async fn act(&self, control: Control) -> Result<(), Fault> {
        self.control(control).await.map(drop)
    }

    pub async fn state(&self) -> Result<ThreadState, Fault> {
        match self.control(Control::State).await? {
            Outcome::State(state) => Ok(*state),
            other => Err(unexpected(other)),
        }
    }

    /// The model's context.
    pub async fn messages(&self) -> Result<Vec<ContextMessage>, Fault> {
        match self.control(Control::Messages).await? {
            Outcome::Messages { messages, .. } => Ok(messages),
            other => Err(unexpected(other)),
        }
    }

    /// The entries from now on.
    pub async fn subscribe(&self) -> Result<Entries, Fault> {
        Ok(self.entries_after(self.0.host.journal().thread(&self.0.thread).await?.seq))
    }

    /// The entries after `seq`, stored and then live. They end when the thread is closed, or this agent's last handle
    /// is dropped.
    pub fn entries_after(&self, seq: u64) -> Entries {
        Entries::new(self.0.host.journal(), self.0.thread.clone(), seq, self.0.dropped.clone())
    }
}

fn unexpected(outcome: Outcome) -> Fault {
    Fault::internal(format_args!("the host gave an answer to another request: {outcome:?}"))
}

/// A message that was accepted. Dropping this does not cancel its invocation.
pub struct Prompted {
    agent: Agent,
    pub accepted: Accepted,
}

impl Prompted {
    /// The invocation's entries, from this message to its ending.
    pub fn entries(&self) -> Entries {
        self.filtered(false)
    }

    fn filtered(&self, without_deltas: bool) -> Entries {
        let filter =
            Filter { without_deltas, invocation: Some(self.accepted.invocation_id.clone()), ..Filter::default() };
        self.agent.entries_after(self.accepted.seq - 1).of_invocation(filter, self.agent.clone())
    }

    pub async fn ended(&self) -> Result<Ended, Fault> {
        let (mut entries, mut text, mut cause) = (self.filtered(true), None, None);
        while let Some(entry) = entries.recv().await {
            let (ending, billing) = match entry?.payload {
                Payload::AgentMessage(message) => {
                    text = Some(message.content);
                    continue;
                }
                Payload::AgentError(error) => {
                    cause = Some(error);
                    continue;
                }
                Payload::PathwayComplete(end) => (Ending::Complete { result: end.result }, end.billing),
                Payload::PathwayAbort(end) => (Ending::Abort { reason: end.reason }, end.billing),
                Payload::PathwayError(end) => (
                    Ending::Error(cause.unwrap_or(AgentError::Pathway { message: end.error, pathway: end.pathway })),
                    end.billing,
                ),
                _ => continue,
            };
            return Ok(Ended { ending, text, billing });
        }
        Err(Fault::internal("the thread ended before its invocation did"))
    }
}
