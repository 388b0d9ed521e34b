//! One connection's subscriptions. Those with news take turns, so that no backlog starves another.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{self, Poll, Wake, Waker};

use bytes::Bytes;
use fascicle_log::tail::Segment;
use fascicle_wire::frame::{Ended, Entries, Failed, Head, Lines, Subscribe, Subscribed};
use fascicle_wire::{BatchBuilder, Code, Fault, Run, View};
use foldhash::HashMap;
use futures_util::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;

use super::Context;
use super::mailbox::Mailbox;
use crate::Caller;
use crate::feed::{Flow, Framing, Reader};
use crate::service::Attachment;

const MAX_SUBSCRIPTIONS: usize = 16_384;

#[derive(Default)]
pub(super) struct Subscriptions {
    by_id: HashMap<u64, Subscription>,
    pub ready: VecDeque<u64>,
    segments: Vec<Arc<Segment>>,
}

struct Subscription {
    stage: Stage,
    /// It may go below zero, since an entry is never split.
    credit_bytes: i64,
    signal: Arc<Signal>,
    thread: Box<str>,
    attachment: Option<Attachment>,
}

enum Stage {
    Opening(AbortOnDropHandle<Result<Reader, Fault>>),
    /// Copied from the tail by the pump itself.
    Records(Box<Reader>),
    Lines(BoxFuture<'static, (Reader, Option<Result<Bytes, Fault>>)>),
}

/// A subscription's waker.
struct Signal {
    id: u64,
    queued: AtomicBool,
    mailbox: Mailbox,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, Ordering::AcqRel) {
            self.mailbox.post(|mail| mail.ready.push(self.id));
        }
    }
}

impl Subscriptions {
    pub fn open(
        &mut self,
        context: &Context,
        caller: &Caller,
        mailbox: &Mailbox,
        head: Subscribe,
    ) -> Result<(), Fault> {
        let Subscribe { id, thread, after, follow, mut projection, credit } = head;
        caller.may_read(&thread)?;
        caller.count_request().map_err(|(fault, _)| fault)?;
        projection.filter = caller.narrow(projection.filter);
        if self.by_id.len() >= MAX_SUBSCRIPTIONS {
            return Err(Fault::new(
                Code::TooLarge,
                format_args!("a connection carries at most {MAX_SUBSCRIPTIONS} subscriptions"),
            ));
        }
        let (log, name) = (context.service.log().clone(), thread.as_str().into());
        let opening =
            context.runtime.spawn(async move { Reader::open(&log, &thread, after, projection, follow).await });
        let signal = Arc::new(Signal { id, queued: AtomicBool::new(false), mailbox: mailbox.clone() });
        signal.wake_by_ref();
        let stage = Stage::Opening(AbortOnDropHandle::new(opening));
        self.by_id
            .insert(id, Subscription { stage, credit_bytes: credit.into(), signal, thread: name, attachment: None });
        Ok(())
    }

    pub fn attach(&mut self, context: &Context, caller: &Caller, id: u64) -> Result<(), Fault> {
        if let Some(subscription) = self.by_id.get_mut(&id).filter(|subscription| subscription.attachment.is_none()) {
            subscription.attachment = Some(context.service.attach(caller, &subscription.thread)?);
        }
        Ok(())
    }

    pub fn credit(&mut self, id: u64, bytes: u32) {
        if let Some(subscription) = self.by_id.get_mut(&id) {
            if subscription.credit_bytes <= 0 {
                subscription.signal.wake_by_ref();
            }
            subscription.credit_bytes = subscription.credit_bytes.saturating_add(bytes.into());
        }
    }

    pub fn close(&mut self, id: u64) {
        // Otherwise a client that never reads could grow the queue by subscribing and unsubscribing.
        if self.by_id.remove(&id).is_some() && self.ready.len() > 2 * MAX_SUBSCRIPTIONS {
            self.ready.retain(|id| self.by_id.contains_key(id));
        }
    }

