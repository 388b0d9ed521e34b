//! Writes for shards that another node owns.
//!
//! Each shard has one batch in flight, and what arrives meanwhile is the next. That keeps the order of writes through
//! any change of owner. Under load the batches leave in rounds, as proposals do.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::journal::{Write, Written};
use fascicle_wire::{Code, Fault, archive};
use parking_lot::Mutex;
use rkyv::Archived;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::Cluster;
use super::ask::encode;
use super::request::Request;
use super::route::OWNER_WITHIN;
use crate::limits::check_write;
use crate::peer::Lane;
use crate::propose::{Done, Load, Pace};
use crate::raft::{NodeId, ShardId};

/// A batch takes no further write past this size.
const BATCH_BYTES: usize = 1 << 20;
/// What a waiting write costs beside its entries.
const WRITE_OVERHEAD_BYTES: usize = 256;

type Outcome = Result<Written, Fault>;

pub(super) struct Forwarding {
    shards: Vec<Outbox>,
    pace: Arc<Pace>,
    closed: AtomicBool,
}

#[derive(Default)]
struct Outbox {
    /// Waiting or in flight. While there are any, later writes must follow them even if this node is now the owner.
    unanswered: AtomicUsize,
    waiting: Mutex<VecDeque<(Write, Caller)>>,
    arrived: Notify,
}

/// Answered exactly once, even if it is dropped.
struct Caller {
    done: Option<Done>,
    deadline: Instant,
    cost_bytes: usize,
    /// The round in which it arrived.
    round: u64,
}

impl Caller {
    fn answer(mut self, outcome: Outcome) {
        if let Some(done) = self.done.take() {
            done(outcome);
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if let Some(done) = self.done.take() {
            done(Err(Fault::unavailable("the node stopped during the write, which may or may not be stored")));
        }
    }
}

impl Forwarding {
    pub fn new(shards: u16) -> Self {
        Self { shards: (0..shards).map(|_| Outbox::default()).collect(), pace: Arc::default(), closed: false.into() }
    }

    /// Answers what still waits, and takes no more.
    pub fn close(&self) {
        self.closed.store(true, Release);
        self.shards.iter().for_each(|outbox| drop(std::mem::take(&mut *outbox.waiting.lock())));
    }
}

impl Cluster {
    #[inline]
    pub fn submit(&self, shard: ShardId, write: Write, mut done: Done) {
        if write.fence.is_some() || self.forwarding.shards[usize::from(shard)].unanswered.load(Acquire) == 0 {
            let Some(refused) = self.local.submit(shard, &write, done) else { return };
            done = refused;
        }
        self.forward(shard, write, done);
    }

    fn forward(&self, shard: ShardId, write: Write, done: Done) {
        if write.fence.is_some() {
            return done(Err(not_owner(shard)));
        }
        if self.forwarding.closed.load(Acquire) {
            return done(Err(Fault::unavailable("the node is stopping")));
        }
        let pace = &self.forwarding.pace;
        if pace.is_overloaded() {
            return done(Err(Fault::new(Code::Busy, "too many writes wait for other nodes; slow down and try again")));
        }
        let cost_bytes = match check_write(&write) {
            Ok(bytes) => bytes + WRITE_OVERHEAD_BYTES,
            Err(fault) => return done(Err(fault)),
        };
        let outbox = &self.forwarding.shards[usize::from(shard)];
        let (deadline, round) = (Instant::now() + OWNER_WITHIN, pace.round());
        let caller = Caller { done: Some(done), deadline, cost_bytes, round };
        outbox.unanswered.fetch_add(1, AcqRel);
        let mut waiting = outbox.waiting.lock();
        waiting.push_back((write, caller));
        pace.arrive(cost_bytes);
        if waiting.len() == 1 {
            outbox.arrived.notify_one();
        }
    }

