//! One running replica: its Raft, its machine, and the task that leads it when it is the leader.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fascicle_wire::{Code, Fault};
use openraft::ReadPolicy;
use openraft::async_runtime::watch::WatchReceiver;
use openraft::metrics::RaftServerMetrics;
use tokio::runtime::Handle;

use crate::limits::check_query;
use crate::machine::Machine;
use crate::propose::{self, Queue};
use crate::query::{Answer, Query};
use crate::raft::{GroupId, Raft, TypeConfig, group_name};
use crate::store::SnapshotReceiver;

const BARRIER_DEADLINE: Duration = Duration::from_secs(5);

pub type Role = RaftServerMetrics<TypeConfig>;

pub struct Group {
    pub id: GroupId,
    pub raft: Raft,
    pub(crate) machine: Arc<Machine>,
    pub(crate) checkpointing: tokio::sync::Mutex<()>,
    runtime: Handle,
    /// The term of this node's last claim. With it, everything that was acknowledged before is applied.
    claimed_term: AtomicU64,
    stopping: AtomicBool,
}

impl Group {
    pub(crate) fn new(id: GroupId, raft: Raft, machine: Arc<Machine>) -> Self {
        let (checkpointing, runtime) = (Default::default(), Handle::current());
        Self { id, raft, machine, checkpointing, runtime, claimed_term: u64::MAX.into(), stopping: false.into() }
    }

    /// Runs until the group stops.
    pub(crate) async fn run(&self, queue: &Queue) {
        propose::lead(self, queue).await;
        if !self.stopping.load(Relaxed) {
            let why = self.raft.is_initialized().await.err().map(|fatal| fatal.to_string()).unwrap_or_default();
            self.machine.storage.health.fail(format_args!("{} stopped: {why}", group_name(self.id)));
        }
    }

    pub(crate) async fn stop(&self) {
        self.stopping.store(true, Relaxed);
        self.raft.shutdown().await.ok();
    }

    /// Waits for a role in which `find` finds something. `None` means that the group has stopped.
    pub async fn role<T>(&self, mut find: impl FnMut(&Role) -> Option<T>) -> Option<T> {
        let mut role = self.raft.server_metrics();
        loop {
            if let Some(found) = find(&role.borrow_and_update()) {
                return Some(found);
            }
            role.changed().await.ok()?;
        }
    }

    /// Whether this node is the only voter, so that nobody else can lead.
    pub fn is_sole_voter(&self) -> bool {
        let role = self.raft.server_metrics();
        let role = role.borrow_watched();
        [&role.membership_config, &role.committed_membership_config]
            .iter()
            .all(|members| members.get_joint_config().iter().flatten().eq([&role.id]))
    }

    /// Whether this replica holds everything acknowledged, without asking anyone.
    pub fn is_authoritative(&self) -> bool {
        // The term is read second: a follower can be made the only voter before it has applied what it was sent.
        self.is_sole_voter() && {
            let vote = self.raft.server_metrics().borrow_watched().vote;
            (vote.leader_id.term, vote.leader_id.node_id) == (self.claimed_term.load(Relaxed), *self.raft.node_id())
        }
    }

    pub(crate) fn set_claimed(&self, term: u64) {
        self.claimed_term.store(term, Relaxed);
    }

    /// On the leader, waits until everything acknowledged before the call is applied, and gives an index that covers it.
    pub async fn barrier(&self) -> Result<u64, Fault> {
        if self.is_authoritative() {
            return Ok(self.machine.last_applied_index());
        }
        let name = || group_name(self.id);
        match tokio::time::timeout(BARRIER_DEADLINE, self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await {
            Ok(Ok(read)) => Ok(read.index()),
            Ok(Err(error)) if error.forward_to_leader().is_some() => {
                Err(Fault::new(Code::NotOwner, format_args!("another node leads {}", name())))
            }
            _ => Err(Fault::unavailable(format_args!("{} has no quorum just now", name()))),
        }
    }

    /// Waits, without a deadline, until the entry at `index` is applied here.
    pub async fn wait_applied(&self, index: u64) {
        self.machine.wait_applied(index).await;
    }

    /// Answers from this replica as it is. A [`barrier`](Self::barrier) before it makes the answer current.
    pub async fn query(&self, query: Query) -> Result<Answer, Fault> {
        check_query(&query)?;
        let answer = match self.machine.query_now(&query) {
            Some(answer) => Ok(answer),
            None => {
                let machine = self.machine.clone();
                self.runtime.spawn_blocking(move || machine.query(&query)).await.map_err(Fault::unavailable)?
            }
        };
        // A replica that is being erased would say that nothing exists.
        if self.stopping.load(Relaxed) {
            return Err(Fault::new(Code::NotOwner, format_args!("{} has left this node", group_name(self.id))));
        }
        answer
    }

    pub fn receive_snapshot(&self) -> SnapshotReceiver {
        let _runtime = self.runtime.enter();
        SnapshotReceiver::start(self.machine.storage.clone(), self.id)
    }
}
