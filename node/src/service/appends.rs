//! Entries from outside producers.
//!
//! A thread with no coalescing window has nothing to decide, so its appends go straight to the log. The others go to
//! their actor. When that is on another node, one relay per thread carries them there, which keeps their order.

use bytes::Bytes;
use dashmap::{DashMap, Entry};
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::{Receipt, RequestId, Write};
use fascicle_wire::{Batch, Code, Fault, NewEntry, archive};
use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::{Service, journal, owner};
use crate::{Caller, now_ms};

const RELAY_SERVICE: u8 = 0x10;
/// What may wait for one thread's relay. One append may pass it.
const MAX_WAITING_BYTES: usize = 4 << 20;
/// What an append weighs beside its entries.
const APPEND_BYTES: usize = 256;

type Done = Box<dyn FnOnce(Result<u64, Fault>) + Send>;
type Outcomes = Vec<Result<u64, Fault>>;

/// A thread is present while its relay runs.
pub type Relays = DashMap<String, parking_lot::Mutex<Waiting>, foldhash::fast::RandomState>;

#[derive(Default)]
pub struct Waiting {
    appends: Vec<(Batch, Option<RequestId>)>,
    done: Vec<Done>,
    bytes: usize,
}

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct Relayed {
    thread: String,
    appends: Vec<(Batch, Option<RequestId>)>,
}

/// Where a thread's appends go. It is fixed when the thread is created.
#[derive(Clone, Copy)]
pub enum Intake {
    Log,
    Actor,
    /// Only its agent writes to it.
    Nowhere,
}

impl Intake {
    pub fn of(thread: &ThreadInfo) -> Self {
        match thread {
            ThreadInfo { agent: Some(_), .. } => Self::Nowhere,
            ThreadInfo { coalesce_ms: 0, .. } => Self::Log,
            _ => Self::Actor,
        }
    }
}

impl Service {
    /// Appends entries as `caller`, and returns the `seq` of the last.
    pub async fn append_entries(
        &self,
        caller: &Caller,
        thread: &str,
        entries: Vec<NewEntry>,
        request: Option<RequestId>,
    ) -> Result<u64, Fault> {
        caller.may_send(thread)?;
        let batch = self.limits().admit(Batch::encode(&entries, 0)?.bytes(), now_ms())?;
        drop(entries);
        let intake = Intake::of(&self.thread(thread).await?);
        let append = |done| self.append(thread.to_owned(), intake, batch.clone(), request.clone(), done);
        owner::patiently(request.is_some(), || answer(append)).await
    }

    /// Appends a batch that has passed [`Batch::admit`]. It never blocks, and keeps the order of calls.
    #[inline]
    pub(crate) fn append(
        &self,
        thread: String,
        intake: Intake,
        batch: Batch,
        request: Option<RequestId>,
        done: impl FnOnce(Result<u64, Fault>) + Send + 'static,
    ) {
        match intake {
            Intake::Log => {}
            Intake::Actor => return self.append_through_actor(&thread, batch, request, Box::new(done)),
            Intake::Nowhere => {
                return done(Err(Fault::new(
                    Code::Conflict,
                    "only its agent writes to this thread; send it a message",
                )));
            }
        }
        let receipts = request.map(|request| Receipt { request, entries: batch.count(), answer: Bytes::new() });
        let write = Write { thread, batch, receipts: Vec::from_iter(receipts), ..Write::default() };
        journal::submit(self.log(), &self.0.metrics, write, |written| done(written.map(|written| written.seq)));
    }

    fn append_through_actor(&self, thread: &str, batch: Batch, request: Option<RequestId>, done: Done) {
        let is_ours = self.log().owner(self.log().shard_of(thread)) == Some(self.log().identity().node_id());
        if is_ours && !self.0.relays.contains_key(thread) {
            return self.actors().append(thread, batch, request, done);
        }
        let slot = self.0.relays.entry(thread.to_owned());
        if let Entry::Vacant(_) = slot {
            self.0.runtime.spawn(self.clone().relay(thread.to_owned()));
        }
        let mut slot = slot.or_default();
        let waiting = slot.get_mut();
        if waiting.bytes >= MAX_WAITING_BYTES {
            drop(slot);
            return done(Err(Fault::new(Code::Busy, "too many appends wait for the thread's owner; retry shortly")));
        }
        waiting.bytes += APPEND_BYTES + batch.bytes().len();
        waiting.appends.push((batch, request));
        waiting.done.push(done);
    }

    async fn relay(self, thread: String) {
        loop {
            let Waiting { appends, done, .. } = match self.0.relays.entry(thread.clone()) {
                Entry::Occupied(slot) if slot.get().lock().done.is_empty() => return drop(slot.remove()),
                Entry::Occupied(slot) => std::mem::take(&mut *slot.get().lock()),
                Entry::Vacant(_) => return,
            };
            let mut outcomes = self.deliver(Relayed { thread: thread.clone(), appends }).await.map(Vec::into_iter);
            for done in done {
                done(match &mut outcomes {
                    Ok(outcomes) => outcomes.next().unwrap_or_else(|| Err(Fault::internal("an append got no answer"))),
                    Err(fault) => Err(fault.clone()),
                });
            }
        }
    }

    async fn deliver(&self, relayed: Relayed) -> Result<Outcomes, Fault> {
        let shard = self.log().shard_of(&relayed.thread);
        let node = self.log().await_owner(shard).await?;
        if node == self.log().identity().node_id() {
            return Ok(self.append_here(relayed).await);
        }
        archive::decode(&self.log().call(node, RELAY_SERVICE, encode(&relayed)).await?)
    }

    async fn append_here(&self, Relayed { thread, appends }: Relayed) -> Outcomes {
        let queue = |(batch, request)| answer(|done| self.actors().append(&thread, batch, request, done));
        join_all(appends.into_iter().map(queue)).await
    }

    pub(super) fn offer_appends(&self) {
        let service = self.downgrade();
        self.log().serve(RELAY_SERVICE, move |request: Bytes| {
            let service = service.upgrade();
            async move { Ok(encode(&service?.append_here(archive::decode(&request)?).await)) }
        });
    }
}

/// Calls `start` at once, and gives what it passes to its callback.
fn answer<S: FnOnce(Done)>(start: S) -> impl Future<Output = Result<u64, Fault>> + use<S> {
    let (sender, answer) = oneshot::channel();
    start(Box::new(|result| drop(sender.send(result))));
    async { answer.await.unwrap_or_else(|_| Err(Fault::unavailable("the node stopped before it answered"))) }
}

fn encode(value: &impl archive::Encode) -> Bytes {
    let mut bytes = Vec::new();
    archive::append(&mut bytes, value);
    bytes.into()
}
