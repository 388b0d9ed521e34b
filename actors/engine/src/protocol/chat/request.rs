use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::protocol::content::{Content, Link, contents, is_all_text, joined, link_note};
use crate::protocol::history::portable_id;
use crate::protocol::{Body, Call, calls};
use crate::{Assistant, Message, ThinkingLevel, ToolSpec};

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "snake_case")]
enum WireMessage<'a> {
    System {
        content: &'a str,
    },
    User {
        content: UserContent<'a>,
    },
    Assistant {
        content: &'a str,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<WireCall<'a>>,
        #[serde(flatten)]
        opaque: Option<&'a Map<String, Value>>,
    },
    Tool {
        tool_call_id: Cow<'a, str>,
        content: Cow<'a, str>,
    },
}

#[derive(Serialize)]
#[serde(untagged)]
enum UserContent<'a> {
    Text(Cow<'a, str>),
    Parts(Vec<WirePart<'a>>),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum WirePart<'a> {
    Text { text: Cow<'a, str> },
    ImageUrl { image_url: ImageUrl<'a> },
    File { file: File<'a> },
}

#[derive(Serialize)]
struct ImageUrl<'a> {
    url: Link<'a>,
}

#[derive(Serialize)]
struct File<'a> {
    filename: &'a str,
    file_data: Link<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct WireCall<'a> {
    id: Cow<'a, str>,
    function: Function<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extra_content: Option<Cow<'a, Value>>,
}

#[derive(Serialize)]
struct Function<'a> {
    name: &'a str,
    arguments: &'a str,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct WireTool<'a> {
    function: &'a ToolSpec,
}

pub(super) fn encode(call: &Call, body: &mut Body) {
    let request = call.request;
    body.field("stream_options", json!({"include_usage": true}));
    if let Some(limit) = call.max_tokens {
        // OpenAI's reasoning models refuse the old name, and many other servers know no other.
        body.field(if call.is_openai() { "max_completion_tokens" } else { "max_tokens" }, limit);
    }
    match request.thinking {
        ThinkingLevel::Off => {}
        level if call.host == "openrouter.ai" => body.field("reasoning", json!({"effort": level})),
        level => body.field("reasoning_effort", level),
    }
    if let Some(key) = call.prompt_cache_key() {
        body.field("prompt_cache_key", key);
    }
    body.list("tools", request.tools.iter().map(|function| WireTool { function }).collect());
    body.field("messages", messages(call));
}

fn messages<'a>(call: &Call<'a>) -> Vec<WireMessage<'a>> {
    let request = call.request;
    let mut wire = Vec::with_capacity(request.messages.len() + 1);
    if !request.system.is_empty() {
        wire.push(WireMessage::System { content: &request.system });
    }
    // A tool's message holds only text, and nothing may come between the results of one batch.
    let mut attached = Vec::new();
    let mut messages = request.messages.iter().map(|message| &**message).peekable();
    while let Some(message) = messages.next() {
        match message {
            Message::User { content } => wire.push(user(contents(content))),
            Message::Assistant(said) if said.text.trim().is_empty() && said.calls.is_empty() => {}
            Message::Assistant(said) => wire.push(assistant(call, said)),
            Message::ToolResult(result) => {
                let mut parts = contents(&result.content);
                let mut content = joined(&parts);
                parts.retain(|part| !matches!(part, Content::Text(_)));
                if !parts.is_empty() {
                    content.to_mut().push_str("\n[Attachments follow]");
                    attached.push(Content::Text(format!("[Attachments from the call {}]", result.call_id).into()));
                    attached.append(&mut parts);
                }
                wire.push(WireMessage::Tool { tool_call_id: call_id(call, &result.call_id), content });
                if !attached.is_empty() && !matches!(messages.peek(), Some(Message::ToolResult(_))) {
                    wire.push(user(std::mem::take(&mut attached)));
                }
            }
        }
    }
    wire
}

/// Only OpenAI limits ids. Some other models read their own, so those stay as they are.
fn call_id<'a>(call: &Call, id: &'a str) -> Cow<'a, str> {
    if call.is_openai() { portable_id(id) } else { id.into() }
}

fn user(contents: Vec<Content<'_>>) -> WireMessage<'_> {
    if is_all_text(&contents) {
        return WireMessage::User { content: UserContent::Text(joined(&contents)) };
    }
    let parts = contents.into_iter().map(|content| match content {
        Content::Text(text) => WirePart::Text { text },
        Content::Image(url) => WirePart::ImageUrl { image_url: ImageUrl { url } },
        Content::Pdf { link: Link::Url(url), .. } => WirePart::Text { text: link_note(url) },
        Content::Pdf { name, link } => WirePart::File { file: File { filename: name, file_data: link } },
    });
    WireMessage::User { content: UserContent::Parts(parts.collect()) }
}

fn assistant<'a>(call: &Call<'a>, said: &'a Assistant) -> WireMessage<'a> {
    let blocks = call.blocks(said);
    let tool_calls = said.calls.iter().enumerate().map(|(position, made)| {
        let signed = blocks.get(position + 1).filter(|extra| !extra.is_null()).map(Cow::Borrowed);
        // Gemini refuses a batch whose first call is unsigned, and documents this value for calls that it did not make.
        let excused = || {
            (position == 0 && call.host.ends_with(".googleapis.com"))
                .then(|| Cow::Owned(json!({"google": {"thought_signature": "skip_thought_signature_validator"}})))
        };
        let function = Function { name: &made.name, arguments: calls::arguments(made).get() };
        WireCall { id: call_id(call, &made.id), function, extra_content: signed.or_else(excused) }
    });
    let opaque = blocks.first().and_then(Value::as_object);
    WireMessage::Assistant { content: &said.text, tool_calls: tool_calls.collect(), opaque }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{EngineConfig, Provider, Request, ToolCall};

    const LONG_ID: &str = "toolu_0123456789012345678901234567890123456789";

    fn encoded_for(host: &str) -> Value {
        let said = Assistant { calls: vec![ToolCall::new(LONG_ID, "f", "{}")], ..Assistant::default() };
        let mut request = Request::new([Message::Assistant(said)]);
        (request.thinking, request.session_id) = (ThinkingLevel::High, Some("thread-1".into()));
        let config = EngineConfig::new(Provider::OpenAi, "m");
        let mut body = Body::new(&config);
        encode(&Call { request: &request, model: "m", max_tokens: Some(9), host, maker: None }, &mut body);
        serde_json::from_slice(&body.finish()).unwrap()
    }

    #[test]
    fn each_known_host_gets_its_own_dialect() {
        let call = |body: &Value| body["messages"][0]["tool_calls"][0].clone();
        let openai = encoded_for("api.openai.com");
        assert_eq!((&openai["max_completion_tokens"], &openai["prompt_cache_key"]), (&json!(9), &json!("thread-1")));
        assert!(call(&openai)["id"].as_str().unwrap().len() <= 40);

        let router = encoded_for("openrouter.ai");
        assert_eq!((&router["reasoning"], &router["prompt_cache_key"]), (&json!({"effort": "high"}), &Value::Null));
        assert_eq!((&call(&router)["id"], &call(&router)["extra_content"]), (&json!(LONG_ID), &Value::Null));

        let gemini = encoded_for("generativelanguage.googleapis.com");
        assert!(call(&gemini)["extra_content"]["google"]["thought_signature"].is_string());
    }
}
