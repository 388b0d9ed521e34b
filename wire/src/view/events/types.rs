//! The events of the `events` view, as types.

use serde::{Serialize, Serializer};

use crate::payload::{Attachment, Billing, BillingTotal, Mode, ToolStatus};
use crate::{Fault, Json};

/// Declares each event once: its dotted type and its payload. A field after the semicolon is left out when absent.
macro_rules! events {
    ($(
        $(#[$meta:meta])*
        $variant:ident = $name:literal { $($field:ident: $type:ty),*; $($option:ident: $option_type:ty),* }
    )*) => {
        /// An event's `type`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
        pub enum EventKind { $(#[doc = concat!("`", $name, "`")] #[serde(rename = $name)] $variant,)* }

        /// An event's typed payload.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(untagged)]
        pub enum Event {$(
            $(#[$meta])*
            $variant {
                $($field: $type,)*
                $(#[serde(skip_serializing_if = "Option::is_none")] $option: Option<$option_type>,)*
            },
        )*}

        impl EventKind {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl Event {
            pub fn kind(&self) -> EventKind {
                match self { $(Self::$variant { .. } => EventKind::$variant,)* }
            }
        }
    };
}

events! {
    InputAccepted = "input.accepted" { text: String, mode: Mode; attachments: Vec<Attachment> }
    RunStarted = "run.started" { pathway: String; agent_version: String, parent: String }
    /// A steering or follow-up message entered the conversation.
    RunSteered = "run.steered" { text: String, mode: Mode; }
    RunCompleted = "run.completed" { duration_ms: u64; billing: BillingTotal, result: Json }
    RunFailed = "run.failed" { status: Status; error: String, billing: BillingTotal }
    /// If it is `observational`, it is a warning and the run goes on.
    RunError = "run.error" { kind: &'static str, message: String, observational: bool; }
    AssistantDelta = "assistant.delta" { item_id: String, text: String; }
    AssistantMessage = "assistant.message" { item_id: String, text: String; interrupted: bool, billing: Box<Billing> }
    ReasoningSummaryDelta = "reasoning.summary.delta" { item_id: String, text: String; }
    ToolCall = "tool.call" { call_id: String, tool: String, arguments: Json; }
    ToolResult = "tool.result" {
        call_id: String, tool: String, result: String, status: ToolStatus;
        attachments: Vec<Attachment>, details: Json
    }
    /// A tool's progress, a command's output on a `stream`, or a request for approval. A command that serves no tool
    /// call, such as a pathway's, has its `command_id` for a `call_id`.
    ToolNotification = "tool.notification" {
        call_id: String, text: String;
        tool: String, command_id: String, details: Json, stream: &'static str, escalation_id: String
    }
    ModelCallStarted = "model.call.started" { ; provider: String, model: String }
    /// It has the `billing` if the call made no `assistant.message`.
    ModelCallCompleted = "model.call.completed" { attempt: u32, stop_reason: String; billing: Box<Billing> }
    ModelCallFailed = "model.call.failed" { error: String; billing: Box<Billing> }
    ModelAttemptStarted = "model.attempt.started" { attempt: u32; }
    ModelAttemptFailed = "model.attempt.failed" { attempt: u32; error: String, billing: Box<Billing> }
    /// Drop the deltas whose `item_id` is among the `discards`.
    ModelAttemptRetrying = "model.attempt.retrying" {
        attempt: u32, max_attempts: u32, delay_ms: u64, discards: Vec<String>;
        status: u16
    }
    /// The provider could not be reached.
    ModelConnectionFailed = "model.connection.failed" { attempt: u32; error: String }
    ModelCompactionStarted = "model.compaction.started" { attempt: u32; }
    ModelCompactionCompleted = "model.compaction.completed" { summary: String, through: u64; }
    ModelCompactionFailed = "model.compaction.failed" { attempt: u32; error: String }
    ApiEvent = "api.event" { event: Json; }
}

impl EventKind {
    /// The last event of a run.
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::RunCompleted | Self::RunFailed)
    }
}

impl Event {
    /// The payload as JSON.
    pub fn payload(&self) -> Result<Json, Fault> {
        Json::of(self)
    }
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Completed,
    Failed,
    Cancelled,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LoggedEvent {
    /// The entry that it came from. One entry can make several events.
    pub seq: u64,
    /// The invocation.
    pub request_id: Option<String>,
    /// Milliseconds since the Unix epoch.
    pub created_at: u64,
    pub event: SessionEvent,
}

impl LoggedEvent {
    /// The thread's own agent's event, if it is one.
    pub fn data(&self) -> Option<&Event> {
        match &self.event {
            SessionEvent::Agent { event, .. } => Some(event),
            _ => None,
        }
    }

    pub fn kind(&self) -> Option<EventKind> {
        self.data().map(Event::kind)
    }

    pub fn is_terminal(&self) -> bool {
        self.kind().is_some_and(EventKind::is_terminal)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "source", rename_all = "snake_case")]
pub enum SessionEvent {
    Agent {
        #[serde(serialize_with = "with_type")]
        event: Event,
        sdk_timing: Timing,
    },
    Subagent {
        root_session_id: String,
        /// Always false: a subagent ends with its parent.
        detach: bool,
        update: Update,
    },
    #[serde(untagged)]
    Request(Request),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Timing {
    /// When the thread's owner took the event, in milliseconds since the Unix epoch.
    pub emitted_at: u64,
}

/// The two ends of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    Queued,
    Result { status: Status },
}

/// News of the subagent `id`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Update {
    Started { id: String, prompt: String },
    Event { id: String, event: Box<SessionEvent> },
    Completed { id: String, text: Option<String>, duration_ms: u64 },
    Failed { id: String, error: String },
}

fn with_type<S: Serializer>(event: &Event, serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Typed<'a> {
        r#type: EventKind,
        payload: &'a Event,
    }
    Typed { r#type: event.kind(), payload: event }.serialize(serializer)
}
