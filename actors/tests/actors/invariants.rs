//! What holds for the log of every idle thread, and for every request to a model.

use std::collections::{HashMap, HashSet};

use fascicle_actors::engine::{Message, Request};
use fascicle_wire::{Entry, Kind, Payload};

use crate::rig::{payloads, types};

pub fn check(log: &[Entry]) {
    assert!(log.iter().map(|entry| entry.time.seq).eq(1..=log.len() as u64));
    let mut invocations: HashMap<&str, Vec<&Entry>> = HashMap::new();
    for entry in log {
        entry.invocation_id.iter().for_each(|id| invocations.entry(id).or_default().push(entry));
    }
    for entries in invocations.values() {
        let count = |kind| entries.iter().filter(|entry| entry.kind() == kind).count();
        let story = types(log);
        assert_eq!(
            entries.iter().position(|entry| entry.kind().is_ending()),
            Some(entries.len() - 1),
            "one ending, last: {story}"
        );
        assert_eq!(count(Kind::TurnStart), count(Kind::TurnEnd), "{story}");
        assert_eq!(count(Kind::ModelStart), count(Kind::ModelEnd), "{story}");
        let asked: usize = payloads!(entries, ModelEnd).iter().flat_map(|end| &end.calls).map(Vec::len).sum();
        assert_eq!(
            [count(Kind::ToolCall), count(Kind::ToolResult)],
            [asked, asked],
            "one result for each call: {story}"
        );
        if !payloads!(entries, PathwayStart).iter().any(|start| start.pathway == "import") {
            let billed = entries.iter().filter(|entry| entry.billing.is_some()).count();
            assert_eq!(billed, count(Kind::ModelStart), "one bill for each model call: {story}");
        }
        let mut named: Vec<u64> =
            payloads!(entries, ToolResult).into_iter().flat_map(|result| result.messages).flatten().collect();
        named.sort_unstable();
        let results = entries.iter().filter(|entry| entry.kind() == Kind::ToolResult).map(|entry| entry.time.seq);
        assert!(results.eq(named), "each result becomes a message once: {story}");
    }
    check_deltas(log);
}

/// Deltas either add up to their final entry or are discarded by a retry.
fn check_deltas(log: &[Entry]) {
    let mut open: HashMap<&str, String> = HashMap::new();
    for entry in log {
        match &entry.payload {
            Payload::MessageDelta(delta) | Payload::ThinkingDelta(delta) => {
                open.entry(&entry.id).or_default().push_str(&delta.content)
            }
            Payload::AgentMessage(fascicle_wire::payload::AgentMessage { content, .. })
            | Payload::Thinking(fascicle_wire::payload::Text { content }) => {
                assert!(
                    open.remove(&*entry.id).is_none_or(|joined| joined == *content),
                    "deltas differ from {content:?}"
                );
            }
            Payload::EngineRetry(retry) => {
                retry.discards.iter().flatten().for_each(|id| drop(open.remove(&**id).unwrap()))
            }
            _ => {}
        }
    }
    assert!(open.is_empty(), "deltas with no final entry: {open:?}");
}

/// Whether a provider would take the history: each call is followed by its result.
pub fn is_paired(request: &Request) -> bool {
    let mut waiting = HashSet::new();
    let each_fits = request.messages.iter().all(|message| match &**message {
        Message::ToolResult(result) => waiting.remove(&result.call_id),
        Message::Assistant(answer) => waiting.is_empty() && answer.calls.iter().all(|call| waiting.insert(&call.id)),
        Message::User { .. } => waiting.is_empty(),
    });
    each_fits && waiting.is_empty()
}
