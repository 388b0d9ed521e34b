//! The replicas on this node. It knows nothing of other nodes, nor even how many shards there are.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use fascicle_wire::journal::Write;
use fascicle_wire::{Code, Fault};
use futures_util::FutureExt;
use futures_util::future::join_all;
use openraft::RaftNetworkFactory;
use openraft::network::NetSnapshot;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::group::Group;
use crate::health::OpenError;
use crate::limits::{check_meta, check_write};
use crate::machine::Machine;
use crate::meta::Meta;
use crate::propose::{Done, Pace, Queue};
use crate::raft::{self, GroupId, LogStore, MAX_SHARDS, META, NodeId, Raft, ShardId, StateMachine, TypeConfig};
use crate::storage::Storage;
use crate::store::SnapshotData;
use crate::tail::Tails;
use crate::wal::Change;
use crate::{MetaChange, Options, checkpoints};

/// How long a shutdown waits for a step that may be stuck on the disk.
const STOP_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) struct Local {
    pub storage: Arc<Storage>,
    pace: Arc<Pace>,
    /// One for each possible shard, then the metadata's.
    queues: Vec<Arc<Queue>>,
    groups: RwLock<BTreeMap<GroupId, Running>>,
    /// Held while a group starts or stops.
    changing: tokio::sync::Mutex<()>,
    /// Raft has threads of its own, so that serving subscribers cannot cause an election.
    runtime: Mutex<Option<Runtime>>,
    handle: Handle,
}

struct Running {
    group: Arc<Group>,
    task: JoinHandle<()>,
}

