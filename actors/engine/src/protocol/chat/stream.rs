use std::borrow::Cow;
use std::fmt;

use serde::de::{self, IgnoredAny, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::fragments::{Fragment, Fragments};
use crate::protocol::calls::Draft;
use crate::protocol::{Decoder, Output, parse, reported};
use crate::{EngineError, ErrorKind, StopReason, Usage};

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Box<WireUsage>>,
    x_groq: Option<Groq>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Groq {
    usage: Option<Box<WireUsage>>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<String>,
    usage: Option<Box<WireUsage>>,
    error: Option<Box<Value>>,
}

#[derive(Deserialize)]
struct Delta<'a> {
    content: Option<DeltaContent>,
    refusal: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    #[serde(borrow)]
    reasoning_details: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    tool_calls: Option<Vec<CallDelta<'a>>>,
    #[serde(borrow)]
    extra_content: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct CallDelta<'a> {
    index: Option<i64>,
    id: Option<String>,
    #[serde(borrow)]
    function: Option<FunctionDelta<'a>>,
    extra_content: Option<Value>,
}

#[derive(Default, Deserialize)]
struct FunctionDelta<'a> {
    name: Option<String>,
    /// A string of JSON, or from some servers the object itself.
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

/// Mistral's reasoning models send a list of parts.
enum DeltaContent {
    Text(String),
    Parts(Vec<Value>),
}

// By hand, since `untagged` would buffer every delta before it looked at it.
impl<'de> Deserialize<'de> for DeltaContent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = DeltaContent;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("text or a list of parts")
            }

            fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
                Ok(DeltaContent::Text(text.to_owned()))
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, parts: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(parts)).map(DeltaContent::Parts)
            }
        }
        deserializer.deserialize_any(Either)
    }
}

#[derive(Deserialize)]
struct WireUsage {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    total_tokens: Option<u64>,
    prompt_tokens_details: Option<Details>,
    completion_tokens_details: Option<Details>,
    /// DeepSeek's name.
    prompt_cache_hit_tokens: Option<u64>,
    /// Moonshot's place.
    cached_tokens: Option<u64>,
}

#[derive(Default, Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
    reasoning_tokens: Option<u64>,
}

#[derive(Default)]
pub(super) struct ChatDecoder {
    calls: Fragments,
    /// The field that the reasoning came in, which is the one it goes back in.
    reasoning: Option<(&'static str, String)>,
    reasoning_details: Vec<Map<String, Value>>,
    extra_content: Option<Value>,
    refused: bool,
    reason: Option<StopReason>,
    /// The highest of each count so far: they are cumulative, and a later chunk may leave some out.
    counts: [u64; 6],
}

impl Decoder for ChatDecoder {
    fn event(&mut self, data: &str, output: &mut Output) -> Result<(), EngineError> {
        if data == "[DONE]" {
            // A gateway also sends this when its upstream has failed, so only a finish reason counts.
            self.close(output);
            return if output.finished { Ok(()) } else { Err(EngineError::cut()) };
        }
        let chunk: Chunk = parse(data)?;
        self.usage(chunk.usage.or(chunk.x_groq.and_then(|groq| groq.usage)), output);
        if chunk.error.is_some() {
            return Err(reported(data));
        }
        let Some(choice) = chunk.choices.and_then(|choices| choices.into_iter().next()) else { return Ok(()) };
        self.usage(choice.usage, output);
        if let Some(error) = choice.error {
            return Err(crate::http::failure::of_event(&error));
        }
        if let Some(delta) = choice.delta {
            self.delta(delta, output)?;
        }
        if let Some(reason) = choice.finish_reason.filter(|reason| !reason.is_empty()) {
            let reason = stop_reason(&reason)?;
            // A later `stop`, as comes with some servers' usage, must not hide that the answer was cut short.
            if matches!(self.reason, None | Some(StopReason::Stop)) {
                self.reason = Some(reason);
            }
        }
        Ok(())
    }

