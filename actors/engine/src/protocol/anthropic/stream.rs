use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::protocol::calls::Draft;
use crate::protocol::output::BLOCK_BYTES;
use crate::protocol::{Decoder, Output, parse, reported};
use crate::{EngineError, StopReason, Usage};

/// The fields of all events in one struct: a tagged enum would buffer each event before it looked at the tag.
#[derive(Deserialize)]
struct WireEvent<'a> {
    #[serde(borrow, default, rename = "type")]
    kind: Cow<'a, str>,
    index: Option<u64>,
    delta: Option<Delta>,
    content_block: Option<Box<Value>>,
    message: Option<Box<Value>>,
    usage: Option<Box<Value>>,
    error: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
struct Delta {
    text: Option<String>,
    thinking: Option<String>,
    signature: Option<String>,
    partial_json: Option<String>,
    stop_reason: Option<String>,
}

enum Block {
    Text {
        bytes: usize,
    },
    Thinking {
        text: String,
        signature: String,
    },
    Redacted(Value),
    /// `whole` is the input that the block opened with, which holds unless deltas follow.
    Call {
        draft: Draft,
        whole: Value,
    },
    /// A kind that we neither show nor send back, such as the provider's own tools.
    Other,
}

#[derive(Default)]
pub(super) struct AnthropicDecoder {
    blocks: Vec<(Option<u64>, Block)>,
    reason: Option<StopReason>,
    /// Input, cache reads, cache writes, output and thinking. They are cumulative, and an event may leave some out.
    counts: [u64; 5],
}

impl Decoder for AnthropicDecoder {
    fn event(&mut self, data: &str, output: &mut Output) -> Result<(), EngineError> {
        // Some gateways end this protocol as they end OpenAI's.
        let event: WireEvent = parse(if data == "[DONE]" { r#"{"type":"message_stop"}"# } else { data })?;
        match (&*event.kind, event.delta) {
            ("content_block_delta", Some(delta)) => self.delta(event.index, delta, output),
            ("content_block_start", _) => self.start(event.index, *event.content_block.unwrap_or_default(), output),
            ("message_start", _) => self.usage(&event.message.unwrap_or_default()["usage"], output),
            ("message_delta", delta) => {
                self.usage(&event.usage.unwrap_or_default(), output);
                self.reason = delta.and_then(|delta| delta.stop_reason).as_deref().map(stop_reason).or(self.reason);
            }
            ("message_stop", _) if self.reason.is_none() => return Err(EngineError::cut()),
            ("message_stop", _) => self.close(output),
            (kind, _) if kind == "error" || event.error.is_some() => return Err(reported(data)),
            _ => {}
        }
        Ok(())
    }

    fn close(&mut self, output: &mut Output) {
        let Some(reason) = self.reason else { return };
        let (mut drafts, mut blocks) = (Vec::new(), Vec::new());
        for (_, block) in self.blocks.drain(..) {
            blocks.push(match block {
                Block::Text { bytes } => json!({"text": bytes}),
                // Thinking that was cut off has no signature, and is refused if sent back.
                Block::Thinking { signature, .. } if signature.is_empty() && reason != StopReason::Stop => continue,
                Block::Thinking { text, signature } => {
                    json!({"type": "thinking", "thinking": text, "signature": signature})
                }
                Block::Redacted(block) => block,
                Block::Call { mut draft, whole } => {
                    if draft.arguments.is_empty() {
                        draft.arguments = whole.to_string();
                    }
                    drafts.push(draft);
                    json!({"call": true})
                }
                Block::Other => continue,
            });
        }
        if blocks.iter().all(|block| block.get("type").is_none()) {
            blocks.clear();
        }
        output.finish(reason, drafts, blocks);
    }
}

impl AnthropicDecoder {
    fn start(&mut self, index: Option<u64>, mut opening: Value, output: &mut Output) {
        output.progress(BLOCK_BYTES + opening.to_string().len());
        let string = |name: &str| opening[name].as_str().unwrap_or_default().to_owned();
        let block = match opening["type"].as_str().unwrap_or_default() {
            "text" => {
                let text = string("text");
                let bytes = text.len();
                output.text(text);
                Block::Text { bytes }
            }
            "thinking" => {
                output.thinking(string("thinking"));
                Block::Thinking { text: string("thinking"), signature: string("signature") }
            }
            "tool_use" => {
                let draft = Draft { id: string("id"), name: string("name"), arguments: String::new() };
                Block::Call { draft, whole: opening["input"].take() }
            }
            "redacted_thinking" => Block::Redacted(opening),
            _ => Block::Other,
        };
        self.blocks.push((index, block));
    }

    fn delta(&mut self, index: Option<u64>, delta: Delta, output: &mut Output) {
        let block = self.blocks.iter_mut().rev().find(|(at, _)| *at == index).map(|(_, block)| block);
        let mut append = |whole: &mut String, part: Option<String>| {
            output.grow(part.as_deref().unwrap_or_default());
            whole.extend(part);
        };
        match block {
            Some(Block::Text { bytes }) => *bytes += delta.text.as_ref().map_or(0, String::len),
            Some(Block::Thinking { text, signature }) => {
                text.push_str(delta.thinking.as_deref().unwrap_or_default());
                append(signature, delta.signature);
            }
            Some(Block::Call { draft, .. }) => append(&mut draft.arguments, delta.partial_json),
            _ => {}
        }
        output.thinking(delta.thinking.unwrap_or_default());
        output.text(delta.text.unwrap_or_default());
    }

    fn usage(&mut self, usage: &Value, output: &mut Output) {
        let counts = [
            &usage["input_tokens"],
            &usage["cache_read_input_tokens"],
            &usage["cache_creation_input_tokens"],
            &usage["output_tokens"],
            &usage["output_tokens_details"]["thinking_tokens"],
        ];
        for (known, count) in self.counts.iter_mut().zip(counts) {
            *known = count.as_u64().filter(|count| *count > 0).unwrap_or(*known);
        }
        let [input, cached, cache_write, all_output, reasoning] = self.counts;
        output.usage(Usage { input, cached, cache_write, ..Usage::from_totals(0, 0, 0, all_output, reasoning) });
    }
}

fn stop_reason(reason: &str) -> StopReason {
    match reason {
        "max_tokens" | "model_context_window_exceeded" => StopReason::Length,
        "refusal" => StopReason::Refusal,
        _ => StopReason::Stop,
    }
}
