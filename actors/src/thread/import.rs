//! Adding a conversation that took place elsewhere. It is logged as an invocation that calls no model.

use std::collections::HashSet;

use fascicle_engine::{Message, StopReason};
use fascicle_wire::api::{Accepted, SendMessage};
use fascicle_wire::payload::{
    ContextReset, Custom, InputQueued, Mode, ModelStart, PathwayStart, ToolStatus, UserMessage,
};
use fascicle_wire::{Fault, Payload};

use super::conversation::text_and_attachments;
use super::input::input_bytes;
use super::{AttemptEnd, Core, Thread};
use crate::{ContextMessage, Ending, Revision, ToolOutput, random_id};

const PATHWAY: &str = "import";

impl Revision {
    /// Sends the last of `messages`, and imports the others. `None` unless the last is the user's.
    pub fn answering(messages: &[Message]) -> Option<Self> {
        let [earlier @ .., Message::User { content }] = messages else { return None };
        let (content, attachments) = text_and_attachments(content);
        let message = SendMessage { content, attachments, ..SendMessage::default() };
        Some(Self { import: earlier.iter().cloned().map(Into::into).collect(), message, ..Self::default() })
    }
}

impl Thread {
    /// Everything is checked before anything is staged, so a refusal changes nothing.
    pub(super) fn revise(&self, core: &mut Core, revision: Revision) -> Result<Accepted, Fault> {
        let Revision { forget_from, import, message, overrides, client } = revision;
        let mut input = InputQueued { overrides, client, ..self.admit(core, message)? };
        self.check_size("the message", input_bytes(&input))?;
        self.check_import(&import)?;
        if forget_from.is_some() || !import.is_empty() {
            self.between_runs(core, "change the conversation")?;
            // No other mode can be refused.
            input.mode = Mode::Queue;
        }
        if let Some(from) = forget_from {
            core.log(None, Payload::ContextReset(ContextReset { through: core.writer.head(), from: Some(from) }));
        }
        if !import.is_empty() {
            self.import(core, import)?;
        }
        self.queue(core, input)
    }

    fn check_import(&self, messages: &[ContextMessage]) -> Result<(), Fault> {
        check_pairs(messages)?;
        messages.iter().try_for_each(|message| {
            self.check_size("a message", serde_json::to_vec(message).map_err(Fault::bad_request)?.len())
        })
    }

    pub(super) fn import(&self, core: &mut Core, messages: Vec<ContextMessage>) -> Result<(), Fault> {
        self.check_import(&messages)?;
        let id = random_id();
        let start = PathwayStart { pathway: PATHWAY.into(), invocation_id: id.clone(), ..PathwayStart::default() };
        core.log(Some(&id), Payload::PathwayStart(start));
        let mut steps = core.steps(&id).expect("it has just started");
        for message in messages {
            let message = match message {
                ContextMessage::Model(message) => message,
                ContextMessage::Custom(custom) => {
                    steps.log(Payload::Custom(Custom { message: Some(true), input: None, ..Custom::clone(&custom) }));
                    continue;
                }
            };
            match &*message {
                Message::User { content } => {
                    let (content, attachments) = text_and_attachments(content);
                    steps.log(Payload::UserMessage(UserMessage { content, attachments, ..UserMessage::default() }));
                }
                Message::Assistant(answer) => {
                    steps.log(Payload::ModelStart(ModelStart { attempt: 1, ..ModelStart::default() }));
                    steps.set_draft(answer);
                    let reason = if answer.calls.is_empty() { StopReason::Stop } else { StopReason::ToolUse };
                    steps.end_attempt(AttemptEnd::answered(reason, answer, None));
                }
                Message::ToolResult(result) => {
                    let index = steps.open().turn.calls.iter().position(|call| call.asked.call_id == result.call_id);
                    let (content, attachments) = text_and_attachments(&result.content);
                    let output = ToolOutput { attachments: attachments.unwrap_or_default(), ..content.into() };
                    let status = if result.is_error { ToolStatus::Failed } else { ToolStatus::Completed };
                    steps.finish_call(index.expect("the pairs were checked"), output, status, false);
                }
            }
        }
        core.end(&id, Ending::Complete { result: None });
        Ok(())
    }
}

/// Providers refuse a history in which a call lacks its result, or the reverse.
fn check_pairs(messages: &[ContextMessage]) -> Result<(), Fault> {
    let mut waiting = HashSet::new();
    for (index, message) in messages.iter().enumerate() {
        let message = if let ContextMessage::Model(message) = message { Some(&**message) } else { None };
        let problem = match message {
            Some(Message::ToolResult(result)) if waiting.remove(&result.call_id) => continue,
            Some(Message::ToolResult(_)) => "it is the result of no call in the answer before it",
            _ if !waiting.is_empty() => "the calls before it lack results",
            Some(Message::Assistant(answer)) if !answer.calls.iter().all(|call| waiting.insert(&call.id)) => {
                "two of its calls have the same id"
            }
            _ => continue,
        };
        return Err(Fault::bad_request(format_args!("message {index}: {problem}")));
    }
    if waiting.is_empty() { Ok(()) } else { Err(Fault::bad_request("the last calls lack results")) }
}
