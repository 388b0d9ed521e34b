//! Turns the calls that a model wrote into calls that any provider accepts in a history.

use std::collections::HashSet;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::history::is_portable;
use crate::{Message, Request, StopReason, ToolCall};

const MAX_NAME_BYTES: usize = 64;

/// A call as it was streamed. Any part may be missing.
#[derive(Debug, Default)]
pub(super) struct Draft {
    pub id: String,
    pub name: String,
    pub arguments: String,
}

pub(super) fn complete(drafts: Vec<Draft>, reason: StopReason, request: &Request) -> Vec<ToolCall> {
    let Some(last) = drafts.len().checked_sub(1) else { return Vec::new() };
    // Some servers number their calls afresh in each answer, or not at all.
    let mut unused = unused_ids(&drafts, request);
    let complete = |(position, draft): (usize, Draft)| {
        let id = if unused.remove(&draft.id) { draft.id } else { format!("call_{:016x}", fastrand::u64(..)) };
        // Even arguments that parse may be short of what was meant, since some servers close the JSON themselves.
        let fault = match reason {
            StopReason::Length if position == last => Some(
                "This call was not run: the answer reached its length limit, which cut off the arguments. \
                 Call again with less at a time."
                    .to_owned(),
            ),
            StopReason::Refusal => Some("This call was not run: the provider's filter ended the answer.".to_owned()),
            _ if draft.name.is_empty() => Some("This call was not run: it names no tool.".to_owned()),
            _ => None,
        };
        let (arguments, fault) = match fault.map_or_else(|| checked(draft.arguments), Err) {
            Ok(arguments) => (arguments, None),
            Err(fault) => ("{}".to_owned(), Some(fault)),
        };
        let offered = request.tools.iter().any(|tool| tool.name == draft.name);
        if offered || is_portable(&draft.name, MAX_NAME_BYTES) {
            return ToolCall { id, name: draft.name, arguments, fault };
        }
        let fault = fault.unwrap_or_else(|| format!("There is no tool named {:?}.", shortened(&draft.name)));
        ToolCall { id, name: "unknown".to_owned(), arguments, fault: Some(fault) }
    };
    drafts.into_iter().enumerate().map(complete).collect()
}

fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

fn unused_ids(drafts: &[Draft], request: &Request) -> HashSet<String> {
    let mut ids: HashSet<_> = drafts.iter().map(|draft| draft.id.clone()).filter(|id| !id.is_empty()).collect();
    for message in &request.messages {
        if let Message::Assistant(assistant) = &**message {
            for call in &assistant.calls {
                ids.remove(&call.id);
            }
        }
    }
    ids
}

fn checked(arguments: String) -> Result<String, String> {
    if matches!(arguments.trim(), "" | "null") {
        return Ok("{}".to_owned());
    }
    // A full parse, so that what passes here (depth, numbers, escapes) passes wherever it is read next.
    match serde_json::from_str::<Map<String, Value>>(&arguments) {
        Ok(_) => Ok(arguments),
        Err(error) if error.is_data() => Err("This call was not run: its arguments must be a JSON object.".to_owned()),
        Err(error) => Err(format!("This call was not run: its arguments are not valid JSON ({error}).")),
    }
}

/// A stored call's arguments, or `{}` if a hook or a client has made them into something that providers refuse.
pub(super) fn arguments(call: &ToolCall) -> &RawValue {
    let object = serde_json::from_str::<&RawValue>(&call.arguments).ok().filter(|raw| raw.get().starts_with('{'));
    object.unwrap_or_else(|| serde_json::from_str("{}").expect("valid JSON"))
}
