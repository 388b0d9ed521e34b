//! An engine that follows a script, for tests and examples.
//!
//! ```
//! use fascicle_engine::scripted::{Scripted, calls, fails, says};
//!
//! let model = Scripted::new([fails(503), calls(["slow", "fast"]), says("Half an ans").then_hangs()]);
//! ```

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::future::ready;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;

use crate::{
    Cost, Engine, EngineError, Event, EventStream, Finish, Opaque, Price, Request, StopReason, ToolCall, Usage,
};

/// Gives one [`Reply`] per request, then "ok" to every further one. Clones share the script and the record.
#[derive(Clone, Default)]
pub struct Scripted {
    script: Arc<Mutex<Script>>,
    streams: Arc<Mutex<usize>>,
    price: Option<Price>,
    context_window: Option<u64>,
}

#[derive(Default)]
struct Script {
    replies: VecDeque<Reply>,
    requests: Vec<Request>,
    calls: usize,
}

/// One scripted attempt.
#[derive(Clone, Default)]
pub struct Reply {
    steps: Vec<Step>,
    calls: Vec<ToolCall>,
    reason: Option<StopReason>,
    opaque: Option<Opaque>,
    end: End,
}

#[derive(Clone)]
enum Step {
    Yield(Event),
    Wait(Arc<Notify>),
}

#[derive(Clone, Default)]
enum End {
    #[default]
    Finish,
    Fail(EngineError),
    Hang,
}

/// Streams `text`, a word at a time.
pub fn says(text: &str) -> Reply {
    Reply::default().says(text)
}

/// Streams `text` as thinking, a word at a time.
pub fn thinks(text: &str) -> Reply {
    Reply::default().thinks(text)
}

/// Calls each tool with no arguments. A script's calls get the ids `call_1`, `call_2` and so on.
pub fn calls<'a>(tools: impl IntoIterator<Item = &'a str>) -> Reply {
    tools.into_iter().fold(Reply::default(), |reply, tool| reply.call(tool, serde_json::json!({})))
}

/// Calls one tool.
pub fn call(tool: &str, arguments: Value) -> Reply {
    Reply::default().call(tool, arguments)
}

/// Fails with an HTTP status, before connecting.
pub fn fails(status: u16) -> Reply {
    fails_with(EngineError::http(status, format!("scripted failure {status}")))
}

pub fn fails_with(error: EngineError) -> Reply {
    Reply::default().then_fails(error)
}

/// Connects, then says nothing until it is dropped.
pub fn hangs() -> Reply {
    Reply::default().then_hangs()
}

impl Reply {
    pub fn says(self, text: &str) -> Self {
        text.split_inclusive(' ').fold(self, |reply, word| reply.event(Event::Text(word.to_owned())))
    }

    pub fn thinks(self, text: &str) -> Self {
        text.split_inclusive(' ').fold(self, |reply, word| reply.event(Event::Thinking(word.to_owned())))
    }

    pub fn call(mut self, tool: &str, arguments: Value) -> Self {
        self.calls.push(ToolCall::new("", tool, arguments.to_string()));
        self
    }

    /// A call whose arguments the length limit cut off.
    pub fn cut_call(mut self, tool: &str) -> Self {
        self.calls
            .push(ToolCall { fault: Some("The arguments were cut off.".into()), ..ToolCall::new("", tool, "{}") });
        self.stops(StopReason::Length)
    }

    pub fn usage(self, usage: Usage) -> Self {
        self.event(Event::Usage(usage))
    }

    pub fn event(mut self, event: Event) -> Self {
        self.steps.push(Step::Yield(event));
        self
    }

    /// Pauses here until `gate.notify_one()`.
    pub fn waits(mut self, gate: &Arc<Notify>) -> Self {
        self.steps.push(Step::Wait(gate.clone()));
        self
    }

    pub fn stops(self, reason: StopReason) -> Self {
        Self { reason: Some(reason), ..self }
    }

    pub fn opaque(self, opaque: Opaque) -> Self {
        Self { opaque: Some(opaque), ..self }
    }

    pub fn then_fails(self, error: EngineError) -> Self {
        Self { end: End::Fail(error), ..self }
    }

    pub fn then_hangs(self) -> Self {
        Self { end: End::Hang, ..self }
    }

    fn play(self) -> EventStream {
        let refused = self.steps.is_empty() && matches!(self.end, End::Fail(_));
        let connected = (!refused).then_some(Step::Yield(Event::Connected));
        let steps = stream::iter(connected.into_iter().chain(self.steps)).filter_map(|step| async {
            match step {
                Step::Yield(event) => Some(Ok(event)),
                Step::Wait(gate) => {
                    gate.notified().await;
                    None
                }
            }
        });
        match self.end {
            End::Hang => steps.chain(stream::pending()).boxed(),
            End::Fail(error) => steps.chain(stream::once(ready(Err(error)))).boxed(),
            End::Finish => {
                let natural = if self.calls.is_empty() { StopReason::Stop } else { StopReason::ToolUse };
                let finish = Event::Finish(Finish { reason: self.reason.unwrap_or(natural), opaque: self.opaque });
                steps.chain(stream::iter(self.calls.into_iter().map(Event::ToolCall).chain([finish]).map(Ok))).boxed()
            }
        }
    }
}

impl Scripted {
    pub fn new(replies: impl IntoIterator<Item = Reply>) -> Self {
        let scripted = Self::default();
        scripted.script.lock().replies.extend(replies);
        scripted
    }

    pub fn with_price(self, price: Price) -> Self {
        Self { price: Some(price), ..self }
    }

    pub fn with_context_window(self, tokens: u64) -> Self {
        Self { context_window: Some(tokens), ..self }
    }

    /// Adds a reply to the end of the script.
    pub fn push(&self, reply: Reply) {
        self.script.lock().replies.push_back(reply);
    }

    /// Every request so far.
    pub fn requests(&self) -> Vec<Request> {
        self.script.lock().requests.clone()
    }

    /// Streams that have not been dropped yet.
    pub fn open_streams(&self) -> usize {
        *self.streams.lock()
    }
}

struct OpenStream(Arc<Mutex<usize>>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        *self.0.lock() -= 1;
    }
}

impl Engine for Scripted {
    fn provider(&self) -> &str {
        "scripted"
    }

    fn model(&self) -> &str {
        "scripted"
    }

    fn stream(&self, request: Request) -> EventStream {
        let mut script = self.script.lock();
        script.requests.push(request);
        let mut reply = script.replies.pop_front().unwrap_or_else(|| says("ok"));
        for call in &mut reply.calls {
            script.calls += 1;
            call.id = format!("call_{}", script.calls);
        }
        *self.streams.lock() += 1;
        let open = OpenStream(self.streams.clone());
        let hold_open = move |_: &_| {
            let _ = &open;
        };
        reply.play().inspect(hold_open).boxed()
    }

    fn context_window(&self, _model: &str) -> Option<u64> {
        self.context_window
    }

    fn cost(&self, _model: &str, usage: &Usage) -> Option<Cost> {
        self.price.map(|price| price.cost(usage))
    }
}
