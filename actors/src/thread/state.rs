//! A thread's state, as a fold over its entries. Writing an entry and replaying it take the same path, so what a new
//! owner rebuilds is what the old one had.

use std::collections::VecDeque;
use std::sync::Arc;

use fascicle_engine::{Assistant, ErrorKind, Message, ToolCall, ToolResult};
use fascicle_wire::payload::{
    self, AgentError, Billing, InputQueued, Mode, ModelEnd, PathwayStart, RequestedCall, ThreadSettings, ToolStatus,
};
use fascicle_wire::{NewEntry, Payload};

use super::conversation::{Conversation, Item, parts};
use crate::ContextMessage;
use crate::billing::Tally;

/// The stop reasons of an attempt that did not finish.
pub(crate) const ABORTED: &str = "aborted";
pub(crate) const FAILED: &str = "error";

#[derive(Default)]
pub(crate) struct State {
    pub settings: ThreadSettings,
    pub billing: Tally,
    pub last_error: Option<String>,
    pub queue: VecDeque<Queued>,
    /// The invocations that have started and not ended. The first is the parent of the others.
    pub open: Vec<Open>,
    pub conversation: Conversation,
}

/// A message that was accepted and has not entered the conversation.
#[derive(Clone)]
pub(crate) struct Queued {
    pub seq: u64,
    pub invocation: Option<String>,
    pub input: InputQueued,
}

impl Queued {
    pub fn joins(&self) -> bool {
        self.input.joins == Some(true)
    }
}

pub(crate) struct Open {
    pub start: PathwayStart,
    pub started_ms: u64,
    /// The `seq` at which it, or its outermost parent, started.
    origin: u64,
    /// Its own message, until that enters the conversation.
    pub prompt: Option<Queued>,
    pub max_cost_usd: Option<f64>,
    pub account: Option<String>,
    pub overrides: Option<Box<payload::Overrides>>,
    pub policy: Option<fascicle_wire::Json>,
    /// Used in place of the thread's.
    isolated: Option<Conversation>,
    /// The log shows that it was being cancelled.
    pub interrupted: bool,
    pub turn: Turn,
    pub messages: Vec<u64>,
    /// The `seq` and text of its last `axon:agent:message`.
    pub answer: Option<(u64, String)>,
    pub billing: Tally,
}

/// An invocation's latest turn.
#[derive(Default)]
pub(crate) struct Turn {
    pub number: u32,
    pub is_open: bool,
    pub attempts: u32,
    pub attempt: Option<Attempt>,
    /// The `model:end` of its last attempt, unless that was retried.
    pub message: Option<u64>,
    pub is_answered: bool,
    /// The model's message, until all its calls have results.
    asking: Option<Message>,
    pub calls: Vec<Call>,
    /// How many of the results have been named as messages.
    pub announced: usize,
}

/// A model call in progress.
pub(crate) struct Attempt {
    pub seq: u64,
    pub start: payload::ModelStart,
    pub started_ms: u64,
    pub text: String,
    pub thinking: String,
}

pub(crate) struct Call {
    pub asked: RequestedCall,
    /// The `seq` of its `tool:call`.
    pub started: Option<u64>,
    /// It started under an earlier actor, and so may or may not have had its effect.
    pub lost: bool,
    pub result: Option<Finished>,
}

pub(crate) struct Finished {
    pub seq: u64,
    terminate: bool,
    message: ContextMessage,
}

impl Turn {
    /// Whether the model has results to read.
    pub fn goes_on(&self) -> bool {
        self.calls.iter().any(|call| call.result.as_ref().is_none_or(|result| !result.terminate))
    }

    /// Whether that call of the model's message at `message` still has no result.
    pub fn is_running(&self, message: u64, index: usize) -> bool {
        self.message == Some(message) && self.calls.get(index).is_some_and(|call| call.result.is_none())
    }

