//! All that a client has asked for and not yet received. It outlives connections, and touches no socket.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fascicle_wire::api::Refusal;
use fascicle_wire::frame::{Call, Frame, Head, ToClient};
use fascicle_wire::{Batch, Code, Fault, Run};
use foldhash::HashMap;
use tokio::sync::oneshot;

use crate::appends::{self, Appends};
use crate::subscription::{Feed, Update};

/// How long a request is repeated while the cluster is unavailable or busy.
const RETRY_FOR: Duration = Duration::from_secs(20);

struct PendingCall {
    head: Call,
    body: Vec<u8>,
    reply: oneshot::Sender<Result<Bytes, Fault>>,
    sent: bool,
}

#[derive(Default)]
pub(crate) struct Exchange {
    last_id: u64,
    appends: Appends,
    calls: BTreeMap<u64, PendingCall>,
    pub feeds: HashMap<u64, Feed>,
    /// When each call or subscription began to fail.
    failing_since: HashMap<u64, Instant>,
    /// Frames for the present connection, other than appends.
    output: Vec<u8>,
    /// The present connection, once the node has welcomed it.
    link: Option<Waker>,
    /// Why something waits for [`Self::retry`].
    pub setback: Option<Fault>,
    /// Since when the node has refused work as unavailable and done none.
    pub unavailable_since: Option<Instant>,
    /// Why the client is over.
    pub ended: Option<Fault>,
}

impl Exchange {
    fn next_id(&mut self) -> Result<u64, Fault> {
        self.last_id += 1;
        self.ended.clone().map_or(Ok(self.last_id), Err)
    }

    pub fn append(&mut self, thread: &str, batch: Batch, reply: appends::Reply) {
        match self.next_id() {
            Ok(id) => self.appends.push(id, thread, batch, reply),
            Err(fault) => drop(reply.send(Err(fault))),
        }
        self.wake();
    }

    pub fn call(&mut self, head: Call, body: Vec<u8>) -> Result<oneshot::Receiver<Result<Bytes, Fault>>, Fault> {
        let (id, (reply, answer)) = (self.next_id()?, oneshot::channel());
        let call = PendingCall { head: Call { id, ..head }, body, reply, sent: self.link.is_some() };
        if call.sent {
            call.head.write(&mut self.output, &call.body);
            self.wake();
        }
        self.calls.insert(id, call);
        Ok(answer)
    }

    pub fn subscribe(&mut self, mut feed: Feed) -> Result<u64, Fault> {
        let id = self.next_id()?;
        if self.link.is_some() {
            feed.subscribe(id, &mut self.output);
            self.wake();
        }
        self.feeds.insert(id, feed);
        Ok(id)
    }

    /// Sends a frame that matters only to the present connection.
    pub fn send(&mut self, head: &impl Head) {
        head.write(&mut self.output, &[]);
        self.wake();
    }

    fn wake(&self) {
        if let Some(link) = &self.link {
            link.wake_by_ref();
        }
    }

    pub fn write(&mut self, out: &mut Vec<u8>, room: usize) {
        if room > 0 && self.link.is_some() {
            out.append(&mut std::mem::take(&mut self.output));
            self.appends.write(out, room);
            if out.len() >= room {
                self.wake();
            }
        }
    }

    pub fn receive(&mut self, head: ToClient, frame: Frame) {
        match head {
            ToClient::Entries(head) => {
                let run = Run { first: head.first, batch: Batch::from_parts(frame.into_body(), head.count) };
                self.with_feed(head.id, |feed| feed.arrived(Update::Entries(run), head.through));
            }
            ToClient::Lines(head) => {
                self.with_feed(head.id, |feed| feed.arrived(Update::Lines(frame.into_body()), head.through))
            }
            ToClient::Subscribed(head) => {
                self.succeeded(head.id);
                self.with_feed(head.id, |feed| feed.started(head.head));
            }
            ToClient::Ended(head) => self.with_feed(head.id, |feed| feed.end(Ok(()))),
            ToClient::Appended(head) => {
                self.unavailable_since = None;
                self.appends.answer(head.id, Ok(head.seq));
            }
            ToClient::Answer(head) if head.status < 400 => {
                self.succeeded(head.id);
                if let Some(call) = self.calls.remove(&head.id) {
                    let _ = call.reply.send(Ok(frame.into_body()));
                }
            }
            ToClient::Answer(head) => {
                let body = frame.into_body();
                let unexplained = |_| Fault::new(Code::from_http_status(head.status), String::from_utf8_lossy(&body));
                self.failed(
                    head.id,
                    serde_json::from_slice(&body).map_or_else(unexplained, |refusal: Refusal| refusal.error),
                );
            }
            ToClient::Failed(head) => self.failed(head.id, head.fault),
            ToClient::Welcome(_) => {}
        }
    }

