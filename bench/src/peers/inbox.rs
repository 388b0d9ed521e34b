//! The subscribers that share one connection to a peer.

use std::time::Instant;

use fascicle_loadtest::token::{self, Mould};
use fascicle_loadtest::{Subscriber, WrongEntry};

/// How a peer carries a token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// Fascicle's own compact bytes.
    Record,
    Json,
    /// Its text alone.
    Text,
}

impl Form {
    /// Replaces what `out` held.
    pub fn render(self, out: &mut Vec<u8>, thread: u32, index: u32) {
        out.clear();
        match self {
            Self::Record => Mould::get().write_record(out, thread, index),
            Self::Json => Mould::get().write_json(out, thread, index),
            Self::Text => out.extend(token::text(thread, index)),
        }
    }
}

pub struct Inbox {
    /// In the order of their threads.
    pub subscribers: Vec<Subscriber>,
    form: Form,
    /// The subscriber that was given a token last, and has yet to count it.
    current: usize,
}

impl Inbox {
    pub fn new(subscribers: Vec<Subscriber>, form: Form) -> Self {
        Self { subscribers, form, current: 0 }
    }

    /// `now` is when the bytes were read. Call [`Self::arrived`] after the last of them.
    #[inline]
    pub fn check(&mut self, thread: usize, token: &[u8], now: Instant) -> Result<(), WrongEntry> {
        if self.subscribers[self.current].thread() as usize != thread {
            self.arrived(now)?;
            let found = self.subscribers.binary_search_by_key(&thread, |subscriber| subscriber.thread() as usize);
            self.current = found.map_err(|_| WrongEntry(format!("thread {thread} came on the wrong connection")))?;
        }
        match self.form {
            Form::Record => self.subscribers[self.current].check_records(token),
            Form::Json => self.subscribers[self.current].check_json(token),
            Form::Text => self.subscribers[self.current].check_text(token),
        }
    }

    pub fn arrived(&mut self, now: Instant) -> Result<(), WrongEntry> {
        self.subscribers[self.current].arrived(now)
    }
}