    pub fn results(&self) -> impl Iterator<Item = u64> {
        self.calls.iter().filter_map(|call| Some(call.result.as_ref()?.seq))
    }
}

impl State {
    pub fn is_held(&self) -> bool {
        self.settings.held == Some(true)
    }

    pub fn find(&self, invocation: &str) -> Option<&Open> {
        self.open.iter().find(|open| open.start.invocation_id == invocation)
    }

    pub fn conversation_of<'a>(&'a self, open: &'a Open) -> &'a Conversation {
        open.isolated.as_ref().unwrap_or(&self.conversation)
    }

    /// The message whose invocation starts next.
    pub fn next(&self) -> Option<&Queued> {
        let own = || self.queue.iter().filter(|queued| !queued.joins());
        own().find(|queued| queued.input.mode == Mode::Interrupt).or_else(|| own().next())
    }

    /// The steering or follow-ups that `invocation` may take, oldest first.
    pub fn joining<'a>(&'a self, invocation: &'a str, mode: Mode) -> impl Iterator<Item = &'a Queued> {
        let is_nested = self.find(invocation).is_some_and(|open| open.start.parent.is_some());
        let is_for_it = move |queued: &Queued| queued.invocation.as_ref().map_or(!is_nested, |id| id == invocation);
        self.queue.iter().filter(move |queued| queued.joins() && queued.input.mode == mode && is_for_it(queued))
    }

    /// The first `seq` from which a replay rebuilds the conversation and the queues.
    pub fn origin(&self) -> Option<u64> {
        self.conversation.origin().into_iter().chain(self.queue.front().map(|queued| queued.seq)).min()
    }

    pub fn apply(&mut self, seq: u64, ms: u64, entry: NewEntry) {
        let NewEntry { invocation_id: invocation, payload, billing, .. } = entry;
        if let Some(billing) = &billing {
            self.bill(invocation.as_deref(), |tally| tally.add(billing));
        }
        if let Payload::SubagentComplete(payload::SubagentComplete { billing: Some(spent), .. })
        | Payload::SubagentError(payload::SubagentError { billing: Some(spent), .. })
        | Payload::SubagentCost(payload::SubagentCost { billing: spent, .. }) = &payload
        {
            self.bill(invocation.as_deref(), |tally| tally.add_total(spent));
        }
        if let Payload::InputWithdrawn(payload::InputWithdrawn { input: Some(input), .. })
        | Payload::UserMessage(payload::UserMessage { input: Some(input), .. })
        | Payload::Custom(payload::Custom { input: Some(input), .. }) = &payload
        {
            self.dequeue(*input);
        }
        match payload {
            Payload::InputQueued(input) => {
                if let (Mode::Interrupt, Some(running)) = (input.mode, self.open.first_mut()) {
                    running.interrupted = true;
                }
                self.queue.push_back(Queued { seq, invocation, input });
            }
            Payload::PathwayStart(start) => self.start(seq, ms, start),
            Payload::ThreadSettings(changed) => self.change(changed),
            Payload::ContextReset(payload::ContextReset { from: Some(from), .. }) => {
                self.conversation.forget_from(from)
            }
            Payload::ContextReset(_) => (self.conversation, self.last_error) = Default::default(),
            Payload::AgentError(error) if invocation.is_none() => self.last_error = Some(error.message().to_owned()),
            payload => {
                // A replay can start inside an invocation whose messages have since been replaced.
                let Some(at) = self.open.iter().position(|open| Some(&open.start.invocation_id) == invocation.as_ref())
                else {
                    return;
                };
                if let (0, Payload::PathwayError(ending)) = (at, &payload) {
                    self.last_error = Some(ending.error.clone());
                }
                if payload.kind().is_ending() {
                    self.open.remove(at);
                } else {
                    self.open[at].apply(seq, ms, payload, billing.as_deref(), &mut self.conversation);
                }
            }
        }
    }

