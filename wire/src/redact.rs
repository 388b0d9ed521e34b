//! An entry as an end user may see it: the conversation, without reasoning, commands or costs.
//!
//! Types and fields are listed to be kept, so whatever is added later stays hidden until it is listed here. Redacting
//! twice gives the same as once.

use crate::payload::*;
use crate::{Entry, Json, NewEntry, Payload};

/// The real cause may quote a command, a provider or a sum of money.
const FAILED: &str = "the agent failed";

/// Builds a payload from the named fields of another, and defaults for the rest.
macro_rules! keep {
    ($shape:ident from $from:ident: $($field:ident),* $(; $($set:ident = $value:expr),*)?) => {
        Payload::$shape($shape { $($field: $from.$field,)* $($($set: $value,)*)? ..Default::default() })
    };
}

impl NewEntry {
    /// `None` for an entry that is no part of the conversation.
    pub fn into_conversation(self) -> Option<Self> {
        Some(Self { payload: conversation(self.payload)?, billing: None, ..self })
    }
}

impl Entry {
    /// `None` for an entry that is no part of the conversation.
    pub fn into_conversation(self) -> Option<Self> {
        Some(Self { payload: conversation(self.payload)?, billing: None, ..self })
    }
}

fn conversation(payload: Payload) -> Option<Payload> {
    Some(match payload {
        Payload::UserMessage(_) | Payload::AgentMessage(_) | Payload::MessageDelta(_) => payload,
        Payload::InputWithdrawn(_) | Payload::ContextReset(_) | Payload::TurnStart(_) => payload,
        Payload::PathwayStart(_) => payload,
        // A child's prompt and result are a command's argument and value.
        Payload::SubagentStart(it) => keep!(SubagentStart from it: id, command_id, mode),
        Payload::SubagentComplete(it) => keep!(SubagentComplete from it: id, command_id, duration_ms),
        Payload::ThreadStart(it) => {
            keep!(ThreadStart from it: schema_version, agent_id, authenticated, agent_name, thread_name)
        }
        Payload::ThreadEnd(it) => keep!(ThreadEnd from it: reason),
        Payload::InputQueued(it) if it.custom.is_none() => {
            keep!(InputQueued from it: mode, content, attachments, pathway, joins)
        }
        Payload::TurnEnd(it) => keep!(TurnEnd from it: turn, message),
        Payload::ModelStart(it) => keep!(ModelStart from it: attempt, compaction),
        Payload::ModelEnd(it) => keep!(ModelEnd from it: attempt, stop_reason, message, compaction),
        Payload::EngineRetry(it) => keep!(EngineRetry from it: attempt, max_attempts, delay_ms, discards),
        Payload::PathwayComplete(it) => {
            keep!(PathwayComplete from it: pathway, invocation_id, duration_ms, messages, answer, result)
        }
        Payload::PathwayAbort(it) => keep!(PathwayAbort from it: pathway, invocation_id, reason, messages),
        Payload::PathwayError(it) => {
            keep!(PathwayError from it: pathway, invocation_id, messages; error = FAILED.into())
        }
        Payload::SubagentError(it) => keep!(SubagentError from it: id, command_id; error = FAILED.into()),
        Payload::SubagentEntry(it) => {
            // Each level is a level of JSON, so the limit on its depth bounds this recursion.
            let entry = it.entry.decode::<Entry>().ok()?.into_conversation()?;
            if matches!(entry.payload, Payload::UserMessage(_) | Payload::InputQueued(_)) {
                return None;
            }
            Payload::SubagentEntry(SubagentEntry { entry: Json::of(&entry).ok()?, ..it })
        }
        Payload::AgentError(error) => Payload::AgentError(match error {
            AgentError::Auth { .. } | AgentError::Rate { .. } | AgentError::MiddlewareRejected { .. } => error,
            AgentError::Balance { top_up_url, .. } => {
                AgentError::Balance { message: "the budget is spent".into(), top_up_url }
            }
            AgentError::Engine { .. } => AgentError::Engine { message: FAILED.into(), code: None, engine: None },
            _ => return None,
        }),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::{Batch, Filter, NewEntry, Run};

    fn seen(entries: &[Value]) -> Vec<Value> {
        let entries: Vec<NewEntry> = serde_json::from_str(&json!(entries).to_string()).unwrap();
        let filter = Filter { conversation_only: true, ..Filter::default() };
        let runs = filter.apply(&Run { first: 1, batch: Batch::encode(&entries, 5).unwrap() });
        assert_eq!(runs.iter().flat_map(|run| filter.apply(run)).collect::<Vec<_>>(), runs);
        runs.iter().flat_map(|run| run.entries("t")).map(|entry| json!(entry.unwrap())).collect()
    }

    fn in_subagent(mut entry: Value) -> Value {
        (entry["id"], entry["threadId"], entry["time"]) = (json!("e"), json!("child"), json!({"ms": 1, "seq": 1}));
        json!({"type": "subagent:entry", "payload": {"id": "s", "commandId": "c", "entry": entry}})
    }

    #[test]
    fn reasoning_commands_and_costs_are_hidden_at_any_depth() {
        let billing = json!({
            "provider": "SECRET", "model": "m", "durationMs": 1,
            "tokens": {"in": 1, "out": 1, "total": 2}, "cost": {"in": 1.0, "out": 1.0, "total": 2.0},
        });
        let total = json!({"tokens": billing["tokens"], "cost": billing["cost"], "calls": 1});
        let call = json!({"callId": "c", "tool": "shell", "arguments": {"code": "SECRET"}});
        let mut entries = vec![
            json!({"type": "axon:agent:thinking:delta", "payload": {"content": "SECRET"}}),
            json!({"type": "axon:agent:message", "payload": {"content": "hello"}, "billing": billing}),
            json!({"type": "tool:call", "payload": call}),
            json!({"type": "model:end", "payload": {"attempt": 1, "stopReason": "toolUse", "calls": [call], "blocks": "SECRET"}}),
            json!({"type": "pathway:error", "payload": {"pathway": "p", "invocationId": "i", "error": "SECRET"}}),
            json!({"type": "subagent:start", "payload": {"id": "s", "commandId": "c", "prompt": "SECRET", "mode": "stream"}}),
            json!({"type": "subagent:complete", "payload": {"id": "s", "commandId": "c", "durationMs": 1, "text": "SECRET", "billing": total}}),
            json!({"type": "subagent:error", "payload": {"id": "s", "commandId": "c", "error": "SECRET", "billing": total}}),
            in_subagent(json!({"type": "user:message", "payload": {"content": "SECRET"}})),
        ];
        for _ in 0..3 {
            let seen = seen(&entries);
            assert_eq!(seen.iter().map(|entry| &entry["time"]["seq"]).collect::<Vec<_>>(), [2, 4, 5, 6, 7, 8]);
            let text = json!(seen).to_string();
            assert!(text.contains("hello") && !text.contains("SECRET") && !text.contains("cost"), "{text}");
            entries = entries.into_iter().map(in_subagent).collect();
        }
    }
}
