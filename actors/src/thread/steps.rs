//! The entries of an invocation's turns. Each step is staged whole, so a log never shows half of one.

use std::collections::HashSet;

use fascicle_engine::{Assistant, Bill, StopReason, Usage, estimate_text};
use fascicle_wire::payload::{
    AgentMessage, Billing, Custom, InputQueued, Mode, ModelEnd, QueueMode, RequestedCall, ThreadSettings, ToolCall,
    ToolResult, ToolStatus, TurnEnd, TurnStart, UserMessage,
};
use fascicle_wire::{Json, Kind, NewEntry, Payload};

use super::Core;
use super::conversation::Conversation;
use super::state::{ABORTED, FAILED, Open, Queued};
use super::writer::Delta;
use crate::billing::billing;
use crate::journal::now_ms;
use crate::{Definition, Ending, LoopOptions, ToolOutput};

/// An open invocation, under its thread's lock.
pub(crate) struct Steps<'a> {
    core: &'a mut Core,
    id: &'a str,
    at: usize,
}

/// How a model call ended.
#[derive(Default)]
pub(crate) struct AttemptEnd {
    pub stop_reason: &'static str,
    pub error: Option<String>,
    /// Another attempt follows, so this one's text is discarded rather than kept as an interrupted message.
    pub is_retried: bool,
    pub is_unreachable: bool,
    pub calls: Vec<RequestedCall>,
    pub blocks: Option<Json>,
    pub billing: Option<Billing>,
}

impl AttemptEnd {
    pub fn answered(reason: StopReason, answer: &Assistant, billing: Option<Billing>) -> Self {
        let mut ids = HashSet::new();
        let calls = answer.calls.iter().enumerate().map(|(index, call)| {
            let mut call_id = call.id.clone();
            // Results find their calls by id, and an engine of the user's own may repeat one.
            while call_id.is_empty() || !ids.insert(call_id.clone()) {
                call_id = format!("{call_id}_{index}");
            }
            let (arguments, fault) = match Json::parse(&call.arguments) {
                Ok(arguments) => (arguments, call.fault.clone()),
                Err(fault) => {
                    (Json::parse("{}").expect("it is JSON"), Some(format!("The arguments are not usable: {fault}")))
                }
            };
            RequestedCall { call_id, tool: call.name.clone(), arguments, fault }
        });
        let blocks = answer.opaque.as_ref().and_then(|opaque| Json::of(opaque).ok());
        Self { stop_reason: reason.as_str(), calls: calls.collect(), blocks, billing, ..Self::default() }
    }
}

/// The id that the deltas of the attempt at `seq` share with their final entry.
fn delta_id(kind: Kind, seq: u64) -> String {
    format!("{}{seq}", if kind == Kind::ThinkingDelta { 't' } else { 'm' })
}

impl Core {
    /// `None` once the invocation has ended.
    pub(crate) fn steps<'a>(&'a mut self, id: &'a str) -> Option<Steps<'a>> {
        let at = self.state.open.iter().position(|open| open.start.invocation_id == id)?;
        Some(Steps { core: self, id, at })
    }
}