    fn dequeue(&mut self, seq: u64) -> Option<Queued> {
        match self.queue.binary_search_by_key(&seq, |queued| queued.seq) {
            Ok(at) => self.queue.remove(at),
            Err(_) => self.open.iter_mut().find_map(|open| open.prompt.take_if(|prompt| prompt.seq == seq)),
        }
    }

    fn start(&mut self, seq: u64, started_ms: u64, start: PathwayStart) {
        if start.parent.is_none() {
            self.last_error = None;
        }
        let prompt = start.input.and_then(|input| self.dequeue(input));
        let open = Open {
            started_ms,
            origin: self.open.first().map_or(seq, |outermost| outermost.origin),
            policy: prompt.as_ref().and_then(|prompt| prompt.input.policy.clone()),
            max_cost_usd: prompt.as_ref().and_then(|prompt| prompt.input.max_cost_usd),
            account: prompt.as_ref().and_then(|prompt| prompt.input.account.clone()),
            overrides: prompt.as_ref().and_then(|prompt| prompt.input.overrides.clone()),
            prompt,
            isolated: (start.isolated == Some(true)).then(Conversation::default),
            interrupted: false,
            turn: Turn::default(),
            messages: Vec::new(),
            answer: None,
            billing: Tally::default(),
            start,
        };
        self.open.push(open);
    }

    fn bill(&mut self, invocation: Option<&str>, add: impl Fn(&mut Tally)) {
        add(&mut self.billing);
        // A parent stands before its children.
        let mut payer = invocation;
        for open in self.open.iter_mut().rev() {
            if payer == Some(&open.start.invocation_id) {
                add(&mut open.billing);
                payer = open.start.parent.as_deref();
            }
        }
    }

    fn change(&mut self, changed: ThreadSettings) {
        let old = std::mem::take(&mut self.settings);
        self.settings = ThreadSettings {
            held: changed.held.or(old.held),
            system_prompt: changed.system_prompt.or(old.system_prompt),
            // A model's name means nothing to another engine.
            model: changed.model.or(old.model.filter(|_| changed.engine.is_none())),
            engine: changed.engine.or(old.engine),
            thinking_level: changed.thinking_level.or(old.thinking_level),
            tools: changed.tools.or(old.tools),
            tool_execution: changed.tool_execution.or(old.tool_execution),
            steering_mode: changed.steering_mode.or(old.steering_mode),
            follow_up_mode: changed.follow_up_mode.or(old.follow_up_mode),
        };
    }
}

