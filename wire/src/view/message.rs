//! The messages inside the `agent` view's events.

use serde::Serialize;

use super::Named;
use crate::payload::{Attachment, AttachmentKind, Billing, ModelEnd, ToolStatus};
use crate::{Entry, Json, Payload};

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "role", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Message {
    User {
        content: Vec<Content>,
        timestamp: u64,
    },
    Assistant(Box<Assistant>),
    ToolResult {
        tool_call_id: String,
        tool_name: String,
        content: Vec<Content>,
        #[serde(skip_serializing_if = "Option::is_none")]
        details: Option<Json>,
        is_error: bool,
        timestamp: u64,
    },
    Custom {
        name: String,
        data: Json,
        timestamp: u64,
    },
    /// Stands for a message that is not repeated here. It is in the log at `seq`.
    Omitted {
        seq: u64,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Assistant {
    pub content: Vec<Content>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    pub usage: Usage,
    /// Absent until the message ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_message: Option<String>,
    pub timestamp: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Content {
    Text { text: String },
    Thinking { thinking: String },
    ToolCall { id: String, name: String, arguments: Json },
    Image(Attachment),
    File(Attachment),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// Without the tokens that were read from the provider's cache or written to it.
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub total_tokens: u64,
    pub cost: UsageCost,
}

/// In US dollars. `input` covers cached tokens too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct UsageCost {
    pub input: f64,
    pub output: f64,
    pub total: f64,
}

impl Message {
    /// The message that `seq` names.
    pub(super) fn at(seq: u64, named: &mut Named) -> Self {
        named.take(seq).and_then(|entry| Self::of(entry, named)).unwrap_or(Self::Omitted { seq })
    }

    /// `None` if the entry is no message, or if a part of it is not at hand.
    pub(super) fn of(entry: Entry, named: &mut Named) -> Option<Self> {
        let timestamp = entry.time.ms;
        Some(match entry.payload {
            Payload::UserMessage(user) => Self::User { content: content(user.content, user.attachments), timestamp },
            Payload::Custom(custom) => Self::Custom { name: custom.name, data: custom.data, timestamp },
            Payload::ToolResult(result) => Self::ToolResult {
                tool_call_id: result.call_id,
                tool_name: result.tool,
                content: content(result.content, result.attachments),
                details: result.details,
                is_error: result.status != ToolStatus::Completed,
                timestamp,
            },
            Payload::ModelEnd(end) => Assistant::gather(end, entry.billing, timestamp, named)?.into(),
            Payload::AgentMessage(said) => {
                let stop_reason = if said.interrupted == Some(true) { super::ABORTED } else { "stop" };
                let (content, stop_reason) = (content(said.content, said.attachments), Some(stop_reason.to_owned()));
                Assistant { content, stop_reason, timestamp, ..Assistant::billed(entry.billing) }.into()
            }
            _ => return None,
        })
    }
}

impl From<Assistant> for Message {
    fn from(assistant: Assistant) -> Self {
        Self::Assistant(Box::new(assistant))
    }
}

impl Assistant {
    fn gather(end: ModelEnd, mut billing: Option<Box<Billing>>, timestamp: u64, named: &mut Named) -> Option<Self> {
        let mut parts = Vec::new();
        for seq in [end.thinking, end.message].into_iter().flatten() {
            let part = named.take(seq)?;
            billing = billing.or(part.billing);
            match part.payload {
                Payload::Thinking(text) => parts.push(Content::Thinking { thinking: text.content }),
                Payload::AgentMessage(said) => parts.extend(content(said.content, said.attachments)),
                _ => return None,
            }
        }
        for call in end.calls.into_iter().flatten() {
            parts.push(Content::ToolCall { id: call.call_id, name: call.tool, arguments: call.arguments });
        }
        let (stop_reason, error_message) = (Some(end.stop_reason), end.error);
        Some(Self { content: parts, stop_reason, error_message, timestamp, ..Self::billed(billing) })
    }

    fn billed(billing: Option<Box<Billing>>) -> Self {
        let Some(Billing { provider, model, tokens, cost, .. }) = billing.map(|billing| *billing) else {
            return Self::default();
        };
        let (cache_read, cache_write) = (tokens.cached.unwrap_or(0), tokens.cache_write.unwrap_or(0));
        let usage = Usage {
            input: tokens.r#in.saturating_sub(cache_read).saturating_sub(cache_write),
            output: tokens.out,
            cache_read,
            cache_write,
            total_tokens: tokens.total,
            cost: UsageCost { input: cost.r#in, output: cost.out, total: cost.total },
        };
        Self { provider: Some(provider), model: Some(model), usage, ..Self::default() }
    }
}

pub(super) fn content(text: String, attachments: Option<Vec<Attachment>>) -> Vec<Content> {
    let attached = attachments.into_iter().flatten().map(|attachment| match attachment.kind {
        AttachmentKind::Image => Content::Image(attachment),
        AttachmentKind::File | AttachmentKind::Url => Content::File(attachment),
    });
    (!text.is_empty()).then_some(Content::Text { text }).into_iter().chain(attached).collect()
}
