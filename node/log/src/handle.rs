//! The handle through which the rest of the node uses the log.

use std::sync::Arc;

use bytes::Bytes;
use fascicle_wire::Fault;
use fascicle_wire::api::{ThreadInfo, ThreadList};
use fascicle_wire::journal::{Read, RequestId, Slice, Table, Write, Written};
use futures_util::future::try_join_all;
use tokio::sync::{oneshot, watch};

use crate::cluster::{Cluster, Rebuild};
use crate::local::Local;
use crate::propose::now_ms;
use crate::query::{Answer, Query};
use crate::raft::ShardId;
use crate::tail::Watch;
use crate::{MetaChange, OpenError, Options, erase, ids, scan};

/// The replicated log, the same on one node or many. Every read sees all that was acknowledged before it was called.
#[derive(Clone)]
pub struct Log {
    pub(crate) local: Arc<Local>,
    pub(crate) cluster: Arc<Cluster>,
    _running: Arc<AbortOnDrop>,
}

struct AbortOnDrop(Arc<Local>);

/// Asks a shard, and takes the one kind of answer that the query has.
macro_rules! ask {
    ($log:expr, $shard:expr, $query:expr => $kind:ident) => {
        match $log.cluster.ask($shard, $query).await? {
            Answer::$kind(answer) => Ok(answer),
            _ => Err(Fault::internal("a replica answered another question")),
        }
    };
}

impl Log {
    /// Locks the folder, and returns once the node can serve what it has stored.
    ///
    /// A member whose storage is damaged sets it aside and is rebuilt from its peers, if they can do without it.
    pub async fn open(options: Options) -> Result<Self, OpenError> {
        match Self::start(options.clone()).await {
            Err(OpenError::Damaged(what)) => Rebuild::begin(&options, what).await?,
            started => return started,
        }
        Self::start(options).await
    }

    async fn start(mut options: Options) -> Result<Self, OpenError> {
        let local = Local::open(&options).await?;
        let _running = Arc::new(AbortOnDrop(local.clone()));
        let rebuild = Rebuild::pending(&options.dir)?;
        options.join = rebuild.as_ref().map(|rebuild| rebuild.invitation.clone()).or(options.join);
        let cluster = Cluster::start(local.clone(), &options).await?;
        if let Some(rebuild) = rebuild {
            rebuild.finish(&cluster);
        }
        local.spawn_vital(scan::run(local.clone(), options.scan_every));
        local.spawn_vital(erase::run(local.clone(), options.erase_every));
        Ok(Self { local, cluster, _running })
    }

    /// Hands over what this node leads, and checkpoints. Dropping the last handle without it is as safe as a crash.
    pub async fn shutdown(&self) {
        self.cluster.leave().await;
        self.local.shutdown().await;
    }

    /// Resolves, with the cause, if storage fails or this node is removed from its cluster. The node must then exit.
    pub async fn failure(&self) -> String {
        self.local.storage.health.failure().await
    }

    /// Whether this node has found damage in its history.
    pub fn is_damaged(&self) -> bool {
        self.local.storage.health.damage().is_some()
    }

    pub fn shard_count(&self) -> u16 {
        self.cluster.shard_count()
    }

    /// A minted id names its shard. Any other is hashed.
    #[inline]
    pub fn shard_of(&self, thread: &str) -> ShardId {
        ids::shard_of(thread, self.shard_count())
    }

    /// The shard for a create that has no id, given its agent and name, or its idempotency key.
    pub fn shard_for(&self, route: &[u8]) -> ShardId {
        ids::shard_for(route, self.shard_count())
    }

    /// A new URL-safe id in `shard`, or in any.
    pub fn mint_id(&self, shard: Option<ShardId>) -> String {
        ids::mint(shard.unwrap_or_else(|| fastrand::u16(..self.shard_count())), now_ms())
    }

    /// An id in `shard` that is the same whenever `seed` is.
    pub fn derive_id(&self, shard: ShardId, seed: &[u8]) -> String {
        ids::derive(shard, seed)
    }

    /// Queues a write without blocking, in the order of the calls. `done` may run on a log thread, so it must be quick.
    ///
    /// A write without a fence goes to the owner from any node, and is refused as `Busy` when too many wait. A fenced
    /// one is taken only by the owner at that epoch.
    #[inline]
    pub fn submit(&self, write: Write, done: impl FnOnce(Result<Written, Fault>) + Send + 'static) {
        self.cluster.submit(self.shard_of(&write.thread), write, Box::new(done));
    }

    pub async fn write(&self, write: Write) -> Result<Written, Fault> {
        let (sender, written) = oneshot::channel();
        self.submit(write, |result| drop(sender.send(result)));
        written.await.map_err(|_| Fault::unavailable("the node stopped during the write"))?
    }

    /// The earlier answer to a request, or the refusal that a write without a fence would get for it.
    pub async fn recall(&self, thread: &str, request: &RequestId) -> Result<Option<Written>, Fault> {
        ask!(self, self.shard_of(thread), Query::Recall { thread: thread.into(), request: request.clone() } => Recalled)
    }

