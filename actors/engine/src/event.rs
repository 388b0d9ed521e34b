use futures_util::StreamExt;
use serde::{Deserialize, Serialize};

use crate::{Assistant, EngineError, EventStream, Opaque, ToolCall, Usage};

/// What an attempt yields: `Connected`, then deltas, then its tool calls, then `Finish`. `Usage` and `Raw` can come at
/// any point before the end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", content = "data", rename_all = "camelCase")]
pub enum Event {
    /// The provider has accepted the request.
    Connected,
    Text(String),
    Thinking(String),
    /// One of the provider's own events, as JSON text; only if the request asked for them.
    Raw(String),
    /// The attempt's total so far. It replaces the one before; never add them up.
    Usage(Usage),
    /// A whole call. Calls are held until the answer is complete, so a cut or cancelled attempt has none.
    ToolCall(ToolCall),
    Finish(Finish),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finish {
    pub reason: StopReason,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub opaque: Option<Opaque>,
}

impl From<StopReason> for Finish {
    fn from(reason: StopReason) -> Self {
        Self { reason, opaque: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StopReason {
    Stop,
    ToolUse,
    /// The limit on the answer's length, or the context window, ended it.
    Length,
    /// The model refused, or the provider's filter ended the answer.
    Refusal,
}

impl StopReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::ToolUse => "toolUse",
            Self::Length => "length",
            Self::Refusal => "refusal",
        }
    }
}

/// An attempt's events, gathered.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub message: Assistant,
    /// The last that the provider reported. [`Usage::settle`] fills in what it left out.
    pub usage: Option<Usage>,
    /// `None` until the attempt has finished.
    pub stop_reason: Option<StopReason>,
}

impl Answer {
    pub fn push(&mut self, event: &Event) {
        match event {
            Event::Connected | Event::Raw(_) => {}
            Event::Text(delta) => self.message.text.push_str(delta),
            Event::Thinking(delta) => self.message.thinking.push_str(delta),
            Event::Usage(usage) => self.usage = Some(*usage),
            Event::ToolCall(call) => self.message.calls.push(call.clone()),
            Event::Finish(finish) => {
                self.stop_reason = Some(finish.reason);
                self.message.opaque.clone_from(&finish.opaque);
            }
        }
    }

    /// Reads an attempt to its end.
    pub async fn collect(mut events: EventStream) -> Result<Self, EngineError> {
        let mut answer = Self::default();
        while answer.stop_reason.is_none() {
            answer.push(&events.next().await.ok_or_else(EngineError::cut)??);
        }
        Ok(answer)
    }
}