    fn with_feed(&mut self, id: u64, change: impl FnOnce(&mut Feed)) {
        if let Some(feed) = self.feeds.get_mut(&id) {
            change(feed);
        }
    }

    fn succeeded(&mut self, id: u64) {
        self.failing_since.remove(&id);
        self.unavailable_since = None;
    }

    fn failed(&mut self, id: u64, fault: Fault) {
        // A caller that is over its rate should hear so, rather than be slowed in silence.
        if !fault.code.is_transient() || fault.code == Code::RateLimited {
            return self.fail(id, fault);
        }
        if let Some(call) = self.calls.get_mut(&id) {
            call.sent = false;
        } else if !self.appends.hold(id) {
            self.with_feed(id, |feed| feed.sent = false);
        }
        if fault.code != Code::Busy {
            self.unavailable_since.get_or_insert_with(Instant::now);
        }
        self.setback = Some(fault);
    }

    fn fail(&mut self, id: u64, fault: Fault) {
        self.failing_since.remove(&id);
        if let Some(call) = self.calls.remove(&id) {
            let _ = call.reply.send(Err(fault));
        } else if let Some(feed) = self.feeds.get_mut(&id) {
            feed.end(Err(fault));
        } else {
            self.appends.answer(id, Err(fault));
        }
    }

    pub fn connected(&mut self, link: Waker) {
        self.link = Some(link);
        self.unavailable_since = None;
        self.retry();
    }

    pub fn disconnected(&mut self, reason: Fault) {
        (self.link, self.output, self.setback) = (None, Vec::new(), Some(reason));
        self.appends.hold_all();
        self.calls.values_mut().for_each(|call| call.sent = false);
        self.feeds.values_mut().for_each(|feed| feed.sent = false);
    }

    /// Sends again what has had a setback, or fails it if that has lasted too long or the client is over.
    pub fn retry(&mut self) {
        let (setback, ended, now) = (self.setback.take(), self.ended.clone(), Instant::now());
        let give_up = |since: Instant| ended.clone().or_else(|| setback.clone().filter(|_| now - since > RETRY_FOR));
        self.appends.retry(give_up);
        let calls = self.calls.iter().filter(|(_, call)| !call.sent).map(|(id, _)| (*id, false));
        let feeds = self.feeds.iter().filter(|(_, feed)| !feed.sent).map(|(id, feed)| (*id, feed.is_standing()));
        for (id, standing) in calls.chain(feeds).collect::<Vec<_>>() {
            let since = if standing { now } else { *self.failing_since.entry(id).or_insert(now) };
            if let Some(fault) = give_up(since) {
                self.fail(id, fault);
            } else if self.link.is_none() {
                continue;
            } else if let Some(call) = self.calls.get_mut(&id) {
                call.sent = true;
                call.head.write(&mut self.output, &call.body);
            } else if let Some(feed) = self.feeds.get_mut(&id) {
                feed.subscribe(id, &mut self.output);
            }
        }
        self.failing_since.retain(|id, _| self.calls.contains_key(id) || self.feeds.contains_key(id));
        self.wake();
    }

    /// Fails everything, now and from now on.
    pub fn end(&mut self, reason: Fault) {
        self.wake();
        self.ended.get_or_insert(reason.clone());
        self.disconnected(reason);
        self.retry();
    }
}
