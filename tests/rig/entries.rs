//! Ways to write and to look at entries, as JSON.

use std::collections::BTreeMap;

use serde_json::{Value, json};

pub const ENDINGS: [&str; 3] = ["pathway:complete", "pathway:abort", "pathway:error"];

/// An entry to append.
pub fn custom(data: impl Into<Value>) -> Value {
    json!({"type": "custom", "payload": {"name": "test", "data": data.into()}})
}

pub fn kind(entry: &Value) -> &str {
    entry["type"].as_str().unwrap_or_else(|| panic!("no type in {entry}"))
}

pub fn kinds(log: &[Value]) -> Vec<&str> {
    log.iter().map(kind).collect()
}

pub fn seq(entry: &Value) -> u64 {
    entry["time"]["seq"].as_u64().unwrap_or_else(|| panic!("no seq in {entry}"))
}

pub fn payloads<'a>(log: &'a [Value], of_kind: &str) -> Vec<&'a Value> {
    log.iter().filter(|entry| kind(entry) == of_kind).map(|entry| &entry["payload"]).collect()
}

/// The text of the agent's last message.
pub fn answer(log: &[Value]) -> &str {
    let last = payloads(log, "axon:agent:message").pop();
    last.and_then(|message| message["content"].as_str()).unwrap_or_else(|| panic!("no answer in {:?}", kinds(log)))
}

/// Checks what holds for the whole log of any idle thread: no gap, one ending to each invocation, as its last entry, and
/// one result to each call.
pub fn assert_sound(log: &[Value]) {
    assert!(log.iter().map(seq).eq(1..=log.len() as u64), "seq has a gap");
    let mut invocations = BTreeMap::<_, Vec<_>>::new();
    for entry in log {
        if let Some(id) = entry["invocationId"].as_str() {
            invocations.entry(id).or_default().push(kind(entry));
        }
    }
    for (id, kinds) in invocations {
        let first_ending = kinds.iter().position(|kind| ENDINGS.contains(kind));
        assert_eq!(first_ending, Some(kinds.len() - 1), "the invocation {id} has {kinds:?}");
    }
    let call_ids = |of_kind| {
        let mut ids: Vec<_> = payloads(log, of_kind).iter().map(|payload| payload["callId"].to_string()).collect();
        ids.sort();
        ids
    };
    assert_eq!(call_ids("tool:call"), call_ids("tool:result"), "calls and results differ");
}
