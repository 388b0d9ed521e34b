//! The steps that every chat protocol has, and what it takes to write them in one.

use bytes::Bytes;
use fascicle_wire::payload::{BillingTotal, CapsuleEscalating, ToolCall, ToolResult, ToolUpdate};
use fascicle_wire::{Batch, Fault, json};
use serde::Serialize;

/// A larger batch holds output or attachments, which are not sent.
const RESERVED_TEXT_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Text,
    Reasoning,
}

pub enum Step<'a> {
    Start {
        invocation: &'a str,
    },
    TurnStart(u32),
    TurnEnd,
    /// At most one part is open at a time. An id can be opened again.
    Open(Part, &'a str),
    Close(Part, &'a str),
    Call(ToolCall),
    Progress(ToolUpdate),
    Result {
        id: &'a str,
        result: ToolResult,
    },
    Approval(CapsuleEscalating),
    End(Ending),
}

pub enum Ending {
    Complete { stop_reason: String, billing: Option<BillingTotal> },
    Cancelled(String),
    Failed { kind: &'static str, message: String },
}

pub trait Protocol: Send + 'static {
    fn write(&mut self, step: Step<'_>, out: &mut Events) -> Result<(), Fault>;

    /// More text of the open part. It is no [`Step`], so that the path of each token stays short.
    #[inline]
    fn delta(&mut self, text: &str, out: &mut Events) -> Result<(), Fault> {
        out.push_delta(text)
    }

    /// Takes back all that the run has sent, because a model call whose text was sent has failed. The run is then
    /// written again, without that text. A protocol that has no way to say so refuses.
    fn retract(&mut self, out: &mut Events) -> Result<(), Fault>;

    /// The last event of a stream that cannot go on.
    fn failure(fault: &Fault) -> impl Serialize;
}

/// Server-sent events that have only data.
#[derive(Default)]
pub struct Events {
    text: Vec<u8>,
    /// What stands before and after the string of a delta of the open part.
    around_delta: [Vec<u8>; 2],
}

impl Events {
    /// Stands for a delta's text in [`Self::frame_deltas`].
    pub const DELTA: &str = "";

    pub fn push(&mut self, event: &impl Serialize) -> Result<(), Fault> {
        self.text.extend_from_slice(b"data: ");
        json::write_line(&mut self.text, event)?;
        self.text.extend_from_slice(b"\n\n");
        Ok(())
    }

    pub fn push_done(&mut self) {
        self.text.extend_from_slice(b"data: [DONE]\n\n");
    }

    /// Encodes once what all of a part's deltas share. [`Self::DELTA`] must be the last empty string in `event`.
    pub fn frame_deltas(&mut self, event: &impl Serialize) -> Result<(), Fault> {
        let event = format!("data: {}\n\n", json::to_line(event)?);
        let (before, after) = event.rsplit_once(r#""""#).expect("the event has a place for the delta");
        self.around_delta = [before.into(), after.into()];
        Ok(())
    }

    #[inline]
    pub fn push_delta(&mut self, text: &str) -> Result<(), Fault> {
        self.text.extend_from_slice(&self.around_delta[0]);
        json::write_text(&mut self.text, text.as_bytes())?;
        self.text.extend_from_slice(&self.around_delta[1]);
        Ok(())
    }

    /// Makes room for these entries at once, supposing that they are deltas.
    pub fn reserve_for(&mut self, batch: &Batch) {
        let around_bytes = self.around_delta[0].len() + self.around_delta[1].len();
        self.text.reserve(batch.count() as usize * around_bytes + batch.bytes().len().min(RESERVED_TEXT_BYTES));
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.text).into()
    }
}
