//! A run as one completion, or as its chunks. What the agent says in several turns is joined by blank lines.

use axum::http::StatusCode;
use fascicle_wire::payload::BillingTotal;
use fascicle_wire::{Code, Fault};
use serde::Serialize;
use serde_json::{Value, json};

use super::Error;
use crate::adapters::protocol::{Ending, Events, Part, Protocol, Step};
use crate::http::Refused;
use crate::now_ms;

const BETWEEN_TURNS: &str = "\n\n";

/// What a completion and each of its chunks start with.
pub struct Head {
    id: String,
    created: u64,
    model: String,
    /// The id of the last text and of the last reasoning.
    last: [Option<String>; 2],
}

impl Head {
    pub fn new(invocation: &str, model: String) -> Self {
        Self { id: format!("chatcmpl-{invocation}"), created: now_ms() / 1000, model, last: Default::default() }
    }

    fn with(&self, object: &str, choices: Value) -> Value {
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    /// Whether the part follows another of its kind.
    fn open(&mut self, part: Part, id: &str) -> bool {
        self.last[part as usize].replace(id.into()).is_some_and(|last| last != id)
    }
}

fn field(part: Part) -> &'static str {
    match part {
        Part::Text => "content",
        Part::Reasoning => "reasoning_content",
    }
}

/// The finish reason and the usage of a run that ended well.
fn outcome(ending: Ending) -> Result<(&'static str, Option<Value>), Error> {
    let (status, code, message) = match ending {
        Ending::Complete { stop_reason, billing } => {
            let reason = match &*stop_reason {
                "length" => "length",
                "refusal" => "content_filter",
                _ => "stop",
            };
            return Ok((reason, billing.map(usage)));
        }
        Ending::Cancelled(reason) => (StatusCode::CONFLICT, "cancelled", format!("the run was cancelled: {reason}")),
        Ending::Failed { kind, message } => match kind {
            "engine:error" => (StatusCode::BAD_GATEWAY, kind, message),
            "balance:error" => (StatusCode::PAYMENT_REQUIRED, kind, message),
            "middleware:rejected" => (StatusCode::FORBIDDEN, kind, message),
            "timeout:error" => (StatusCode::GATEWAY_TIMEOUT, kind, message),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, kind, message),
        },
    };
    // A run that has ended stays so, whatever the status.
    let refused = Refused::from(Fault::new(Code::Conflict, message)).with_status(status);
    Err(Error { refused, code: Some(code), param: None })
}

fn usage(BillingTotal { tokens, .. }: BillingTotal) -> Value {
    json!({
        "prompt_tokens": tokens.r#in,
        "completion_tokens": tokens.out,
        "total_tokens": tokens.total,
        "prompt_tokens_details": {"cached_tokens": tokens.cached.unwrap_or(0)},
        "completion_tokens_details": {"reasoning_tokens": tokens.reasoning.unwrap_or(0)},
    })
}

pub struct Chunks {
    head: Head,
    with_usage: bool,
}

impl Chunks {
    const OBJECT: &str = "chat.completion.chunk";

    pub fn new(head: Head, with_usage: bool) -> Self {
        Self { head, with_usage }
    }

    fn chunk(&self, delta: Value, finish_reason: Option<&str>) -> Value {
        self.head.with(Self::OBJECT, json!([{"index": 0, "delta": delta, "finish_reason": finish_reason}]))
    }
}

impl Protocol for Chunks {
    fn write(&mut self, step: Step<'_>, out: &mut Events) -> Result<(), Fault> {
        match step {
            Step::Start { .. } => out.push(&self.chunk(json!({"role": "assistant", "content": ""}), None)),
            Step::Open(part, id) => {
                out.frame_deltas(&self.chunk(json!({field(part): Events::DELTA}), None))?;
                if self.head.open(part, id) { out.push_delta(BETWEEN_TURNS) } else { Ok(()) }
            }
            Step::End(ending) => match outcome(ending) {
                Err(error) => out.push(&error.body()),
                Ok((reason, usage)) => {
                    out.push(&self.chunk(json!({}), Some(reason)))?;
                    if let Some(usage) = usage.filter(|_| self.with_usage) {
                        let mut last = self.head.with(Self::OBJECT, json!([]));
                        last["usage"] = usage;
                        out.push(&last)?;
                    }
                    out.push_done();
                    Ok(())
                }
            },
            _ => Ok(()),
        }
    }

    fn retract(&mut self, _: &mut Events) -> Result<(), Fault> {
        Err(Fault::unavailable("the model was cut off, and a stream cannot take back its text; send the request again"))
    }

    fn failure(fault: &Fault) -> impl Serialize {
        Error::from(fault.clone()).body()
    }
}

pub struct Completion {
    head: Head,
    texts: [String; 2],
    open: Part,
    ending: Option<Ending>,
}

impl Completion {
    pub fn new(head: Head) -> Self {
        Self { head, texts: Default::default(), open: Part::Text, ending: None }
    }

    pub(super) fn finish(self) -> Result<Value, Error> {
        let (reason, usage) = outcome(self.ending.expect("it has had the whole run"))?;
        let [text, reasoning] = self.texts;
        let mut message = json!({"role": "assistant", "content": text, "refusal": null});
        if !reasoning.is_empty() {
            message[field(Part::Reasoning)] = reasoning.into();
        }
        let choice = json!({"index": 0, "message": message, "logprobs": null, "finish_reason": reason});
        let mut completion = self.head.with("chat.completion", json!([choice]));
        if let Some(usage) = usage {
            completion["usage"] = usage;
        }
        Ok(completion)
    }
}

impl Protocol for Completion {
    fn write(&mut self, step: Step<'_>, _: &mut Events) -> Result<(), Fault> {
        match step {
            Step::Open(part, id) => {
                self.open = part;
                self.texts[part as usize].extend(self.head.open(part, id).then_some(BETWEEN_TURNS));
            }
            Step::End(ending) => self.ending = Some(ending),
            _ => {}
        }
        Ok(())
    }

    fn delta(&mut self, text: &str, _: &mut Events) -> Result<(), Fault> {
        self.texts[self.open as usize].push_str(text);
        Ok(())
    }

    fn retract(&mut self, _: &mut Events) -> Result<(), Fault> {
        (self.texts, self.head.last) = Default::default();
        Ok(())
    }

    fn failure(fault: &Fault) -> impl Serialize {
        Chunks::failure(fault)
    }
}
