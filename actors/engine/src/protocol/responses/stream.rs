use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::http::failure;
use crate::protocol::calls::Draft;
use crate::protocol::output::BLOCK_BYTES;
use crate::protocol::{Decoder, Output, parse, reported};
use crate::{EngineError, StopReason, Usage};

/// The fields of all events in one struct: a tagged enum would buffer each event before it looked at the tag.
#[derive(Deserialize)]
struct WireEvent<'a> {
    #[serde(borrow, default, rename = "type")]
    kind: Cow<'a, str>,
    output_index: Option<u64>,
    #[serde(borrow, default)]
    item_id: Option<&'a RawValue>,
    /// Text in the events that we read; anything in the others.
    #[serde(borrow)]
    delta: Option<&'a RawValue>,
    #[serde(borrow)]
    item: Option<&'a RawValue>,
    #[serde(borrow)]
    response: Option<&'a RawValue>,
    error: Option<serde::de::IgnoredAny>,
}

/// Without the request's instructions and tools, which the API repeats here.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outcome {
    status: Value,
    output: Value,
    usage: Value,
    error: Value,
    incomplete_details: Value,
}

/// One item of the answer.
#[derive(Default)]
struct Item {
    index: Option<u64>,
    /// As last described by the provider.
    whole: Value,
    done: bool,
    streamed_bytes: usize,
    streamed_arguments: String,
}

#[derive(Default)]
pub(super) struct ResponsesDecoder {
    items: Vec<Item>,
    has_text: bool,
    has_thinking: bool,
    refused: bool,
}

impl Decoder for ResponsesDecoder {
    fn event(&mut self, data: &str, output: &mut Output) -> Result<(), EngineError> {
        if data == "[DONE]" {
            return Err(EngineError::cut());
        }
        let event: WireEvent = parse(data)?;
        let delta = || event.delta.map_or(Ok(String::new()), |delta| parse::<String>(delta.get()));
        let id = event.item_id.map(|id| id.get().trim_matches('"'));
        match event.kind.strip_prefix("response.").unwrap_or(&event.kind) {
            kind @ ("output_text.delta" | "refusal.delta") => {
                let text = delta()?;
                self.refused |= kind == "refusal.delta";
                self.has_text |= !text.is_empty();
                if let Some(item) = self.find(event.output_index, id) {
                    item.streamed_bytes += text.len();
                }
                output.text(text);
            }
            "reasoning_summary_text.delta" | "reasoning_text.delta" => {
                self.has_thinking = true;
                output.thinking(delta()?);
            }
            "reasoning_summary_part.added" if std::mem::take(&mut self.has_thinking) => output.thinking("\n\n".into()),
            "function_call_arguments.delta" => {
                let arguments = delta()?;
                output.grow(&arguments);
                if let Some(item) = self.find(event.output_index, id) {
                    item.streamed_arguments.push_str(&arguments);
                }
            }
            kind @ ("output_item.added" | "output_item.done") => {
                let item = event.item.map_or("{}", RawValue::get);
                output.progress(item.len());
                self.item(event.output_index, parse(item)?, kind == "output_item.done", output);
            }
            kind @ ("completed" | "incomplete" | "failed") => {
                self.end(kind, parse(event.response.map_or("{}", RawValue::get))?, output)?;
            }
            kind if kind == "error" || event.error.is_some() => return Err(reported(data)),
            _ => {}
        }
        Ok(())
    }
}

impl ResponsesDecoder {
    /// Some servers give no index, and others a new id in every event.
    fn find(&mut self, index: Option<u64>, id: Option<&str>) -> Option<&mut Item> {
        self.items.iter_mut().rev().find(|item| match (index, id) {
            (Some(_), _) if item.index.is_some() => item.index == index,
            (_, Some(id)) => [&item.whole["id"], &item.whole["call_id"]].iter().any(|known| *known == id),
            _ => !item.done,
        })
    }