    fn close(&mut self, output: &mut Output) {
        let Some(reason) = self.reason else { return };
        let mut fields = Map::new();
        if !self.reasoning_details.is_empty() {
            fields.insert("reasoning_details".into(), std::mem::take(&mut self.reasoning_details).into());
        } else if let Some((field, text)) = self.reasoning.take() {
            fields.insert(field.into(), text.into());
        }
        fields.extend(self.extra_content.take().map(|extra| ("extra_content".into(), extra)));
        let (drafts, extras) = self.calls.take();
        let mut blocks = Vec::new();
        if !fields.is_empty() || extras.iter().any(|extra| !extra.is_null()) {
            blocks.push(fields.into());
            blocks.extend(extras);
        }
        output.finish(if self.refused { StopReason::Refusal } else { reason }, drafts, blocks);
    }
}

impl ChatDecoder {
    fn delta(&mut self, delta: Delta, output: &mut Output) -> Result<(), EngineError> {
        // A server that sends several of these says the same in each.
        let named = |field, text: Option<String>| Some((field, text.filter(|text| !text.is_empty())?));
        let reasoning = named("reasoning_content", delta.reasoning_content).or(named("reasoning", delta.reasoning));
        for detail in delta.reasoning_details.into_iter().flatten() {
            output.progress(detail.get().len());
            let text = self.reasoning_detail(parse(detail.get())?);
            if reasoning.is_none() {
                output.thinking(text);
            }
        }
        if let Some((field, text)) = reasoning {
            self.reasoning.get_or_insert((field, String::new())).1.push_str(&text);
            output.thinking(text);
        }
        match delta.content {
            Some(DeltaContent::Text(text)) => output.text(text),
            Some(DeltaContent::Parts(parts)) => {
                let text = |part: &Value| part["text"].as_str().unwrap_or_default().to_owned();
                for part in &parts {
                    output.thinking(part["thinking"].as_array().into_iter().flatten().map(text).collect());
                    output.text(text(part));
                }
            }
            None => {}
        }
        if let Some(refusal) = delta.refusal {
            self.refused |= !refusal.is_empty();
            output.text(refusal);
        }
        if let Some(extra) = delta.extra_content {
            output.progress(extra.get().len());
            self.extra_content = Some(parse(extra.get())?);
        }
        for call in delta.tool_calls.into_iter().flatten() {
            let function = call.function.unwrap_or_default();
            let arguments = match function.arguments.map_or("", RawValue::get) {
                string if string.starts_with('"') => parse::<Cow<str>>(string)?,
                other => other.into(),
            };
            let (id, name) = (call.id.unwrap_or_default(), function.name.unwrap_or_default());
            let draft = Draft { id, name, arguments: arguments.into_owned() };
            self.calls.push(Fragment { index: call.index, draft, extra_content: call.extra_content }, output);
        }
        Ok(())
    }

    /// OpenRouter streams a block of reasoning in pieces and wants it back whole. Returns the piece's text.
    fn reasoning_detail(&mut self, piece: Map<String, Value>) -> String {
        let field = if piece.contains_key("summary") { "summary" } else { "text" };
        let text = piece.get(field).and_then(Value::as_str).unwrap_or_default().to_owned();
        let is_set = |value: Option<&Value>| value.is_some_and(|value| !value.is_null() && value != "");
        let open = self.reasoning_details.last_mut().filter(|block| {
            let same = |name| block.get(name) == piece.get(name);
            same("type") && same("index") && !piece.contains_key("data") && !is_set(block.get("signature"))
        });
        match open {
            None => self.reasoning_details.push(piece),
            Some(block) => {
                for (name, value) in piece {
                    match block.get_mut(&name) {
                        Some(Value::String(whole)) if name == field => whole.push_str(&text),
                        known if is_set(known.as_deref()) => {}
                        _ => drop(block.insert(name, value)),
                    }
                }
            }
        }
        text
    }

    fn usage(&mut self, usage: Option<Box<WireUsage>>, output: &mut Output) {
        let Some(usage) = usage else { return };
        let prompt = usage.prompt_tokens_details.unwrap_or_default();
        let counts = [
            usage.prompt_tokens,
            prompt.cached_tokens.max(usage.prompt_cache_hit_tokens).max(usage.cached_tokens),
            prompt.cache_write_tokens,
            usage.completion_tokens,
            usage.completion_tokens_details.unwrap_or_default().reasoning_tokens,
            usage.total_tokens,
        ];
        for (highest, count) in self.counts.iter_mut().zip(counts) {
            *highest = count.unwrap_or(0).max(*highest);
        }
        let [input, cached, written, completion, reasoning, total] = self.counts;
        // Gemini and xAI count reasoning in the total but not in the completion.
        let unlisted = if input > 0 { total.saturating_sub(input).saturating_sub(completion) } else { 0 };
        output.usage(Usage::from_totals(input, cached, written, completion + unlisted, reasoning.max(unlisted)));
    }
}

fn stop_reason(reason: &str) -> Result<StopReason, EngineError> {
    let lower = reason.to_ascii_lowercase();
    match lower.as_str() {
        "length" | "max_tokens" | "model_length" | "model_context_window_exceeded" => Ok(StopReason::Length),
        _ if ["error", "abort", "insufficient", "malformed"].iter().any(|sign| lower.contains(sign)) => {
            Err(EngineError::new(ErrorKind::Server, format!("the provider ended the answer with {reason:?}")))
        }
        _ if lower.starts_with("content_filter") || lower == "safety" => Ok(StopReason::Refusal),
        _ => Ok(StopReason::Stop),
    }
}
