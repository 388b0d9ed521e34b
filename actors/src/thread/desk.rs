//! Looking at a thread and writing to it in one step, for the extensions that decide what runs next.

use bytes::Bytes;
use fascicle_wire::api::SendMessage;
use fascicle_wire::journal::{Note, RequestId};
use fascicle_wire::{Fault, Payload};

use super::state::{Open, Queued, State};
use super::{Core, Phase, Thread};
use crate::council::Presence;

/// A thread under its lock. All that is staged here commits together.
pub(crate) struct Desk<'a> {
    thread: &'a Thread,
    core: &'a mut Core,
}

impl Thread {
    /// An error undoes nothing, so `step` checks before it stages. It does not wait while the log is behind.
    pub(crate) fn atomically<T>(&self, step: impl FnOnce(&mut Desk<'_>) -> Result<T, Fault>) -> Result<T, Fault> {
        let mut core = self.lock();
        core.refuse_from(Phase::Closed)?;
        let result = step(&mut Desk { thread: self, core: &mut core });
        self.advance(&mut core);
        self.settle(&mut core);
        result
    }
}

impl Desk<'_> {
    /// The `seq` that the next entry gets.
    pub fn next_seq(&self) -> u64 {
        self.core.writer.head() + 1
    }

    pub fn refuse_if_closing(&self) -> Result<(), Fault> {
        self.core.refuse_from(Phase::Closing)
    }

    /// The outermost invocation that has started and not ended.
    pub fn outermost(&self) -> Option<&Open> {
        self.core.state.open.first()
    }

    pub fn open(&self, invocation: &str) -> Result<&Open, Fault> {
        self.core.state.find(invocation).ok_or_else(crate::invocation::has_ended)
    }

    /// Whether a steering message would join the running invocation.
    pub fn takes_steering(&self) -> bool {
        !self.core.state.is_held() && self.core.running.first().is_some_and(|running| running.invocation.takes_input())
    }

    pub fn queue(&self) -> impl Iterator<Item = &Queued> {
        self.core.state.queue.iter()
    }

    pub fn log(&mut self, invocation: Option<&str>, payload: Payload) -> u64 {
        self.core.log(invocation, payload)
    }

    pub fn note(&mut self, note: Note) {
        self.core.writer.push_note(note);
    }

    /// A repeat of `request` is answered with the `seq` of the last entry so far.
    pub fn receipt(&mut self, request: RequestId) {
        self.core.writer.push_receipt(request, Bytes::new());
    }

    pub fn send(&mut self, message: SendMessage) -> Result<(), Fault> {
        self.thread.accept(self.core, message).map(drop)
    }

    pub fn withdraw(&mut self, is_withdrawn: impl Fn(&Queued) -> bool, reason: &str) {
        self.core.withdraw(is_withdrawn, Some(reason));
    }
}

impl State {
    pub(super) fn presence(&self) -> Presence {
        Presence { running: !self.open.is_empty(), queued: self.next().is_some(), held: self.is_held() }
    }
}

impl Core {
    /// The note commits with the entries that make it true, so a listing needs to wake nobody.
    pub(super) fn note_presence(&mut self) {
        let Some(noted) = self.presence.filter(|_| self.phase < Phase::Closed) else { return };
        let now = if self.phase == Phase::Closing { Presence::default() } else { self.state.presence() };
        if now != noted {
            self.presence = Some(now);
            self.writer.push_note(now.to_note());
        }
    }
}
