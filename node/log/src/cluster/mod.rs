//! What makes several nodes one log: who the members are, where each group lives, and how a request reaches its owner.
//!
//! ```text
//! start ─► roster ─► peer ─► network, replica (Raft's messages)
//!                       └──► reports ─► route ─► forward, ask, feed (requests)
//!                               └─────► plan ─► reconcile (moves)
//! ```
//!
//! A lone node runs all of it, with nobody to talk to and no timer running.

mod ask;
mod backup;
mod feed;
mod file;
mod forward;
mod handle;
mod identity;
mod invitation;
mod membership;
mod network;
mod open;
mod plan;
mod pulse;
mod rebuild;
mod reconcile;
mod replica;
mod reports;
mod request;
mod restore;
mod retire;
mod roster;
mod route;
mod serve;
mod start;
mod status;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fascicle_wire::Fault;
use openraft::async_runtime::watch::WatchReceiver;
use openraft::{Instant, RaftMetrics};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

pub use self::backup::Backup;
pub use self::identity::Identity;
pub(crate) use self::rebuild::Rebuild;
pub use self::restore::restore;
#[cfg(test)]
pub(crate) use self::roster::Member;
pub(crate) use self::roster::{Addresses, Members, Roster};
use crate::group::Group;
use crate::local::Local;
use crate::peer::Peers;
use crate::raft::{GroupId, LEASE, META, NodeId, TypeConfig};

/// A leader whose sync takes longer than this hands its groups to others.
const DISK_HANGS_AFTER: Duration = Duration::from_secs(3);

pub(crate) struct Cluster {
    me: NodeId,
    identity: Identity,
    shards: u16,
    dir: PathBuf,
    addresses: Addresses,
    peer_address: SocketAddr,
    replace_after: Duration,
    local: Arc<Local>,
    members: Members,
    peers: Arc<Peers>,
    client_addresses: watch::Sender<Vec<String>>,
    reports: reports::Reports,
    elections: Arc<network::Elections>,
    custody: replica::Custody,
    forwarding: forward::Forwarding,
    feeds: feed::Feeds,
    services: RwLock<BTreeMap<u8, serve::Service>>,
    /// When a move of each group's leader was first and last put off.
    quiet_waits: Mutex<BTreeMap<GroupId, (tokio::time::Instant, tokio::time::Instant)>>,
    /// Held through a handover. Its groups no longer count as led, so a shutdown would otherwise cut it short.
    handing_over: tokio::sync::Mutex<()>,
    /// Set when the handover of a shutdown begins.
    stopping: AtomicBool,
    /// Set while it asks whether it may stop for damage, and once it does.
    retiring: AtomicBool,
    stopped: CancellationToken,
}

impl Cluster {
    pub fn shard_count(&self) -> u16 {
        self.shards
    }

    /// How long this node is sure to be the group's only owner.
    fn lease_remaining(&self, id: GroupId) -> Option<Duration> {
        // A tenth is left for clocks that run at different rates.
        let lease = if self.local.group(id)?.is_sole_voter() { Duration::MAX } else { LEASE * 9 / 10 };
        lease.checked_sub(self.unconfirmed_for(id)?)
    }

    /// How long ago a quorum last confirmed this node, if it owns the group.
    fn unconfirmed_for(&self, id: GroupId) -> Option<Duration> {
        let group = self.local.group(id).filter(|_| self.local.queue(id).is_open())?;
        if group.is_sole_voter() {
            return Some(Duration::ZERO);
        }
        let confirmed = group.raft.metrics().borrow_watched().last_quorum_acked;
        confirmed.map(|at| at.elapsed())
    }

    fn is_unfit(&self) -> bool {
        let storage = &self.local.storage;
        let is_damaged = storage.health.damage().is_some() && !self.others().is_empty();
        let disk_fails = is_damaged || storage.health.is_disk_full() || storage.wal.syncing_for() > DISK_HANGS_AFTER;
        self.stopping.load(Relaxed) || disk_fails
    }

    fn groups(&self) -> impl Iterator<Item = GroupId> + use<> {
        [META].into_iter().chain(0..self.shards)
    }

    fn others(&self) -> Vec<NodeId> {
        self.members.now().present().map(|(node, _)| node).filter(|node| *node != self.me).collect()
    }

    /// Waits until the cluster has had a second member.
    async fn company(&self) {
        _ = self.members.changes().wait_for(|roster| roster.members.len() > 1).await;
    }

    /// Runs a task beside Raft until the node stops.
    fn spawn<F: Future<Output: Send> + Send + 'static>(
        self: &Arc<Self>,
        task: impl FnOnce(Arc<Self>) -> F,
    ) -> JoinHandle<Option<F::Output>> {
        self.local.runtime().spawn(self.stopped.clone().run_until_cancelled_owned(task(self.clone())))
    }

    async fn start_replica(&self, group: GroupId) -> Result<Arc<Group>, crate::OpenError> {
        let network = network::Network { peers: self.peers.clone(), elections: self.elections.clone(), group };
        self.local.start_group(self.me, group, network).await
    }

    fn replica(&self, group: GroupId) -> Result<Arc<Group>, Fault> {
        let absent = || format!("node {} has no replica of {}", self.me, crate::raft::group_name(group));
        self.local.group(group).ok_or_else(|| Fault::new(fascicle_wire::Code::NotOwner, absent()))
    }
}

fn metrics(group: &Group) -> RaftMetrics<TypeConfig> {
    group.raft.metrics().borrow_watched().clone()
}
