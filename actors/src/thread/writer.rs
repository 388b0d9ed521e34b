//! Numbers, coalesces and encodes a thread's entries, and submits them as fenced writes without waiting.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::journal::{Action, Fence, Note, Receipt, RequestId, Write};
use fascicle_wire::{Batch, BatchBuilder, Fault, Kind, NewEntry, Payload};
use ractor::ActorRef;
use tokio::time::Instant;

use super::Message;
use super::flight::{Flight, RequestKey, Waiting};
use crate::reply::Reply;
use crate::shard::Shard;

/// A merged delta stops growing here.
const MERGED_BYTES: usize = 64 << 10;

pub(crate) struct Writer {
    thread: String,
    shard: Arc<Shard>,
    actor: ActorRef<Message>,
    pub(super) flight: Arc<Flight>,
    /// The last `seq` that has been submitted.
    submitted: u64,
    /// The next write. It commits whole or not at all.
    staged: BatchBuilder,
    notes: Vec<Note>,
    receipts: Vec<Receipt>,
    waiting: Waiting,
    /// The next write's last entry, which later deltas may still join.
    held: Option<Held>,
    window: Duration,
    /// When a write may next carry nothing but a delta.
    window_end: Instant,
    has_delta: bool,
    /// Whether a delta has had to wait for the window's end.
    is_streaming: bool,
}

struct Held {
    kind: Kind,
    id: String,
    invocation: String,
    text: String,
    ms: u64,
}

/// A piece of text, borrowed from wherever it came.
pub(crate) struct Delta<'a> {
    pub kind: Kind,
    pub id: &'a str,
    pub invocation: &'a str,
    pub text: &'a str,
}

impl Writer {
    pub(super) fn new(
        thread: String,
        head: u64,
        window: Duration,
        shard: Arc<Shard>,
        actor: ActorRef<Message>,
    ) -> Self {
        Self {
            thread,
            shard,
            actor,
            flight: Arc::default(),
            submitted: head,
            staged: BatchBuilder::default(),
            notes: Vec::new(),
            receipts: Vec::new(),
            waiting: Waiting::default(),
            held: None,
            window,
            window_end: Instant::now(),
            has_delta: false,
            is_streaming: false,
        }
    }

    /// The `seq` of the last entry, written or not.
    pub fn head(&self) -> u64 {
        self.submitted + u64::from(self.unsubmitted())
    }

    fn unsubmitted(&self) -> u32 {
        self.staged.count() + u32::from(self.held.is_some())
    }

    /// Whether writers should wait for the log to catch up.
    pub fn is_behind(&self) -> bool {
        self.flight.bytes() + self.staged.bytes().len() > self.shard.context.options.in_flight_bytes
    }

    /// Whether all that was written has been answered.
    pub fn is_settled(&self) -> bool {
        self.is_empty() && self.flight.is_empty()
    }

    pub fn is_broken(&self) -> bool {
        self.flight.failure().is_some()
    }

    /// Stages an entry whose ids are known to fit, and gives its `seq`.
    pub fn push(&mut self, entry: &NewEntry, ms: u64) -> u64 {
        self.release_held();
        self.staged.push(entry, ms).expect("its ids were checked");
        self.head()
    }

    /// Stages encoded entries, merging their deltas.
    pub fn push_batch(&mut self, batch: &Batch) {
        for record in batch.iter() {
            let labels = (str::from_utf8(record.id_bytes()), str::from_utf8(record.invocation_bytes()));
            match (record.kind(), record.delta(), labels) {
                (Some(kind), Ok(Some(text)), (Ok(id), Ok(invocation))) if !record.has_billing() => {
                    self.push_delta(Delta { kind, id, invocation, text }, || record.ms());
                }
                _ => {
                    self.release_held();
                    self.staged.push_record(&record);
                }
            }
        }
    }

    pub fn push_delta(&mut self, delta: Delta<'_>, ms: impl FnOnce() -> u64) {
        let Delta { kind, id, invocation, text } = delta;
        match &mut self.held {
            Some(held)
                if (held.kind, &*held.id, &*held.invocation) == (kind, id, invocation)
                    && held.text.len() + text.len() <= MERGED_BYTES
                    && !self.window.is_zero() =>
            {
                held.text.push_str(text);
            }
            _ => {
                self.release_held();
                self.held =
                    Some(Held { kind, id: id.into(), invocation: invocation.into(), text: text.into(), ms: ms() });
            }
        }
    }

