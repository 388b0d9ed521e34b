//! The log, as the actors see it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fascicle_actors::{Done, Journal};
use fascicle_log::Log;
use fascicle_log::tail::Position;
use fascicle_wire::Fault;
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::{Read, RequestId, Slice, Table, Write, Written};

use crate::{Metrics, Service};

/// The peer service on which one node's actors reach another's.
const ACTORS_SERVICE: u8 = 0x18;

impl Service {
    pub(super) fn offer_actors(&self) {
        let service = self.downgrade();
        self.log().serve(ACTORS_SERVICE, move |request: Bytes| {
            let service = service.upgrade();
            async move {
                let service = service?;
                let actors = service.actors().clone();
                service.detached(async move { actors.answer_peer(&request).await }).await
            }
        });
    }
}

pub struct LogJournal {
    pub log: Log,
    pub metrics: Arc<Metrics>,
}

/// Every write of entries passes here, to be counted.
#[inline]
pub fn submit(
    log: &Log,
    metrics: &Arc<Metrics>,
    write: Write,
    done: impl FnOnce(Result<Written, Fault>) + Send + 'static,
) {
    let Some(started) = metrics.writing(write.batch.count()) else { return log.submit(write, done) };
    let metrics = metrics.clone();
    log.submit(write, move |result| {
        if result.is_ok() {
            metrics.commits.record(started.elapsed());
        }
        done(result);
    });
}

#[async_trait]
impl Journal for LogJournal {
    fn shard_of(&self, thread: &str) -> u16 {
        self.log.shard_of(thread)
    }

    fn mint_id(&self, shard: Option<u16>) -> String {
        self.log.mint_id(shard)
    }

    fn derive_id(&self, shard: u16, seed: &[u8]) -> String {
        self.log.derive_id(shard, seed)
    }

    async fn ask_owner(&self, shard: u16, request: Bytes) -> Result<Bytes, Fault> {
        let owner = self.log.owner(shard).filter(|owner| *owner != self.log.identity().node_id());
        let owner = owner.ok_or_else(|| Fault::unavailable(format_args!("shard {shard} is between owners")))?;
        self.log.call(owner, ACTORS_SERVICE, request).await
    }

    fn submit(&self, write: Write, done: Done) {
        submit(&self.log, &self.metrics, write, done);
    }

    async fn recall(&self, thread: &str, request: &RequestId) -> Result<Option<Written>, Fault> {
        self.log.recall(thread, request).await
    }

    async fn thread(&self, id: &str) -> Result<ThreadInfo, Fault> {
        self.log.thread(id).await
    }

    async fn read(&self, read: Read) -> Result<Slice, Fault> {
        self.log.read(read).await
    }

    async fn wait_past(&self, thread: &str, seq: u64) -> Result<(), Fault> {
        match self.log.watch(thread).await?.next(seq, 0).await {
            (_, Position::Failed(fault)) => Err(fault),
            _ => Ok(()),
        }
    }

    async fn note(&self, table: Table, thread: &str, key: &str) -> Result<Option<Bytes>, Fault> {
        self.log.note(table, thread, key).await
    }

    async fn notes(
        &self,
        table: Table,
        thread: &str,
        after_key: Option<&str>,
        limit: usize,
    ) -> Result<Vec<(String, Bytes)>, Fault> {
        self.log.notes(table, thread, after_key, limit).await
    }

    async fn scan_notes(
        &self,
        shard: u16,
        table: Table,
        after: Option<(&str, &str)>,
        limit: usize,
    ) -> Result<Vec<(String, String, Bytes)>, Fault> {
        self.log.scan_notes(shard, table, after, limit).await
    }

    fn lease_remaining(&self, shard: u16) -> Option<Duration> {
        self.log.lease_remaining(shard)
    }
}