    pub async fn thread(&self, id: &str) -> Result<ThreadInfo, Fault> {
        ask!(self, self.shard_of(id), Query::Thread(id.into()) => Thread)
    }

    /// Threads in the order of their ids.
    pub async fn threads(&self, after: Option<&str>, limit: usize) -> Result<ThreadList, Fault> {
        let (mut threads, wanted) = (Vec::<ThreadInfo>::new(), limit.saturating_add(1));
        // Threads are spread evenly, so each shard is first asked for little more than its share.
        let mut share = (wanted / usize::from(self.shard_count()) / 2 * 3).saturating_add(8);
        while threads.len() < wanted {
            share = share.min(wanted - threads.len());
            let after = threads.last().map(|last| &*last.id).or(after).map(str::to_owned);
            let query = &Query::Threads { after, limit: narrow(share) };
            let shards =
                (0..self.shard_count()).map(|shard| async move { ask!(self, shard, query.clone() => Threads) });
            let answers = try_join_all(shards).await?;
            let complete_to =
                answers.iter().filter_map(|answer| answer.get(share - 1)).map(|last| last.id.clone()).min();
            let is_complete = |thread: &ThreadInfo| complete_to.as_ref().is_none_or(|end| thread.id <= *end);
            threads.extend(answers.into_iter().flatten().filter(is_complete));
            threads.sort_by(|a, b| a.id.cmp(&b.id));
            if complete_to.is_none() {
                break;
            }
            share = share.saturating_mul(2);
        }
        let has_more = threads.len() > limit;
        threads.truncate(limit);
        let next_cursor = threads.last().map(|last| &*last.id).or(after).map(str::to_owned);
        Ok(ThreadList { threads, next_cursor, has_more })
    }

    pub async fn read(&self, read: Read) -> Result<Slice, Fault> {
        let shard = self.shard_of(&read.thread);
        // Entries never change, so a full page is right from any replica, however far behind it is.
        if let Some(group) = self.local.group(shard).filter(|group| !group.is_authoritative())
            && let Ok(Answer::Slice(slice)) = group.query(Query::Read(read.clone())).await
            && slice.through < slice.head
        {
            return Ok(slice);
        }
        ask!(self, shard, Query::Read(read) => Slice)
    }

    /// A hold on the thread's tail, which stands at the head and is fed from then on.
    pub async fn watch(&self, thread: &str) -> Result<Watch, Fault> {
        // Register first: an entry committed during the read would otherwise wake nobody.
        let watch = self.local.tails().watch(thread);
        let info = self.thread(thread).await?;
        watch.tail().advance(info.seq, info.closed);
        self.cluster.keep_fed(watch.tail());
        Ok(watch)
    }

    pub async fn note(&self, table: Table, thread: &str, key: &str) -> Result<Option<Bytes>, Fault> {
        ask!(self, self.shard_of(thread), Query::Note { table, thread: thread.into(), key: key.into() } => Note)
    }

    /// A thread's notes in the order of their keys.
    pub async fn notes(
        &self,
        table: Table,
        thread: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<(String, Bytes)>, Fault> {
        let after = after.map(|key| (thread.to_owned(), key.to_owned()));
        let query = Query::Notes { table, thread: Some(thread.into()), after, limit: narrow(limit) };
        let notes = ask!(self, self.shard_of(thread), query => Notes)?;
        Ok(notes.into_iter().map(|(_, key, value)| (key, value)).collect())
    }

    /// A shard's notes, each with its thread and key, that come after those in `after`.
    pub async fn scan_notes(
        &self,
        shard: ShardId,
        table: Table,
        after: Option<(&str, &str)>,
        limit: usize,
    ) -> Result<Vec<(String, String, Bytes)>, Fault> {
        let after = after.map(|(thread, key)| (thread.to_owned(), key.to_owned()));
        ask!(self, shard, Query::Notes { table, thread: None, after, limit: narrow(limit) } => Notes)
    }

    /// `Some(epoch)` from when this node's claim on the shard is applied until it is lost.
    pub fn ownership(&self, shard: ShardId) -> watch::Receiver<Option<u64>> {
        self.local.ownership(shard)
    }

    /// From this node's copy of the metadata, which may be a moment behind.
    pub fn meta_get(&self, key: &str) -> Option<Bytes> {
        self.local.meta().get(key)
    }

    pub fn meta_scan(&self, prefix: &str) -> Vec<(String, Bytes)> {
        self.local.meta().scan(prefix)
    }

    /// The changes are in this node's copy when it returns. It is a `Conflict` if an `expect` fails.
    pub async fn meta_write(&self, changes: Vec<MetaChange>) -> Result<(), Fault> {
        self.cluster.write_meta(changes).await
    }

    /// Waits until this node's copy of the metadata has all that was acknowledged before the call.
    pub async fn meta_sync(&self) -> Result<(), Fault> {
        self.cluster.sync_meta().await
    }

    /// Changes whenever this node's copy of the metadata does.
    pub fn meta_changes(&self) -> watch::Receiver<u64> {
        self.local.meta().changes()
    }
}

fn narrow(limit: usize) -> u32 {
    limit.try_into().unwrap_or(u32::MAX)
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
