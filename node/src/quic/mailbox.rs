//! How other threads reach a session.

use std::sync::Arc;
use std::task::Waker;

use fascicle_wire::Fault;
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::frame::{Failed, Head};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use crate::Caller;

pub(super) enum Event {
    Authenticated(Caller),
    /// The thread that some appends wait for.
    Found(String, Result<ThreadInfo, Fault>),
    /// The connection must close.
    Fatal(Fault),
}

/// Each part is bounded by the session, which stops reading requests while too many are unanswered or unsent.
#[derive(Default)]
pub(super) struct Mail {
    pub events: Vec<Event>,
    pub frames: Vec<u8>,
    /// The weight of the requests that `frames` answers.
    pub answered_bytes: usize,
    /// Those of the calls that `frames` answers.
    pub permits: Vec<OwnedSemaphorePermit>,
    /// Subscriptions that have news.
    pub ready: Vec<u64>,
}

#[derive(Clone)]
pub(super) struct Mailbox(Arc<(Mutex<Mail>, Waker)>);

impl Mailbox {
    pub fn new(session: Waker) -> Self {
        Self(Arc::new((Mutex::default(), session)))
    }

    pub fn post(&self, change: impl FnOnce(&mut Mail)) {
        self.open(change);
        self.0.1.wake_by_ref();
    }

    /// For the session, which need not wake itself.
    pub fn open<T>(&self, read: impl FnOnce(&mut Mail) -> T) -> T {
        read(&mut self.0.0.lock())
    }

    pub fn event(&self, event: Event) {
        self.post(|mail| mail.events.push(event));
    }
}

/// A request that the session has read. It counts against the connection's limit until its answer is written.
pub(super) struct Ticket {
    pub id: u64,
    pub weight_bytes: usize,
    pub mailbox: Mailbox,
}

impl Ticket {
    pub fn answer(self, head: &impl Head, body: &[u8]) {
        self.mailbox.post(|mail| {
            head.write(&mut mail.frames, body);
            mail.answered_bytes += self.weight_bytes;
        });
    }

    pub fn fail(self, fault: Fault) {
        let id = self.id;
        self.answer(&Failed { id, fault }, &[]);
    }
}