    fn release_held(&mut self) {
        let Some(Held { kind, id, invocation, text, ms }) = self.held.take() else { return };
        let payload = if kind == Kind::ThinkingDelta {
            Payload::ThinkingDelta(text.into())
        } else {
            Payload::MessageDelta(text.into())
        };
        // An empty id is stored as none.
        self.push(&NewEntry::new(payload).with_id(id).in_invocation(invocation), ms);
        self.has_delta = true;
    }

    pub fn push_note(&mut self, note: Note) {
        self.notes.push(note);
    }

    /// Records that `request` reaches up to the last entry so far.
    pub fn push_receipt(&mut self, request: RequestId, answer: Bytes) {
        let key = RequestKey::of(&request);
        self.flight.claim(key.clone());
        self.waiting.requests.push(key);
        self.receipts.push(Receipt { request, entries: self.unsubmitted(), answer });
    }

    /// Answers with the last `seq` so far, once everything so far has committed.
    pub fn on_commit(&mut self, reply: Reply<u64>) {
        if self.is_empty() {
            self.flight.after_all(self.head(), reply);
        } else {
            self.waiting.replies.push((self.head(), reply));
        }
    }

    fn is_empty(&self) -> bool {
        self.unsubmitted() == 0 && self.notes.is_empty() && self.receipts.is_empty()
    }

    /// Submits what is staged, unless that is one delta inside its window. Then it says when the window ends.
    pub fn flush_or_hold(&mut self) -> Option<Instant> {
        let only_held = self.held.is_some() && self.staged.is_empty() && self.notes.is_empty();
        if only_held && Instant::now() < self.window_end && !self.is_broken() {
            self.is_streaming = true;
            return Some(self.window_end);
        }
        self.flush();
        None
    }

    pub fn flush(&mut self) {
        if !self.is_empty() {
            self.submit(Action::Append);
        }
    }

    /// Submits the write that closes or deletes the thread.
    pub fn finish(&mut self, action: Action, reply: Reply<u64>) {
        self.waiting.replies.push((self.head(), reply));
        self.submit(action);
    }

    /// Nothing more reaches the log, and whoever waits for what is staged is told.
    pub fn seal(&mut self, fault: Fault) {
        self.flight.fail(fault);
        self.flush();
    }

    /// A steady stream's window is cut short once, so that from then on it ends with those of all other such streams.
    /// Their deltas then share proposals, syncs and packets.
    fn start_window(&mut self) {
        let now = Instant::now();
        let is_steady = take(&mut self.is_streaming) && now >= self.window_end;
        let past_ns = (now - self.shard.context.started).as_nanos().checked_rem(self.window.as_nanos());
        self.window_end = now + self.window - Duration::from_nanos(past_ns.filter(|_| is_steady).unwrap_or(0) as u64);
    }

    fn submit(&mut self, action: Action) {
        self.release_held();
        if take(&mut self.has_delta) {
            self.start_window();
        }
        let write = Write {
            thread: self.thread.clone(),
            action,
            batch: take(&mut self.staged).finish(),
            fence: Some(Fence { epoch: self.shard.epoch, head: self.submitted }),
            receipts: take(&mut self.receipts),
            notes: take(&mut self.notes),
        };
        self.submitted += u64::from(write.batch.count());
        let waiting = take(&mut self.waiting);
        if self.shard.lost.is_cancelled() {
            self.flight.fail(crate::reply::stopped());
        }
        if let Some(fault) = self.flight.failure() {
            return waiting.answer(Err(fault));
        }
        let note_bytes: usize = write.notes.iter().filter_map(|note| note.value.as_ref()).map(Bytes::len).sum();
        let ticket = self.flight.begin(write.batch.bytes().len() + note_bytes, waiting);
        let (flight, actor) = (self.flight.clone(), self.actor.clone());
        let done = move |result: Result<_, Fault>| {
            if let Err(fault) = &result {
                let _ = actor.send_message(Message::WriteFailed(fault.clone()));
            }
            flight.finish(ticket, result.as_ref().map(|_| ()));
        };
        self.shard.context.journal.submit(write, Box::new(done));
    }
}