impl Open {
    fn apply(&mut self, seq: u64, ms: u64, payload: Payload, billing: Option<&Billing>, shared: &mut Conversation) {
        let (turn, conversation) = (&mut self.turn, self.isolated.as_mut().unwrap_or(shared));
        let mut entering: Vec<ContextMessage> = Vec::new();
        match payload {
            Payload::TurnStart(start) => *turn = Turn { number: start.turn, is_open: true, ..Turn::default() },
            Payload::TurnEnd(_) => turn.is_open = false,
            Payload::UserMessage(message) => {
                // Not on a `continue`, which tries the same request again.
                if std::mem::take(&mut conversation.was_refused) {
                    conversation.drop_unanswered_attachments();
                }
                self.messages.push(seq);
                entering.push(Message::User { content: parts(message.content, message.attachments) }.into());
            }
            Payload::Custom(custom) if custom.message == Some(true) => {
                self.messages.push(seq);
                entering.push(ContextMessage::Custom(Arc::new(custom)));
            }
            Payload::ModelStart(start) => {
                conversation.was_refused = false;
                if start.compaction.is_none() {
                    turn.attempts = start.attempt;
                }
                turn.attempt =
                    Some(Attempt { seq, start, started_ms: ms, text: String::new(), thinking: String::new() });
            }
            Payload::Thinking(thinking) => {
                if let Some(attempt) = &mut turn.attempt {
                    attempt.thinking = thinking.content;
                }
            }
            Payload::AgentMessage(message) => {
                if let Some(attempt) = &mut turn.attempt {
                    attempt.text.clone_from(&message.content);
                }
                self.answer = Some((seq, message.content));
            }
            Payload::ModelEnd(end) => {
                self.interrupted |= end.stop_reason == ABORTED;
                if let Some(attempt) = turn.attempt.take().filter(|_| end.compaction.is_none()) {
                    self.messages.push(seq);
                    entering.extend(turn.answer(seq, attempt, end).map(Into::into));
                }
            }
            Payload::EngineRetry(_) if turn.message.take().is_some() => drop(self.messages.pop()),
            Payload::ToolCall(started) => {
                turn.calls
                    .iter_mut()
                    .filter(|call| call.asked.call_id == started.call_id)
                    .for_each(|call| call.started = Some(seq));
            }
            Payload::ToolResult(result) => {
                self.interrupted |= result.status == ToolStatus::Cancelled;
                self.messages.extend(result.messages.iter().flatten());
                entering = turn.finish(seq, result);
            }
            Payload::ContextCompacted(compacted) => {
                conversation.compact(compacted.through, self.origin, &compacted.summary)
            }
            Payload::AgentError(AgentError::Engine { code: Some(code), .. }) => {
                conversation.was_refused = code == ErrorKind::BadRequest.as_str();
            }
            _ => {}
        }
        let is_counted = |billing: &&Billing| billing.estimated.is_none() && billing.tokens.r#in > 0;
        if let Some(billing) =
            billing.filter(is_counted).filter(|_| turn.attempt.is_some() || turn.message == Some(seq))
        {
            conversation.tokens = billing.tokens.r#in;
        }
        for message in entering {
            conversation.push(Item { seq, origin: self.origin, message });
        }
    }
}

impl Turn {
    /// Gives the model's message if it enters the conversation now.
    fn answer(&mut self, seq: u64, attempt: Attempt, end: ModelEnd) -> Option<Message> {
        self.message = Some(seq);
        self.is_answered = ![ABORTED, FAILED].contains(&&*end.stop_reason);
        let asked = end.calls.unwrap_or_default();
        // Providers refuse an empty message.
        let is_kept = end.stop_reason != FAILED && !(attempt.text.is_empty() && asked.is_empty());
        let call = |asked: &RequestedCall| ToolCall {
            fault: asked.fault.clone(),
            ..ToolCall::new(&asked.call_id, &asked.tool, asked.arguments.as_str())
        };
        let message = Message::Assistant(Assistant {
            text: attempt.text,
            thinking: attempt.thinking,
            calls: asked.iter().map(call).collect(),
            opaque: end.blocks.and_then(|blocks| blocks.decode().ok()),
        });
        self.calls = asked.into_iter().map(|asked| Call { asked, started: None, lost: false, result: None }).collect();
        self.announced = 0;
        self.asking = is_kept.then_some(message);
        self.asking.take_if(|_| self.calls.is_empty())
    }

    /// Gives the model's message and all its results, once this was the last of them.
    fn finish(&mut self, seq: u64, result: payload::ToolResult) -> Vec<ContextMessage> {
        let payload::ToolResult { call_id, tool, content, status, attachments, terminate, messages, .. } = result;
        self.announced += messages.map_or(0, |messages| messages.len());
        if let Some(call) = self.calls.iter_mut().find(|call| call.asked.call_id == call_id) {
            let (content, is_error) = (parts(content, attachments), status != ToolStatus::Completed);
            let message = Message::ToolResult(ToolResult { call_id, tool, content, is_error }).into();
            call.result = Some(Finished { seq, terminate: terminate == Some(true), message });
        }
        let Some(asking) = self.asking.take_if(|_| self.calls.iter().all(|call| call.result.is_some())) else {
            return Vec::new();
        };
        let results = self.calls.iter().filter_map(|call| Some(call.result.as_ref()?.message.clone()));
        [asking.into()].into_iter().chain(results).collect()
    }
}