    /// Writes frames until `out` is `room` long.
    pub fn write(&mut self, out: &mut Vec<u8>, room: usize) {
        while out.len() < room
            && let Some(id) = self.ready.pop_front()
        {
            let Some(subscription) = self.by_id.get_mut(&id) else { continue };
            subscription.signal.queued.swap(false, Ordering::AcqRel);
            let flow = subscription.write(id, out, room - out.len(), &mut self.segments);
            self.segments.clear();
            match flow {
                Ok(Flow::Wait) => continue,
                Ok(Flow::More) => {
                    subscription.signal.wake_by_ref();
                    continue;
                }
                Ok(Flow::End) => Ended { id }.write(out, &[]),
                Err(fault) => {
                    subscription.attachment.take().into_iter().for_each(Attachment::release);
                    Failed { id, fault }.write(out, &[]);
                }
            }
            self.by_id.remove(&id);
        }
    }
}

impl Subscription {
    fn write(
        &mut self,
        id: u64,
        out: &mut Vec<u8>,
        room: usize,
        segments: &mut Vec<Arc<Segment>>,
    ) -> Result<Flow, Fault> {
        let waker = Waker::from(self.signal.clone());
        let cx = &mut task::Context::from_waker(&waker);
        match &mut self.stage {
            Stage::Opening(opening) => {
                let Poll::Ready(opened) = Pin::new(opening).poll(cx) else { return Ok(Flow::Wait) };
                let reader = opened.map_err(Fault::unavailable)??;
                Subscribed { id, head: reader.head() }.write(out, &[]);
                self.stage = match reader.projection().view {
                    View::Entries => Stage::Records(Box::new(reader)),
                    _ => next_lines(reader),
                };
                self.write(id, out, room, segments)
            }
            _ if self.credit_bytes <= 0 => Ok(Flow::Wait),
            Stage::Records(reader) => {
                let copy = |first, records: &BatchBuilder| {
                    let count = records.count();
                    Entries { id, first, count, through: first + u64::from(count) - 1 }.write(out, records.bytes());
                    self.credit_bytes -= records.bytes().len() as i64;
                };
                if reader.take_live(&waker, copy) {
                    return Ok(Flow::Wait);
                }
                let flow = reader.take(cx, room.min(self.credit_bytes as usize), segments)?;
                let filter = &reader.projection().filter;
                self.credit_bytes -= if filter.keeps_all() {
                    write_runs(id, segments, |segment| &segment.run, out)
                } else {
                    let runs: Vec<_> = segments.iter().flat_map(|segment| filter.apply(&segment.run)).collect();
                    write_runs(id, &runs, |run| run, out)
                };
                Ok(flow)
            }
            Stage::Lines(next) => {
                let Poll::Ready((reader, lines)) = next.as_mut().poll(cx) else { return Ok(Flow::Wait) };
                let Some(lines) = lines.transpose()? else { return Ok(Flow::End) };
                Lines { id, through: reader.cursor() }.write(out, &lines);
                self.credit_bytes -= lines.len() as i64;
                self.stage = next_lines(reader);
                Ok(Flow::More)
            }
        }
    }
}

fn next_lines(mut reader: Reader) -> Stage {
    Stage::Lines(Box::pin(async move {
        let lines = reader.next_text(Framing::Lines).await;
        (reader, lines)
    }))
}

/// Writes one frame for each stretch without a gap, and returns the size of their bodies.
fn write_runs<T>(id: u64, items: &[T], run: impl Fn(&T) -> &Run, out: &mut Vec<u8>) -> i64 {
    let mut body_bytes = 0;
    for stretch in items.chunk_by(|a, b| run(a).last() + 1 == run(b).first) {
        let (first, through) = (run(&stretch[0]).first, run(&stretch[stretch.len() - 1]).last());
        Entries { id, first, count: (through + 1 - first) as u32, through }.write_with(out, |out| {
            out.reserve(stretch.iter().map(|item| run(item).batch.bytes().len()).sum());
            for bytes in stretch.iter().map(|item| run(item).batch.bytes()) {
                out.extend_from_slice(bytes);
                body_bytes += bytes.len() as i64;
            }
        });
    }
    body_bytes
}
