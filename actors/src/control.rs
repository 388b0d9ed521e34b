//! What can be asked of a thread. All of it has a JSON form, so that any node can forward it to the owner.

use fascicle_wire::api::{Accepted, SendMessage};
use fascicle_wire::payload::{BillingTotal, ClientMessage, Mode, Overrides, ThreadSettings};
use serde::de::{Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::ContextMessage;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Control {
    /// Answers [`Outcome::Accepted`].
    Send(SendMessage),
    /// Adds a `steer` or `followUp` message to its queue and starts nothing. The running invocation takes it, or else
    /// the next.
    Enqueue(SendMessage),
    /// Answers once the invocation's ending has committed.
    Cancel(Cancel),
    /// The thread queues its input and starts nothing. A running invocation goes on.
    Hold,
    Release,
    /// Cancels all work and writes `thread:end`.
    Close,
    /// Likewise, with the reason `error`: the thread cannot go on.
    Abandon,
    /// The thread's client has gone. That closes an ephemeral thread, and no other.
    Disconnect,
    Delete,
    /// Starts an invocation on the conversation as it stands. Answers [`Outcome::Accepted`].
    Continue,
    /// Empties the model's context and the steering and follow-up queues. The log keeps everything.
    Reset,
    ClearQueues(ClearQueues),
    /// Changes the settings that are present.
    Settings(ThreadSettings),
    /// Adds messages to the conversation without calling a model.
    Import(Vec<ContextMessage>),
    /// Changes the conversation and sends a message, in one write. Answers [`Outcome::Accepted`].
    Revise(Box<Revision>),
    /// Answers [`Outcome::State`].
    State,
    /// Answers [`Outcome::Messages`].
    Messages,
    /// Answers once nothing runs and nothing is about to.
    WaitIdle,
}

impl Control {
    /// The message that it carries.
    pub fn message_mut(&mut self) -> Option<&mut SendMessage> {
        match self {
            Self::Send(message) | Self::Enqueue(message) => Some(message),
            Self::Revise(revision) => Some(&mut revision.message),
            _ => None,
        }
    }
}

/// A message from a client that keeps the history itself, with what brings the thread into line with that history.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    /// The model no longer sees the conversation from this `seq` on. Like `import`, it is refused during a run.
    pub forget_from: Option<u64>,
    pub import: Vec<ContextMessage>,
    pub message: SendMessage,
    pub overrides: Option<Box<Overrides>>,
    pub client: Option<Box<ClientMessage>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Cancel {
    /// A running or queued invocation. By default, the one that is running. One that the thread never had is refused.
    pub invocation_id: Option<String>,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ClearQueues {
    /// `steer`, `followUp`, or `queue` for the invocations that have not started. By default, all three.
    pub mode: Option<Mode>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Outcome {
    State(Box<ThreadState>),
    Accepted(Accepted),
    /// The model's context as it stands at `seq`.
    Messages {
        seq: u64,
        messages: Vec<ContextMessage>,
    },
    /// Everything up to `seq` has committed.
    Done {
        seq: u64,
    },
}

// Derived untagged forms cannot hold free-form JSON.
impl<'de> Deserialize<'de> for Outcome {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Any {
            seq: u64,
            settings: Option<IgnoredAny>,
            invocation_id: Option<String>,
            messages: Option<Vec<ContextMessage>>,
        }
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        Ok(match serde_json::from_str(raw.get()).map_err(D::Error::custom)? {
            Any { settings: Some(_), .. } => Self::State(serde_json::from_str(raw.get()).map_err(D::Error::custom)?),
            Any { seq, invocation_id: Some(invocation_id), .. } => Self::Accepted(Accepted { invocation_id, seq }),
            Any { seq, messages: Some(messages), .. } => Self::Messages { seq, messages },
            Any { seq, .. } => Self::Done { seq },
        })
    }
}

impl Outcome {
    pub fn seq(&self) -> u64 {
        match self {
            Self::State(state) => state.seq,
            Self::Accepted(Accepted { seq, .. }) | Self::Messages { seq, .. } | Self::Done { seq } => *seq,
        }
    }
}

/// A thread as it stands at `seq`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ThreadState {
    pub seq: u64,
    pub closed: bool,
    /// The agent's settings, with the thread's own on top.
    pub settings: ThreadSettings,
    /// The running invocation.
    pub invocation_id: Option<String>,
    /// The text so far of the answer that is streaming.
    pub streaming_message: Option<String>,
    /// The ids of the calls that have no result yet.
    pub pending_tool_calls: Vec<String>,
    pub queued: Vec<QueuedInput>,
    /// Why the last invocation failed, until the next starts.
    pub error_message: Option<String>,
    /// How many messages the model's context holds, and about how many tokens.
    pub context_messages: usize,
    pub context_tokens: u64,
    pub billing: BillingTotal,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct QueuedInput {
    /// The `seq` of its `input:queued`.
    pub seq: u64,
    pub mode: Mode,
    pub invocation_id: Option<String>,
}