impl Local {
    /// Locks the folder and recovers the Raft log. No group runs yet. It runs until [`shutdown`](Self::shutdown).
    pub async fn open(options: &Options) -> Result<Arc<Self>, OpenError> {
        let options = options.clone();
        let storage = spawn_blocking(move || Storage::open(&options))
            .await
            .map_err(|panic| OpenError::Damaged(panic.to_string()))??;
        let workers = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 6));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime =
            runtime.worker_threads(workers).max_blocking_threads(128).thread_name("log").enable_all().build()?;
        let pace = Arc::new(Pace::default());
        let local = Arc::new(Self {
            storage,
            queues: (0..=MAX_SHARDS).map(|_| Arc::new(Queue::new(pace.clone()))).collect(),
            pace,
            groups: RwLock::default(),
            changing: Default::default(),
            handle: runtime.handle().clone(),
            runtime: Mutex::new(Some(runtime)),
        });
        local.spawn_vital(checkpoints::run(local.clone()));
        Ok(local)
    }

    pub fn runtime(&self) -> &Handle {
        &self.handle
    }

    pub fn tails(&self) -> &Arc<Tails> {
        &self.storage.tails
    }

    pub fn meta(&self) -> &Meta {
        &self.storage.meta
    }

    /// The groups of which this node has stored something.
    pub fn stored_groups(&self) -> BTreeSet<GroupId> {
        self.storage.wal.groups().into_iter().chain(self.storage.store.groups()).collect()
    }

    pub fn group(&self, id: GroupId) -> Option<Arc<Group>> {
        self.groups.read().get(&id).map(|running| running.group.clone())
    }

    pub fn groups(&self) -> Vec<Arc<Group>> {
        self.groups.read().values().map(|running| running.group.clone()).collect()
    }

    /// Starts a replica from what is stored, which may be nothing. One that already runs is returned as it is.
    pub async fn start_group<N>(
        self: &Arc<Self>,
        node: NodeId,
        id: GroupId,
        network: N,
    ) -> Result<Arc<Group>, OpenError>
    where
        N: RaftNetworkFactory<TypeConfig>,
        N::Network: NetSnapshot<TypeConfig, SnapshotData = SnapshotData>,
    {
        let local = self.clone();
        let start = self.handle.spawn(async move {
            let _changing = local.changing.lock().await;
            if let Some(group) = local.group(id) {
                return Ok(group);
            }
            let storage = local.storage.clone();
            let log = LogStore::new(id, storage.clone());
            let machine = spawn_blocking(move || Machine::open(id, storage)).await.map_err(std::io::Error::other)??;
            let raft = Raft::new(node, Arc::new(raft::config(id)), network, log, StateMachine(machine.clone())).await;
            let raft = raft.map_err(|error| local.storage.start_error(id, error))?;
            let group = Arc::new(Group::new(id, raft, machine));
            let (running, queue) = (group.clone(), local.queue(id).clone());
            let task = local.spawn_vital(async move { running.run(&queue).await });
            local.groups.write().insert(id, Running { group: group.clone(), task });
            Ok(group)
        });
        start.await.map_err(std::io::Error::other)?
    }

    /// Stops a replica and erases it. Its vote stays.
    pub async fn remove_group(self: &Arc<Self>, id: GroupId) -> std::io::Result<()> {
        let local = self.clone();
        let remove = self.handle.spawn(async move {
            let _changing = local.changing.lock().await;
            let Some(group) = local.stop_group(id).await else { return Ok(()) };
            spawn_blocking(move || group.machine.remove()).await?
        });
        remove.await?
    }

    async fn stop_group(&self, id: GroupId) -> Option<Arc<Group>> {
        let Running { group, task } = self.groups.write().remove(&id)?;
        group.stop().await;
        task.abort();
        task.await.ok();
        self.queue(id).close();
        Some(group)
    }

    /// `Some(epoch)` from when this node's claim on the group is applied until it is lost.
    pub fn ownership(&self, id: GroupId) -> watch::Receiver<Option<u64>> {
        self.queue(id).ownership()
    }

    /// Queues a write, or gives `done` back if this node does not own the shard.
    #[inline]
    pub fn submit(&self, shard: ShardId, write: &Write, done: Done) -> Option<Done> {
        // An actor bounds its own writes, and would have to start again if one were refused.
        match check_write(write).and_then(|bytes| if write.fence.is_some() { Ok(bytes) } else { self.admit(bytes) }) {
            Ok(bytes) => self.queue(shard).push(bytes, |encoder| encoder.push_write(write), done),
            Err(fault) => {
                done(Err(fault));
                None
            }
        }
    }

    /// Commits on the metadata's owner, and gives the entry's index.
    pub async fn write_meta(&self, changes: &[MetaChange]) -> Result<u64, Fault> {
        let (sender, written) = oneshot::channel();
        let done = Box::new(|result| drop(sender.send(result)));
        let bytes = self.admit(check_meta(changes)?)?;
        if self.queue(META).push(bytes, |encoder| encoder.push_meta(changes), done).is_some() {
            return Err(Fault::new(Code::NotOwner, "this node does not lead the metadata"));
        }
        Ok(written.await.map_err(Fault::unavailable)??.seq)
    }

    #[inline]
    fn admit(&self, bytes: usize) -> Result<usize, Fault> {
        if self.storage.health.is_disk_full() {
            return Err(Fault::new(Code::Busy, "the disk is full; writes go on once there is room"));
        }
        if self.pace.is_overloaded() {
            return Err(Fault::new(Code::Busy, "too many writes are waiting for the disk; try again"));
        }
        Ok(bytes)
    }

    #[inline]
    pub fn queue(&self, id: GroupId) -> &Arc<Queue> {
        &self.queues[usize::from(id.min(MAX_SHARDS))]
    }

    /// Runs a task that the node cannot do without.
    pub fn spawn_vital(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        let health = self.storage.health.clone();
        self.handle.spawn(AssertUnwindSafe(task).catch_unwind().map(move |ended| {
            if ended.is_err() {
                health.fail("a task of the log panicked");
            }
        }))
    }

    /// Stops every group and checkpoints it, so that the next start has nothing to replay.
    pub async fn shutdown(&self) {
        let failed = self.storage.health.has_failed();
        self.storage.health.stop();
        let stop = async {
            let _changing = self.changing.lock().await;
            let groups = join_all(self.groups().iter().map(|group| self.stop_group(group.id))).await;
            let saves =
                groups.into_iter().flatten().filter(|_| !failed).map(|group| spawn_blocking(move || save(&group)));
            join_all(saves).await;
            let wal = self.storage.wal.clone();
            spawn_blocking(move || wal.sync_blocking().and_then(|()| wal.reclaim())).await.ok();
        };
        if tokio::time::timeout(STOP_DEADLINE, stop).await.is_err() {
            tracing::warn!("stopped without a last checkpoint, since the disk did not answer");
        }
        if let Some(runtime) = self.halt() {
            spawn_blocking(move || runtime.shutdown_timeout(STOP_DEADLINE)).await.ok();
        }
    }

    /// Stops at once, as a crash would.
    pub fn abort(&self) {
        if let Some(runtime) = self.halt() {
            runtime.shutdown_background();
        }
    }

    fn halt(&self) -> Option<Runtime> {
        self.storage.health.stop();
        let groups = std::mem::take(&mut *self.groups.write());
        groups.values().for_each(|running| running.task.abort());
        self.queues.iter().for_each(|queue| queue.close());
        self.storage.wal.close();
        self.runtime.lock().take()
    }
}

fn save(group: &Group) {
    let applied = group.machine.applied();
    match (group.machine.checkpoint(), applied.last_log_id) {
        (Err(error), _) => tracing::warn!("stopped without a last checkpoint: {error}"),
        (Ok(()), Some(last)) if applied.last_membership.nodes().count() == 1 => {
            group.machine.storage.wal.change(group.id, Change::Purge(last));
        }
        (Ok(()), _) => {}
    }
}
