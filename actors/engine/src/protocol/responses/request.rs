use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Value, json};

use crate::protocol::content::{Content, Link, contents, is_all_text, joined};
use crate::protocol::history::{Piece, portable_id};
use crate::protocol::{Body, Call, calls};
use crate::{Message, ThinkingLevel, ToolSpec};

/// The API refuses a lower limit.
const MIN_OUTPUT_TOKENS: u32 = 16;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item<'a> {
    Message {
        role: &'static str,
        content: Vec<WirePart<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        status: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        phase: Option<&'a str>,
    },
    FunctionCall {
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<&'a str>,
        call_id: Cow<'a, str>,
        name: &'a str,
        arguments: &'a str,
    },
    FunctionCallOutput {
        call_id: Cow<'a, str>,
        output: CallOutput<'a>,
    },
    #[serde(untagged)]
    Opaque(&'a Value),
}

#[derive(Serialize)]
#[serde(untagged)]
enum CallOutput<'a> {
    Text(Cow<'a, str>),
    Parts(Vec<WirePart<'a>>),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum WirePart<'a> {
    InputText {
        text: Cow<'a, str>,
    },
    InputImage {
        image_url: Link<'a>,
        detail: &'static str,
    },
    InputFile {
        filename: &'a str,
        file_data: Link<'a>,
    },
    #[serde(rename = "input_file")]
    InputFileUrl {
        file_url: &'a str,
    },
    OutputText {
        text: &'a str,
        annotations: [(); 0],
    },
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct WireTool<'a> {
    #[serde(flatten)]
    spec: &'a ToolSpec,
    /// Left to itself the API makes a schema strict, and with that every optional argument required.
    strict: bool,
}

pub(super) fn encode(call: &Call, body: &mut Body) {
    let request = call.request;
    body.field("store", false);
    if let Some(limit) = call.max_tokens {
        body.field("max_output_tokens", limit.max(MIN_OUTPUT_TOKENS));
    }
    if request.thinking != ThinkingLevel::Off {
        body.field("reasoning", json!({"effort": request.thinking, "summary": "auto"}));
        body.field("include", ["reasoning.encrypted_content"]);
    }
    if let Some(key) = call.prompt_cache_key() {
        body.field("prompt_cache_key", key);
    }
    body.list("tools", request.tools.iter().map(|spec| WireTool { spec, strict: false }).collect());
    if !request.system.is_empty() {
        body.field("instructions", &request.system);
    }
    body.field("input", items(call));
}

fn items<'a>(call: &Call<'a>) -> Vec<Item<'a>> {
    let mut items = Vec::with_capacity(call.request.messages.len());
    for message in &call.request.messages {
        match &**message {
            Message::User { content } => {
                let content = parts(contents(content));
                items.push(Item::Message { role: "user", content, id: None, status: None, phase: None });
            }
            Message::Assistant(said) => items.extend(call.pieces(said).into_iter().map(item)),
            Message::ToolResult(result) => {
                let all = contents(&result.content);
                let output =
                    if is_all_text(&all) { CallOutput::Text(joined(&all)) } else { CallOutput::Parts(parts(all)) };
                items.push(Item::FunctionCallOutput { call_id: portable_id(&result.call_id), output });
            }
        }
    }
    items
}

fn item(piece: Piece<'_>) -> Item<'_> {
    match piece {
        Piece::Block(block) => Item::Opaque(block),
        Piece::Text(text, slot) => Item::Message {
            role: "assistant",
            content: vec![WirePart::OutputText { text, annotations: [] }],
            id: slot["id"].as_str(),
            status: Some("completed"),
            phase: slot["phase"].as_str(),
        },
        Piece::Call(made, slot) => Item::FunctionCall {
            id: slot["id"].as_str(),
            call_id: portable_id(&made.id),
            name: &made.name,
            arguments: calls::arguments(made).get(),
        },
    }
}

fn parts(contents: Vec<Content<'_>>) -> Vec<WirePart<'_>> {
    let parts = contents.into_iter().map(|content| match content {
        Content::Text(text) => WirePart::InputText { text },
        Content::Image(image_url) => WirePart::InputImage { image_url, detail: "auto" },
        Content::Pdf { link: Link::Url(file_url), .. } => WirePart::InputFileUrl { file_url },
        Content::Pdf { name, link } => WirePart::InputFile { filename: name, file_data: link },
    });
    parts.collect()
}
