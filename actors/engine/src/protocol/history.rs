//! What the encoders share in replaying a conversation.
//!
//! Anthropic and the Responses API want an answer back in the order it came, with its reasoning between the text and
//! the calls. So their opaque blocks are the provider's own (those with a `type`) and slots that stand for the rest:
//! `{"text": BYTES}` for the next part of the text and `{"call": true}` for the next call.

use std::borrow::Cow;

use serde_json::Value;

use crate::{Assistant, Message, Request, ToolCall};

/// A request, with the engine's settings resolved.
pub(crate) struct Call<'a> {
    pub request: &'a Request,
    pub model: &'a str,
    pub max_tokens: Option<u32>,
    pub host: &'a str,
    /// Whose opaque blocks to send back; `None` for nobody's.
    pub maker: Option<&'a str>,
}

pub(super) enum Piece<'a> {
    Block(&'a Value),
    /// With its slot, or null.
    Text(&'a str, &'a Value),
    Call(&'a ToolCall, &'a Value),
}

impl<'a> Call<'a> {
    pub(crate) fn has_opaque_blocks(&self) -> bool {
        let has = |message: &'a Message| matches!(message, Message::Assistant(said) if !self.blocks(said).is_empty());
        self.request.messages.iter().any(|message| has(message))
    }

    /// The message's opaque blocks, if this model made them.
    pub(super) fn blocks(&self, said: &'a Assistant) -> &'a [Value] {
        match &said.opaque {
            Some(opaque) if Some(opaque.provider.as_str()) == self.maker && opaque.model == self.model => {
                &opaque.blocks
            }
            _ => &[],
        }
    }

    /// An answer in its first order. The text and calls are the message's own, so a hook's edits hold.
    pub(super) fn pieces(&self, said: &'a Assistant) -> Vec<Piece<'a>> {
        let (mut text, mut calls) = (said.text.as_str(), said.calls.iter());
        let blocks = self.blocks(said);
        let last_text = blocks.iter().rposition(|block| block["text"].is_u64());
        let mut pieces = Vec::new();
        for (position, block) in blocks.iter().enumerate() {
            if block.get("type").is_some() {
                pieces.push(Piece::Block(block));
            } else if let Some(bytes) = block["text"].as_u64() {
                let end =
                    if Some(position) == last_text { text.len() } else { text.floor_char_boundary(bytes as usize) };
                pieces.push(Piece::Text(&text[..end], block));
                text = &text[end..];
            } else if let Some(call) = calls.next() {
                pieces.push(Piece::Call(call, block));
            }
        }
        pieces.push(Piece::Text(text, &Value::Null));
        pieces.extend(calls.map(|call| Piece::Call(call, &Value::Null)));
        // Providers refuse blank text, and reasoning that leads to nothing, as after a cancel or at the length limit.
        pieces.retain(|piece| !matches!(piece, Piece::Text(text, _) if text.trim().is_empty()));
        pieces.truncate(pieces.iter().rposition(|piece| !matches!(piece, Piece::Block(_))).map_or(0, |last| last + 1));
        pieces
    }

    /// OpenAI routes calls with the same key to the same cache. Other servers may refuse the field.
    pub(super) fn prompt_cache_key(&self) -> Option<Cow<'a, str>> {
        self.request.session_id.as_deref().filter(|_| self.is_openai()).map(portable_id)
    }

    pub(super) fn is_openai(&self) -> bool {
        self.host.ends_with("api.openai.com") || self.host.ends_with(".openai.azure.com")
    }
}

pub(super) fn is_portable(name: &str, max_bytes: usize) -> bool {
    (1..=max_bytes).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_' || b == b'-')
}

/// An id that every provider accepts, always the same for the same `id`: another model may have made it.
pub(super) fn portable_id(id: &str) -> Cow<'_, str> {
    if is_portable(id, 40) {
        id.into()
    } else {
        format!("id_{:032x}", xxhash_rust::xxh3::xxh3_128(id.as_bytes())).into()
    }
}
