//! A model that does as it is told. It goes by the request alone, so a call that a failover repeats gets the same answer.
//!
//! The newest message or ping that is a script says what to do. A script is steps with blank lines between, one a turn:
//!
//! | Step | |
//! |---|---|
//! | `ts:CODE` | Runs it. The code knows the ping that held the script as `ping`, and has [`SAY`] |
//! | `sh:LINE` | Runs it |
//! | `say:TEXT` | Answers |
//! | `hang` | Begins an answer, and never ends it |
//! | `wait:GATE STEP` | Begins an answer, and goes on with the step once the test opens that gate |

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::rig::*;

/// Publishes under a key, so that a command which is run again publishes nothing twice.
const SAY: &str = "const say = (content, options) => \
    council.publish(content, { kind: 'informational', idempotency_key: content.slice(0, 200), ...options });";

/// What tells a model that a failover got in the way of its command, and that it should try again. A busy machine
/// causes elections of its own, so this can happen to any command.
const SETBACKS: [&str; 4] =
    ["The node stopped while this call", "This command was not run", "unavailable:", "not_owner:"];

#[derive(Clone, Default)]
pub struct Model(Arc<Mutex<HashMap<String, Gate>>>);

impl Model {
    pub async fn provider(&self) -> Provider {
        let model = self.clone();
        Provider::answering(move |request| model.answer(request)).await
    }

    pub fn gate(&self, name: &str) -> Gate {
        self.0.lock().entry(name.to_owned()).or_default().clone()
    }

    pub fn answer(&self, request: &Value) -> Reply {
        if let Some((step, ping)) = next_step(request["messages"].as_array().unwrap()) {
            return self.take(&step, &ping, Reply::new());
        }
        let Some(words) = last_words(request) else { return says(["done"]) };
        says(["I heard ", pings(words).first().and_then(|ping| ping["content"].as_str()).unwrap_or(words)])
    }

    fn take(&self, step: &str, ping: &Value, reply: Reply) -> Reply {
        match step.split_once(':') {
            Some(("ts", code)) => reply.and(typescript(&format!("const ping = {ping}; {SAY}\n{code}"))),
            Some(("sh", code)) => reply.and(calls([("shell", json!({ "code": code }))])),
            Some(("say", text)) => reply.and(says([text])),
            Some(("wait", rest)) => {
                let (gate, step) = rest.split_once(' ').unwrap();
                self.take(step, ping, reply.text("so far").wait(&self.gate(gate)))
            }
            _ => reply.text("so far").hang(),
        }
    }
}

fn next_step(messages: &[Value]) -> Option<(String, Value)> {
    let is_script =
        |text: &str| text == "hang" || ["ts:", "sh:", "say:", "wait:"].iter().any(|it| text.starts_with(it));
    let (mut turns, mut setbacks) = (0, 0);
    for message in messages.iter().rev() {
        let words = message["content"].as_str().unwrap_or_default();
        match message["role"].as_str() {
            Some("assistant") => turns += 1,
            Some("tool") => setbacks += usize::from(SETBACKS.iter().any(|setback| words.contains(setback))),
            _ => {
                let ping = pings(words).into_iter().rfind(|ping| ping["content"].as_str().is_some_and(is_script));
                let ping = ping.unwrap_or_default();
                let script = ping["content"].as_str().unwrap_or(words);
                if is_script(script) {
                    return Some((script.split("\n\n").nth(turns - setbacks)?.to_owned(), ping.clone()));
                }
            }
        }
    }
    None
}

/// The text of the request's last message, if that is not a tool's result.
pub fn last_words(request: &Value) -> Option<&str> {
    let said = request["messages"].as_array()?.iter().rev();
    let mut said =
        said.filter(|message| !message["content"].as_str().is_some_and(|text| text.starts_with("<processes>")));
    said.next().filter(|last| last["role"] == "user")?["content"].as_str()
}

/// The pings and notices in a message to a model.
pub fn pings(words: &str) -> Vec<Value> {
    words
        .lines()
        .filter(|_| words.starts_with("<council>"))
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

pub fn typescript(code: &str) -> Reply {
    calls([("typescript", json!({ "code": code }))])
}
