//! The `agent` view: the ten events of an agent loop, in the order of `@earendil-works/pi-agent-core`.

use serde::Serialize;

use super::Named;
use super::message::content;
pub use super::message::{Assistant, Content, Message, Usage, UsageCost};
use crate::payload::{ToolResult, ToolStatus};
use crate::{Entry, Json, Payload};

/// An event, with the entry that it came from.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Placed {
    #[serde(flatten)]
    pub event: Event,
    pub seq: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub invocation_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum Event {
    AgentStart,
    AgentEnd { messages: Vec<Message> },
    TurnStart,
    TurnEnd { message: Option<Message>, tool_results: Vec<Message> },
    MessageStart { message: Message },
    MessageUpdate { assistant_message_event: Delta },
    MessageEnd { message: Message },
    ToolExecutionStart { tool_call_id: String, tool_name: String, args: Json },
    ToolExecutionUpdate { tool_call_id: String, tool_name: String, args: Json, partial_result: Output },
    ToolExecutionEnd { tool_call_id: String, tool_name: String, result: Output, is_error: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Delta {
    TextDelta { delta: String },
    ThinkingDelta { delta: String },
}

/// What a tool gave, so far or in the end.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Output {
    pub content: Vec<Content>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminate: Option<bool>,
}

/// The events that `entry` makes.
pub fn of(entry: Entry, mut named: Named) -> impl Iterator<Item = Placed> {
    let (seq, invocation_id) = (entry.time.seq, entry.invocation_id.clone());
    events(entry, &mut named).into_iter().map(move |event| Placed { event, seq, invocation_id: invocation_id.clone() })
}

fn events(entry: Entry, named: &mut Named) -> Vec<Event> {
    let seq = entry.time.seq;
    let own = |entry, named: &mut Named| Message::of(entry, named).unwrap_or(Message::Omitted { seq });
    let event = match entry.payload {
        Payload::PathwayStart(_) => Event::AgentStart,
        Payload::TurnStart(_) => Event::TurnStart,
        Payload::UserMessage(_) => return whole(own(entry, named)).into(),
        Payload::Custom(ref custom) if custom.message == Some(true) => return whole(own(entry, named)).into(),
        // An agent that runs elsewhere may append its answers alone, with no `model:end` to name them.
        Payload::AgentMessage(_) if entry.invocation_id.is_none() => return whole(own(entry, named)).into(),
        Payload::ModelStart(start) if start.compaction != Some(true) => {
            let (provider, model, timestamp) = (start.provider, start.model, entry.time.ms);
            Event::MessageStart { message: Assistant { provider, model, timestamp, ..Assistant::default() }.into() }
        }
        Payload::MessageDelta(text) => {
            Event::MessageUpdate { assistant_message_event: Delta::TextDelta { delta: text.content } }
        }
        Payload::ThinkingDelta(text) => {
            Event::MessageUpdate { assistant_message_event: Delta::ThinkingDelta { delta: text.content } }
        }
        Payload::ModelEnd(ref end) if end.compaction != Some(true) => Event::MessageEnd { message: own(entry, named) },
        Payload::ToolCall(call) => {
            Event::ToolExecutionStart { tool_call_id: call.call_id, tool_name: call.tool, args: call.arguments }
        }
        Payload::ToolUpdate(update) => Event::ToolExecutionUpdate {
            tool_call_id: update.call_id,
            tool_name: update.tool,
            args: match update.call.and_then(|seq| named.take(seq)).map(|call| call.payload) {
                Some(Payload::ToolCall(call)) => call.arguments,
                _ => Json::default(),
            },
            partial_result: Output { content: content(update.content, None), details: update.details, terminate: None },
        },
        Payload::ToolResult(ref result) => {
            let (end, announced) = (execution_end(result.clone()), result.messages.clone());
            named.supply(entry);
            return [end].into_iter().chain(messages(announced, named).into_iter().flat_map(whole)).collect();
        }
        Payload::TurnEnd(end) => Event::TurnEnd {
            message: end.message.map(|seq| Message::at(seq, named)),
            tool_results: messages(end.results, named),
        },
        Payload::PathwayComplete(ending) => Event::AgentEnd { messages: messages(ending.messages, named) },
        Payload::PathwayError(ending) => Event::AgentEnd { messages: messages(ending.messages, named) },
        // One that was withdrawn from the queue had no start.
        Payload::PathwayAbort(ending) if ending.messages.is_some() => {
            Event::AgentEnd { messages: messages(ending.messages, named) }
        }
        _ => return Vec::new(),
    };
    vec![event]
}

fn whole(message: Message) -> [Event; 2] {
    [Event::MessageStart { message: message.clone() }, Event::MessageEnd { message }]
}

fn messages(seqs: Option<Vec<u64>>, named: &mut Named) -> Vec<Message> {
    seqs.into_iter().flatten().map(|seq| Message::at(seq, named)).collect()
}

fn execution_end(result: ToolResult) -> Event {
    let ToolResult { call_id, tool, content: text, status, attachments, details, terminate, .. } = result;
    Event::ToolExecutionEnd {
        tool_call_id: call_id,
        tool_name: tool,
        result: Output { content: content(text, attachments), details, terminate },
        is_error: status != ToolStatus::Completed,
    }
}
