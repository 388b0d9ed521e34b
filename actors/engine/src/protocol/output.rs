use std::collections::VecDeque;

use serde_json::Value;

use super::calls::{self, Draft};
use crate::{Event, Finish, Opaque, Request, StopReason, Usage};

/// What keeping a block or a call costs beside its content, so that empty ones count towards the limit too.
pub(super) const BLOCK_BYTES: usize = 2048;

/// Where a decoder puts what it reads.
#[derive(Default)]
pub(crate) struct Output {
    pub events: VecDeque<Event>,
    /// The model has produced something. Pings, comments and empty deltas do not set this.
    pub progressed: bool,
    pub answer_bytes: usize,
    pub finished: bool,
    pub request: Request,
    maker: String,
    model: String,
    usage: Usage,
}

impl Output {
    pub(crate) fn new(request: Request, maker: String, model: String) -> Self {
        Self { request, maker, model, ..Self::default() }
    }

    /// Notes that the answer has grown by `bytes`.
    pub(crate) fn progress(&mut self, bytes: usize) {
        self.progressed = true;
        self.answer_bytes += bytes;
    }

    /// As [`progress`](Self::progress), for a delta that may be empty.
    pub(super) fn grow(&mut self, delta: &str) {
        if !delta.is_empty() {
            self.progress(delta.len());
        }
    }

    pub(crate) fn text(&mut self, delta: String) {
        if !delta.is_empty() {
            self.progress(delta.len());
            self.events.push_back(Event::Text(delta));
        }
    }

    pub(crate) fn thinking(&mut self, delta: String) {
        if !delta.is_empty() {
            self.progress(delta.len());
            self.events.push_back(Event::Thinking(delta));
        }
    }

    pub(super) fn usage(&mut self, usage: Usage) {
        if usage != self.usage {
            self.usage = usage;
            self.events.push_back(Event::Usage(usage));
        }
    }

    pub(super) fn finish(&mut self, reason: StopReason, drafts: Vec<Draft>, blocks: Vec<Value>) {
        // Servers say `stop` after calls, and `tool_calls` after none.
        let reason = match reason {
            StopReason::Stop | StopReason::ToolUse if drafts.is_empty() => StopReason::Stop,
            StopReason::Stop | StopReason::ToolUse => StopReason::ToolUse,
            early => early,
        };
        self.events.extend(calls::complete(drafts, reason, &self.request).into_iter().map(Event::ToolCall));
        let opaque =
            (!blocks.is_empty()).then(|| Opaque { provider: self.maker.clone(), model: self.model.clone(), blocks });
        self.events.push_back(Event::Finish(Finish { reason, opaque }));
        self.finished = true;
    }
}