    fn item(&mut self, index: Option<u64>, whole: Value, done: bool, output: &mut Output) {
        let id = whole["id"].as_str().or(whole["call_id"].as_str());
        let streamed_unannounced = self.has_text && self.items.iter().all(|item| item.streamed_bytes == 0);
        let mut fresh = None;
        let item = match self.find(index, id) {
            Some(item) if done && item.whole["type"] == whole["type"] => item,
            _ => fresh.insert(Item { index, ..Item::default() }),
        };
        // A server may send a message whole, with no deltas.
        if done && whole["type"] == "message" && item.streamed_bytes == 0 && !streamed_unannounced {
            let parts = whole["content"].as_array().into_iter().flatten();
            let text: String = parts.filter_map(|part| part["text"].as_str().or(part["refusal"].as_str())).collect();
            item.streamed_bytes = text.len();
            output.text(text);
        }
        (item.whole, item.done) = (whole, done);
        if let Some(item) = fresh {
            output.progress(BLOCK_BYTES);
            self.items.push(item);
        }
    }

    fn end(&mut self, kind: &str, outcome: Outcome, output: &mut Output) -> Result<(), EngineError> {
        let count = |pointer| outcome.usage.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
        output.usage(Usage::from_totals(
            count("/input_tokens"),
            count("/input_tokens_details/cached_tokens"),
            count("/input_tokens_details/cache_write_tokens"),
            count("/output_tokens"),
            count("/output_tokens_details/reasoning_tokens"),
        ));
        let is = |status| kind == status || outcome.status == status;
        if is("failed") {
            return Err(failure::of_event(&outcome.error));
        }
        let listed = outcome.output.as_array().map_or(&[][..], Vec::as_slice);
        if self.items.is_empty() {
            for (index, whole) in (0..).zip(listed) {
                output.progress(whole.to_string().len());
                self.item(Some(index), whole.clone(), true, output);
            }
        }
        let reason = match is("incomplete") {
            true if outcome.incomplete_details["reason"] == "content_filter" => StopReason::Refusal,
            true => StopReason::Length,
            false if self.refused => StopReason::Refusal,
            false => StopReason::Stop,
        };
        let (drafts, blocks) = self.gather(listed);
        output.finish(reason, drafts, blocks);
        Ok(())
    }

    fn gather(&mut self, listed: &[Value]) -> (Vec<Draft>, Vec<Value>) {
        let (mut drafts, mut blocks) = (Vec::new(), Vec::new());
        for Item { whole, done, streamed_bytes, streamed_arguments, .. } in self.items.drain(..) {
            let string = |name: &str| whole[name].as_str().unwrap_or_default().to_owned();
            match whole["type"].as_str().unwrap_or_default() {
                "message" => blocks.push(json!({"text": streamed_bytes, "id": whole["id"], "phase": whole["phase"]})),
                "function_call" => {
                    let stated = Some(string("arguments")).filter(|stated| done && !stated.is_empty());
                    let arguments = stated.unwrap_or(streamed_arguments);
                    drafts.push(Draft { id: string("call_id"), name: string("name"), arguments });
                    blocks.push(json!({"call": true, "id": whole["id"]}));
                }
                "reasoning" => {
                    // Azure gives the encrypted form only in the final list. With no form at all the item is a bare
                    // id, which the provider has not stored and would refuse.
                    let forms = done
                        .then_some(&whole)
                        .into_iter()
                        .chain(listed.iter().filter(|item| item["id"] == whole["id"]));
                    let mut forms =
                        forms.filter(|item| item["encrypted_content"].is_string() || item["content"].get(0).is_some());
                    blocks.extend(forms.next().cloned());
                }
                _ => {}
            }
        }
        // An item's id ties it to the reasoning before it, and is refused without that.
        if blocks.iter().all(|block| block.get("type").is_none()) {
            blocks.iter_mut().for_each(|slot| slot["id"] = Value::Null);
            if blocks.iter().all(|slot| slot["phase"].is_null()) {
                blocks.clear();
            }
        }
        (drafts, blocks)
    }
}
