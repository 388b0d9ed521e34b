use std::borrow::Cow;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::protocol::content::{Content, Link, contents};
use crate::protocol::history::{Piece, portable_id};
use crate::protocol::{Body, Call, calls};
use crate::{Message, Part, ThinkingLevel};

/// The least that the API takes as a budget. As much again is kept for the answer.
const MIN_THINKING_TOKENS: u32 = 1024;

#[derive(Serialize)]
struct Turn<'a> {
    role: &'static str,
    content: Vec<Marked<Block<'a>>>,
}

/// Something that can end a cached prefix.
#[derive(Serialize)]
struct Marked<T> {
    #[serde(flatten)]
    inner: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_control: Option<Ephemeral>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "ephemeral")]
struct Ephemeral {}

fn marked<T>(inner: T, ends_prefix: bool) -> Marked<T> {
    Marked { inner, cache_control: ends_prefix.then_some(Ephemeral {}) }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block<'a> {
    Text {
        text: Cow<'a, str>,
    },
    Image {
        source: WireSource<'a>,
    },
    Document {
        source: WireSource<'a>,
        title: &'a str,
    },
    ToolUse {
        id: Cow<'a, str>,
        name: &'a str,
        input: &'a RawValue,
    },
    ToolResult {
        tool_use_id: Cow<'a, str>,
        content: Vec<Block<'a>>,
        is_error: bool,
    },
    #[serde(untagged)]
    Opaque(&'a Value),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum WireSource<'a> {
    Base64 { media_type: &'a str, data: &'a str },
    Url { url: &'a str },
}

#[derive(Serialize)]
struct WireTool<'a> {
    name: &'a str,
    description: &'a str,
    input_schema: &'a Value,
}

pub(super) fn encode(call: &Call, body: &mut Body) {
    let request = call.request;
    let version = claude_version(call.model);
    // The API requires a limit. Every model since Claude 4 allows the higher one.
    let max_tokens = call.max_tokens.unwrap_or(if version >= Some((4, 0)) { 32_000 } else { 8192 });
    body.field("max_tokens", max_tokens);
    if request.thinking != ThinkingLevel::Off {
        thinking(call, version, max_tokens, body);
    }
    // The cached prefix runs from the tools through the system prompt, so one mark serves for both.
    let has_system = !request.system.trim().is_empty();
    let tools = request.tools.iter().enumerate().map(|(position, tool)| {
        let tool = WireTool { name: &tool.name, description: &tool.description, input_schema: &tool.parameters };
        marked(tool, !has_system && position + 1 == request.tools.len())
    });
    body.list("tools", tools.collect());
    if has_system {
        body.field("system", [marked(Block::Text { text: (*request.system).into() }, true)]);
    }
    body.field("messages", turns(call));
}

/// Claude takes a level from 4.6 on, and refuses a budget from 4.7 on. Other servers know only budgets.
fn thinking(call: &Call, version: Option<(u8, u8)>, max_tokens: u32, body: &mut Body) {
    let level = call.request.thinking;
    if version >= Some((4, 6)) {
        let effort = match level {
            ThinkingLevel::Minimal => ThinkingLevel::Low,
            ThinkingLevel::XHigh if version == Some((4, 6)) => ThinkingLevel::High,
            level => level,
        };
        body.field("thinking", json!({"type": "adaptive", "display": "summarized"}));
        body.field("output_config", json!({"effort": effort}));
        return;
    }
    let wanted = call.request.thinking_budgets.tokens(level).max(MIN_THINKING_TOKENS);
    let budget = wanted.min(max_tokens.saturating_sub(MIN_THINKING_TOKENS));
    if budget >= MIN_THINKING_TOKENS {
        body.field("thinking", json!({"type": "enabled", "budget_tokens": budget}));
    }
}

/// `(4, 5)` for `claude-sonnet-4-5-20250929`. A Claude with no number is taken for the newest.
fn claude_version(model: &str) -> Option<(u8, u8)> {
    let (_, rest) = model.split_once("claude")?;
    let mut numbers = rest.split(['-', '.', '@']).filter_map(|word| word.parse().ok());
    Some((numbers.next().unwrap_or(u8::MAX), numbers.next().unwrap_or(0)))
}

fn turns<'a>(call: &Call<'a>) -> Vec<Turn<'a>> {
    let messages = &call.request.messages;
    let lasting = &messages[..messages.len().saturating_sub(call.request.volatile_messages)];
    // One mark writes the cache for the next call. The other is where the last call wrote it: the API looks only 20
    // blocks back from a mark, and a large batch of calls is more than that.
    let last_answer = lasting.iter().rposition(|message| matches!(**message, Message::Assistant(_)));
    let marks = [Some(lasting.len()), last_answer];
    let mut turns: Vec<Turn> = Vec::new();
    for (position, message) in messages.iter().enumerate() {
        let (role, blocks) = blocks(call, message);
        let mut blocks: Vec<_> = blocks.into_iter().map(|block| marked(block, false)).collect();
        match turns.last_mut() {
            Some(turn) if turn.role == role => turn.content.append(&mut blocks),
            _ if blocks.is_empty() => {}
            _ => turns.push(Turn { role, content: blocks }),
        }
        if marks.contains(&Some(position + 1))
            && let Some(block) = turns.last_mut().and_then(|turn| turn.content.last_mut())
        {
            block.cache_control = Some(Ephemeral {});
        }
    }
    turns
}

fn blocks<'a>(call: &Call<'a>, message: &'a Message) -> (&'static str, Vec<Block<'a>>) {
    match message {
        Message::User { content } => ("user", parts(content)),
        Message::ToolResult(result) => {
            let (tool_use_id, content) = (portable_id(&result.call_id), parts(&result.content));
            ("user", vec![Block::ToolResult { tool_use_id, content, is_error: result.is_error }])
        }
        Message::Assistant(said) => {
            let pieces = call.pieces(said).into_iter().map(|piece| match piece {
                Piece::Block(block) => Block::Opaque(block),
                Piece::Text(text, _) => Block::Text { text: text.into() },
                Piece::Call(made, _) => {
                    Block::ToolUse { id: portable_id(&made.id), name: &made.name, input: calls::arguments(made) }
                }
            });
            ("assistant", pieces.collect())
        }
    }
}

fn parts(parts: &[Part]) -> Vec<Block<'_>> {
    let source = |link| match link {
        Link::Url(url) => WireSource::Url { url },
        Link::Inline { mime, base64 } => WireSource::Base64 { media_type: mime, data: base64 },
    };
    let blocks = contents(parts).into_iter().map(|content| match content {
        Content::Text(text) => Block::Text { text },
        Content::Image(link) => Block::Image { source: source(link) },
        Content::Pdf { name, link } => Block::Document { source: source(link), title: name },
    });
    blocks.collect()
}
