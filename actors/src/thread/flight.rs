//! A thread's writes that have been submitted and not yet answered.

use std::collections::{HashSet, VecDeque};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use fascicle_wire::journal::RequestId;
use fascicle_wire::{Code, Fault};
use parking_lot::Mutex;

use crate::reply::Reply;

/// The part of a [`RequestId`] that a repeat shares with the first request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RequestKey {
    Producer(u128, u64),
    Key(String),
}

impl RequestKey {
    pub fn of(request: &RequestId) -> Self {
        match request {
            RequestId::Producer { producer, id, .. } => Self::Producer(*producer, *id),
            RequestId::Key { key, .. } => Self::Key(key.clone()),
        }
    }
}

/// Who waits for one write.
#[derive(Default)]
pub(super) struct Waiting {
    /// Each with the `seq` that it is answered.
    pub replies: Vec<(u64, Reply<u64>)>,
    pub requests: Vec<RequestKey>,
}

impl Waiting {
    pub fn answer(self, result: Result<(), &Fault>) {
        for (seq, reply) in self.replies {
            reply.send(result.map(|()| seq).map_err(Fault::clone));
        }
    }
}

/// It has a lock of its own, so that the log's threads never wait for the thread's.
#[derive(Default)]
pub(super) struct Flight {
    writes: Mutex<Writes>,
    bytes: AtomicUsize,
    failure: OnceLock<Fault>,
}

#[derive(Default)]
struct Writes {
    submitted: u64,
    pending: VecDeque<Pending>,
    /// The requests whose receipts the log does not have yet.
    requests: HashSet<RequestKey>,
}

struct Pending {
    ticket: u64,
    bytes: usize,
    waiting: Waiting,
}

impl Flight {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.writes.lock().pending.is_empty()
    }

    /// Why nothing more may be written. Each write builds on the one before, so one failure ends them all.
    pub fn failure(&self) -> Option<&Fault> {
        self.failure.get()
    }

    pub fn fail(&self, fault: Fault) {
        self.failure.get_or_init(|| fault);
    }

    pub fn claim(&self, request: RequestKey) {
        self.writes.lock().requests.insert(request);
    }

    pub fn is_claimed(&self, request: &RequestKey) -> bool {
        self.writes.lock().requests.contains(request)
    }

    pub fn begin(&self, bytes: usize, waiting: Waiting) -> u64 {
        let mut writes = self.writes.lock();
        writes.submitted += 1;
        let ticket = writes.submitted;
        writes.pending.push_back(Pending { ticket, bytes, waiting });
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        ticket
    }

    pub fn finish(&self, ticket: u64, result: Result<(), &Fault>) {
        // A refused fence is no conflict of the caller's: the thread is rebuilt, and then takes the request.
        let fault = result.err().map(|fault| match fault.code {
            Code::Conflict => crate::reply::stopped(),
            _ => fault.clone(),
        });
        if let Some(fault) = &fault {
            self.fail(fault.clone());
        }
        let mut writes = self.writes.lock();
        let at = writes.pending.iter().position(|pending| pending.ticket == ticket);
        let Pending { bytes, waiting, .. } = at.and_then(|at| writes.pending.remove(at)).expect("it is answered once");
        for request in &waiting.requests {
            writes.requests.remove(request);
        }
        drop(writes);
        self.bytes.fetch_sub(bytes, Ordering::Relaxed);
        waiting.answer(fault.as_ref().map_or(Ok(()), Err));
    }

    /// Answers once every write so far has been.
    pub fn after_all(&self, seq: u64, reply: Reply<u64>) {
        let mut writes = self.writes.lock();
        match writes.pending.back_mut().filter(|_| self.failure().is_none()) {
            Some(last) => last.waiting.replies.push((seq, reply)),
            None => {
                drop(writes);
                reply.send(self.failure().cloned().map_or(Ok(seq), Err));
            }
        }
    }
}