impl Steps<'_> {
    pub fn open(&self) -> &Open {
        &self.core.state.open[self.at]
    }

    pub fn conversation(&self) -> &Conversation {
        self.core.state.conversation_of(self.open())
    }

    pub fn settings(&self) -> &ThreadSettings {
        &self.core.state.settings
    }

    pub fn log(&mut self, payload: Payload) -> u64 {
        self.core.log(Some(self.id), payload)
    }

    pub fn is_behind(&self) -> bool {
        self.core.writer.is_behind()
    }

    /// Whether the conversation, as it stands, needs the model.
    fn awaits_model(&self) -> bool {
        let open = self.open();
        if open.turn.number == 0 {
            open.prompt.is_some() || self.conversation().awaits_answer()
        } else {
            open.turn.goes_on()
        }
    }

    pub fn has_another_turn(&self) -> bool {
        let is_queued = |mode| self.core.state.joining(self.id, mode).next().is_some();
        self.awaits_model() || is_queued(Mode::Steer) || is_queued(Mode::FollowUp)
    }

    pub fn queue_follow_up(&mut self, input: InputQueued) {
        // If this invocation fails before it has read the message, the one that takes it has the same payer.
        let account = self.core.state.open[0].account.clone();
        self.log(Payload::InputQueued(InputQueued { mode: Mode::FollowUp, joins: Some(true), account, ..input }));
    }

    /// Takes the prompt, then steering, and follow-ups only if the loop would otherwise stop.
    pub fn begin_turn(&mut self, options: &LoopOptions) {
        let take = |mode, how| {
            let count = if how == QueueMode::All { usize::MAX } else { 1 };
            self.core.state.joining(self.id, mode).take(count).cloned()
        };
        let mut entering: Vec<Queued> = self.open().prompt.iter().cloned().collect();
        entering.extend(take(Mode::Steer, options.steering_mode));
        if entering.is_empty() && !self.awaits_model() {
            entering.extend(take(Mode::FollowUp, options.follow_up_mode));
        }
        self.log(Payload::TurnStart(TurnStart { turn: self.open().turn.number + 1 }));
        for Queued { seq, input, .. } in entering {
            let InputQueued { content, attachments, custom, mode, joins, .. } = input;
            self.log(match custom {
                Some(custom) => Payload::Custom(Custom { message: Some(true), input: Some(seq), ..custom }),
                None => Payload::UserMessage(UserMessage {
                    content,
                    attachments,
                    input: Some(seq),
                    mode: joins.map(|_| mode),
                }),
            });
        }
    }

    pub fn end_turn(&mut self) {
        let turn = &self.open().turn;
        let results: Vec<_> = turn.results().collect();
        let end =
            TurnEnd { turn: turn.number, message: turn.message, results: (!results.is_empty()).then_some(results) };
        self.log(Payload::TurnEnd(end));
    }

    /// The ids for the deltas of the attempt that has just started: text, then thinking.
    pub fn delta_ids(&self) -> [String; 2] {
        let seq = self.open().turn.attempt.as_ref().map_or(0, |attempt| attempt.seq);
        [Kind::MessageDelta, Kind::ThinkingDelta].map(|kind| delta_id(kind, seq))
    }

    pub fn delta(&mut self, kind: Kind, id: &str, text: &str) {
        if let Some(attempt) = &mut self.core.state.open[self.at].turn.attempt {
            if kind == Kind::ThinkingDelta { &mut attempt.thinking } else { &mut attempt.text }.push_str(text);
            self.core.writer.push_delta(Delta { kind, id, invocation: self.id, text }, now_ms);
        }
    }

    /// For an answer that did not stream.
    pub(super) fn set_draft(&mut self, answer: &Assistant) {
        if let Some(attempt) = &mut self.core.state.open[self.at].turn.attempt {
            (attempt.text, attempt.thinking) = (answer.text.clone(), answer.thinking.clone());
        }
    }

    /// Writes the attempt's final entries. It gives the ids of the deltas that get none, for a retry to discard.
    pub fn end_attempt(&mut self, end: AttemptEnd) -> Vec<String> {
        let Some(attempt) = &self.open().turn.attempt else { return Vec::new() };
        let AttemptEnd { stop_reason, error, is_retried, is_unreachable, calls, blocks, billing } = end;
        let mut billing = billing.map(Box::new);
        let [text_id, thinking_id] = self.delta_ids();
        let (text, thinking) = (attempt.text.clone(), attempt.thinking.clone());
        let mut end = ModelEnd {
            attempt: attempt.start.attempt,
            stop_reason: stop_reason.into(),
            compaction: attempt.start.compaction,
            calls: Some(calls).filter(|calls| !calls.is_empty()),
            blocks,
            error,
            unreachable: is_unreachable.then_some(true),
            ..ModelEnd::default()
        };
        let is_whole = ![ABORTED, FAILED].contains(&stop_reason);
        let entry = |payload| NewEntry::new(payload).in_invocation(self.id);
        let mut discards = Vec::new();
        if is_retried {
            discards.extend(
                [(thinking, thinking_id), (text, text_id)]
                    .into_iter()
                    .filter(|(text, _)| !text.is_empty())
                    .map(|(_, id)| id),
            );
        } else if end.compaction.is_none() {
            if !thinking.is_empty() {
                end.thinking = Some(self.core.stage(entry(Payload::Thinking(thinking.into())).with_id(thinking_id)));
            }
            if !text.is_empty() || (is_whole && end.calls.is_none()) {
                let message =
                    AgentMessage { content: text, attachments: None, interrupted: (!is_whole).then_some(true) };
                let message = entry(Payload::AgentMessage(message)).with_id(text_id);
                end.message = Some(self.core.stage(NewEntry { billing: billing.take(), ..message }));
            }
        }
        self.core.stage(NewEntry { billing, ..entry(Payload::ModelEnd(end)) });
        discards
    }

    /// The bill of an attempt whose stream was lost, with its usage, to a crash.
    pub fn estimate_attempt(&self, agent: Option<&Definition>) -> Option<Billing> {
        let attempt = self.open().turn.attempt.as_ref()?;
        let usage = Usage {
            input: self.conversation().tokens,
            output: estimate_text(&attempt.text),
            reasoning: estimate_text(&attempt.thinking),
            estimated: true,
            ..Usage::default()
        };
        let (provider, model) = (attempt.start.provider.clone()?, attempt.start.model.clone()?);
        let cost = agent.and_then(|agent| agent.engines.get(&agent.engine)?.cost(&model, &usage));
        Some(billing(Bill { provider, model, usage, cost }, now_ms().saturating_sub(attempt.started_ms)))
    }

    /// Records the intent to run a call. A call that is run again after a crash has its `tool:call` already.
    pub fn start_call(&mut self, index: usize) {
        let call = &self.open().turn.calls[index];
        if call.started.is_none() {
            let RequestedCall { call_id, tool, arguments, .. } = call.asked.clone();
            self.log(Payload::ToolCall(ToolCall { call_id, tool, arguments }));
        }
    }

    pub fn finish_call(&mut self, index: usize, output: ToolOutput, status: ToolStatus, is_sequential: bool) {
        self.start_call(index);
        let (turn, seq) = (&self.open().turn, self.core.writer.head() + 1);
        let seqs = turn
            .calls
            .iter()
            .enumerate()
            .map(|(at, call)| if at == index { Some(seq) } else { Some(call.result.as_ref()?.seq) });
        let in_order: Vec<_> = seqs.map_while(|seq| seq).collect();
        let enters = is_sequential || in_order.len() == turn.calls.len();
        let RequestedCall { call_id, tool, .. } = &turn.calls[index].asked;
        let result = ToolResult {
            call_id: call_id.clone(),
            tool: tool.clone(),
            content: output.content,
            status,
            attachments: Some(output.attachments).filter(|attachments| !attachments.is_empty()),
            details: output.details,
            terminate: output.terminate.then_some(true),
            messages: enters.then(|| in_order.into_iter().skip(turn.announced).collect()),
        };
        self.log(Payload::ToolResult(result));
    }

    /// Gives a call that an earlier actor had started its result.
    pub fn finish_lost_call(&mut self, index: usize, is_sequential: bool) {
        let text =
            "The node stopped while this call ran. It may or may not have taken effect: check before repeating it.";
        self.finish_call(index, text.into(), ToolStatus::Unknown, is_sequential);
    }

    /// Leaves nothing of the turn pending.
    pub(super) fn close_turn(&mut self, ending: &Ending, agent: Option<&Definition>) {
        let error =
            if let Ending::Error(error) = ending { Some(crate::clip(error.message().to_owned(), 1024)) } else { None };
        let stop_reason = if error.is_some() { FAILED } else { ABORTED };
        let billing = self.estimate_attempt(agent);
        self.end_attempt(AttemptEnd { stop_reason, error, billing, ..AttemptEnd::default() });
        for index in 0..self.open().turn.calls.len() {
            match &self.open().turn.calls[index] {
                call if call.result.is_some() => {}
                call if call.lost => self.finish_lost_call(index, false),
                call => {
                    let text = if call.started.is_some() {
                        "The call was cancelled while it ran."
                    } else {
                        "The call was cancelled before it started."
                    };
                    self.finish_call(index, text.into(), ToolStatus::Cancelled, false);
                }
            }
        }
        if self.open().turn.is_open {
            self.end_turn();
        }
    }
}
