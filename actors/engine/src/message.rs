//! A conversation, in no provider's format.

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "camelCase")]
pub enum Message {
    User { content: Vec<Part> },
    Assistant(Assistant),
    ToolResult(ToolResult),
}

impl Message {
    pub fn user(text: impl Into<String>) -> Self {
        Self::User { content: vec![Part::text(text)] }
    }

    pub fn assistant(text: impl Into<String>) -> Self {
        Self::Assistant(Assistant { text: text.into(), ..Assistant::default() })
    }

    pub fn tool_result(call: &ToolCall, text: impl Into<String>, is_error: bool) -> Self {
        let content = vec![Part::text(text)];
        Self::ToolResult(ToolResult { call_id: call.id.clone(), tool: call.name.clone(), content, is_error })
    }

    /// The message's text parts, one after another with a line end between them.
    pub fn text(&self) -> String {
        match self {
            Self::User { content } | Self::ToolResult(ToolResult { content, .. }) => {
                content.iter().filter_map(Part::as_text).collect::<Vec<_>>().join("\n")
            }
            Self::Assistant(assistant) => assistant.text.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Part {
    Text { text: String },
    Image(Media),
    File(Media),
}

impl Part {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into() }
    }

    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text { text } => Some(text),
            Self::Image(_) | Self::File(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Media {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mime_type: Option<String>,
    #[serde(flatten)]
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    /// The content, in base64.
    Data(String),
    /// An address for the provider to fetch. An engine never fetches it.
    Url(String),
}

/// What the model said in one call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Assistant {
    pub text: String,
    /// For people to read. What a provider needs of it travels in `opaque`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub thinking: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<ToolCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opaque: Option<Opaque>,
}

/// Signatures, encrypted reasoning and the like. Store it as it is; an engine sends it only to the model that made it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opaque {
    pub provider: String,
    pub model: String,
    pub blocks: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    /// Not empty, and unique within its message.
    pub id: String,
    pub name: String,
    /// The text of a JSON object: `{}` where the model gave none or the call has a `fault`.
    pub arguments: String,
    /// Why the call must not run (its arguments were cut off, or are not JSON), worded for the model. Keep the call
    /// in the history and give this as its error result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

impl ToolCall {
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into(), fault: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    pub call_id: String,
    #[serde(default)]
    pub tool: String,
    pub content: Vec<Part>,
    #[serde(default)]
    pub is_error: bool,
}