    pub(super) async fn send_forwarded(self: Arc<Self>, shard: ShardId) {
        let (outbox, pace) = (&self.forwarding.shards[usize::from(shard)], &self.forwarding.pace);
        loop {
            let round = pace.round();
            let Some(deadline) = outbox.due(pace) else {
                pace.wait(round, &outbox.arrived).await;
                continue;
            };
            // A write that has waited behind others still gets the time that a handover takes.
            let owner = self.await_owner(shard, deadline.max(Instant::now() + OWNER_WITHIN / 8)).await;
            let (writes, callers) = outbox.next_batch();
            let load = Load { writes: writes.len(), bytes: callers.iter().map(|caller| caller.cost_bytes).sum() };
            pace.depart(load);
            let again = match owner {
                Ok(owner) if owner == self.me => self.submit_here(shard, writes, callers),
                Ok(owner) => self.submit_there(shard, owner, writes, callers).await,
                Err(fault) => {
                    callers.into_iter().for_each(|caller| caller.answer(Err(fault.clone())));
                    Vec::new()
                }
            };
            pace.answer(load);
            outbox.unanswered.fetch_sub(load.writes - again.len(), AcqRel);
            if !again.is_empty() {
                again.iter().for_each(|(_, caller)| pace.arrive(caller.cost_bytes));
                again.into_iter().rev().for_each(|write| outbox.waiting.lock().push_front(write));
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    }

    /// Gives back the writes that were not taken.
    fn submit_here(&self, shard: ShardId, writes: Vec<Write>, callers: Vec<Caller>) -> Vec<(Write, Caller)> {
        let mut batch = writes.into_iter().zip(callers);
        while let Some((write, mut caller)) = batch.next() {
            let done = caller.done.take().expect("it is unanswered");
            if let Some(done) = self.local.submit(shard, &write, done) {
                caller.done = Some(done);
                return [(write, caller)].into_iter().chain(batch).collect();
            }
        }
        Vec::new()
    }

    /// Gives back the writes that are to be sent again.
    async fn submit_there(
        &self,
        shard: ShardId,
        owner: NodeId,
        writes: Vec<Write>,
        callers: Vec<Caller>,
    ) -> Vec<(Write, Caller)> {
        let mut was_sent = false;
        let sending = async {
            let mut exchange = self.peers.open(owner, Lane::Requests).await?;
            was_sent = true;
            exchange.send_last(&Request::Forward(shard), &[encode(&writes)]).await?;
            let outcomes: Vec<Outcome> = archive::decode(&exchange.reply::<()>().await?.1)?;
            let is_whole = outcomes.len() == writes.len();
            is_whole.then_some(outcomes).ok_or_else(|| Fault::internal("a peer answered other writes than it was sent"))
        };
        let (outcomes, was_answered) = match self.unless_replaced(shard, owner, sending).await {
            Ok(outcomes) => (outcomes, true),
            Err(fault) => (vec![Err(fault); writes.len()], false),
        };
        // Only those at the end: an earlier one would land behind a later one that was stored.
        let taken =
            outcomes.iter().rposition(|outcome| !outcome.as_ref().is_err_and(|fault| fault.code == Code::NotOwner));
        let (mut again, now) = (Vec::new(), Instant::now());
        for (index, ((write, caller), outcome)) in writes.into_iter().zip(callers).zip(outcomes).enumerate() {
            // A receipt makes it harmless to repeat a write whose fate is unknown.
            let may_repeat = if was_answered { Some(index) > taken } else { !was_sent || !write.receipts.is_empty() };
            if may_repeat && now < caller.deadline {
                again.push((write, caller));
            } else {
                caller.answer(outcome);
            }
        }
        again
    }

    /// The owner's side.
    pub(super) async fn take_forwarded(&self, shard: ShardId, body: &[u8]) -> Result<Bytes, Fault> {
        let writes = archive::access::<Archived<Vec<Write>>>(body)?;
        let (finished, outcomes) = oneshot::channel();
        let tally = Arc::new(Tally { outcomes: Mutex::new(vec![None; writes.len()]), finished: Some(finished) });
        for (index, write) in writes.iter().enumerate() {
            // One at a time, so that each reuses the memory of the last.
            let (write, tally): (Write, _) = (archive::copy(write)?, tally.clone());
            let done = Box::new(move |outcome| tally.outcomes.lock()[index] = Some(outcome));
            if self.local.submit(shard, &write, done).is_some() {
                break;
            }
        }
        drop(tally);
        let outcomes = outcomes.await.map_err(Fault::internal)?.into_iter();
        let outcomes: Vec<Outcome> = outcomes.map(|outcome| outcome.unwrap_or_else(|| Err(not_owner(shard)))).collect();
        Ok(encode(&outcomes))
    }
}

impl Outbox {
    /// The deadline of the first write, if that may leave.
    fn due(&self, pace: &Pace) -> Option<Instant> {
        let waiting = self.waiting.lock();
        let (_, first) = waiting.front()?;
        pace.lets_go(first.round, Load { writes: 1, bytes: first.cost_bytes }).then_some(first.deadline)
    }

    fn next_batch(&self) -> (Vec<Write>, Vec<Caller>) {
        let (mut waiting, mut bytes) = (self.waiting.lock(), 0);
        let fits = |(_, caller): &&(Write, Caller)| {
            bytes += caller.cost_bytes;
            bytes - caller.cost_bytes < BATCH_BYTES
        };
        let count = waiting.iter().take_while(fits).count();
        waiting.drain(..count).unzip()
    }
}

/// Gathers a batch's outcomes, and sends them when the last write lets go of it.
struct Tally {
    outcomes: Mutex<Vec<Option<Outcome>>>,
    finished: Option<oneshot::Sender<Vec<Option<Outcome>>>>,
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.finished.take().map(|finished| finished.send(std::mem::take(self.outcomes.get_mut())));
    }
}

fn not_owner(shard: ShardId) -> Fault {
    Fault::new(Code::NotOwner, format_args!("the owner of shard {shard} has changed; try again"))
}
