//! The body of a chat completion, and which of its settings an agent can honour.

use fascicle_engine::{Message, Part};
use fascicle_wire::Fault;
use fascicle_wire::payload::Overrides;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::adapters::chat::{Call, Chat, Content, in_message, media, tool_result};

#[derive(Deserialize, Serialize)]
pub struct Request {
    pub model: String,
    messages: Vec<Said>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    #[serde(alias = "max_tokens")]
    max_completion_tokens: Option<u32>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum Said {
    #[serde(alias = "developer")]
    System {
        content: Option<Content<Piece>>,
    },
    User {
        content: Option<Content<Piece>>,
    },
    Assistant {
        content: Option<Content<Piece>>,
        tool_calls: Option<Vec<Call>>,
    },
    Tool {
        content: Option<Content<Piece>>,
        tool_call_id: String,
    },
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Piece {
    Text { text: String },
    Refusal { refusal: String },
    ImageUrl { image_url: Address },
    File { file: File },
}

#[derive(Deserialize, Serialize)]
struct Address {
    url: String,
}

#[derive(Deserialize, Serialize)]
struct File {
    file_data: Option<String>,
    filename: Option<String>,
}

impl TryFrom<Piece> for Part {
    type Error = Fault;

    fn try_from(piece: Piece) -> Result<Self, Fault> {
        Ok(match piece {
            Piece::Text { text } | Piece::Refusal { refusal: text } => Self::Text { text },
            Piece::ImageUrl { image_url } => Self::Image(media(image_url.url, None, None)?),
            Piece::File { file } => {
                let url = file.file_data.filter(|data| data.starts_with("data:"));
                let url = url.ok_or_else(|| Fault::bad_request("a file needs file_data, as a data: URL"))?;
                Self::File(media(url, None, file.filename)?)
            }
        })
    }
}

impl Request {
    /// The first setting that would change the answer, and that an agent cannot follow.
    pub fn unsupported(&self) -> Option<&str> {
        self.others.iter().find(|(name, value)| !changes_nothing(name, value)).map(|(name, _)| name.as_str())
    }

    pub fn into_chat(self) -> Result<Chat, Fault> {
        let Self { max_completion_tokens: max_tokens, temperature, top_p, .. } = self;
        let ranges = [
            (max_tokens != Some(0), "max_completion_tokens must be at least 1"),
            (temperature.is_none_or(|value| (0.0..=2.0).contains(&value)), "temperature must be from 0 to 2"),
            (top_p.is_none_or(|value| (0.0..=1.0).contains(&value)), "top_p must be from 0 to 1"),
        ];
        ranges.into_iter().try_for_each(|(holds, rule)| holds.then_some(()).ok_or_else(|| Fault::bad_request(rule)))?;
        let overrides = Overrides { instructions: None, max_tokens, temperature, top_p };
        let mut chat = Chat { overrides, ..Chat::default() };
        for (index, said) in self.messages.into_iter().enumerate() {
            said.add_to(&mut chat).map_err(in_message(index))?;
        }
        chat.tidy().map(|()| chat)
    }
}

impl Said {
    fn add_to(self, chat: &mut Chat) -> Result<(), Fault> {
        match self {
            Self::System { content } => chat.instruct(&Content::text(content)?),
            Self::User { content } => chat.messages.push(Message::User { content: Content::parts(content)? }),
            Self::Assistant { content, tool_calls } => {
                chat.messages.push(Call::answer(Content::text(content)?, tool_calls))
            }
            Self::Tool { content, tool_call_id } => {
                chat.messages.push(tool_result(tool_call_id, Content::parts(content)?, false));
            }
        }
        Ok(())
    }
}

/// Client libraries send many settings at their default values.
fn changes_nothing(name: &str, value: &Value) -> bool {
    let is_empty = value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Map::is_empty);
    value.is_null()
        || match name {
            "user" | "metadata" | "store" | "safety_identifier" | "prompt_cache_key" | "service_tier" => true,
            // It is about the client's own tools.
            "parallel_tool_calls" => true,
            "n" => value == 1,
            "frequency_penalty" | "presence_penalty" | "top_logprobs" => value.as_f64() == Some(0.0),
            "logprobs" => value == false,
            "tools" | "functions" | "stop" | "logit_bias" => is_empty,
            "tool_choice" | "function_call" => value == "auto",
            "response_format" => value["type"] == "text",
            "modalities" => value.as_array().is_some_and(|kinds| kinds.iter().all(|kind| kind == "text")),
            _ => false,
        }
}
