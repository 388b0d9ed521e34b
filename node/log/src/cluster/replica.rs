//! Raft's messages, as they are received, and the end of a replica that its group has let go.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fascicle_wire::Fault;
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockReadGuard};

use super::network::Appended;
use super::reports::Led;
use super::{Cluster, file};
use crate::codec::Reader;
use crate::group::Group;
use crate::peer::Exchange;
use crate::raft::{GroupId, LogId, META, Snapshot, TypeConfig, codec, group_name};

pub(super) const FLOORS_FILE: &str = "erased.json";
/// A replica that a leader has written to this recently may have been taken back.
const UNWANTED_FOR: Duration = Duration::from_secs(2);

/// Keeps the erasing of replicas safe.
pub(super) struct Custody {
    /// For each replica that was erased, the entry that ended its membership.
    ///
    /// A node that slept through that change may still count this one as a voter, and an empty log would vote for it.
    /// Every rightful leader has the entry, so candidates without it are refused.
    floors: Mutex<BTreeMap<GroupId, LogId>>,
    path: PathBuf,
    /// When a leader last wrote to each group. Held shared while one does, and alone while the replica is erased.
    written: BTreeMap<GroupId, RwLock<Mutex<Instant>>>,
}

impl Custody {
    pub fn load(dir: &Path, groups: impl Iterator<Item = GroupId>) -> Result<Self, Fault> {
        let path = dir.join(FLOORS_FILE);
        let written = groups.map(|group| (group, RwLock::new(Mutex::new(Instant::now())))).collect();
        Ok(Self { floors: Mutex::new(file::load(&path)?.unwrap_or_default()), path, written })
    }
}

impl Cluster {
    pub(super) async fn append(&self, group: GroupId, body: Bytes) -> Result<Appended, Fault> {
        let request = decode_append(&body).ok_or_else(malformed)?;
        let (replica, _held) = self.replica_for_leader(group).await?;
        Ok(replica.raft.append_entries(request).await.map_err(Fault::unavailable)?.into())
    }

    pub(super) async fn vote(
        &self,
        group: GroupId,
        pre: bool,
        request: VoteRequest<TypeConfig>,
    ) -> Result<VoteResponse<TypeConfig>, Fault> {
        let raft = self.replica(group)?.raft.clone();
        if request.last_log_id.as_ref() < self.custody.floors.lock().get(&group) {
            return Err(Fault::unavailable("the candidate has missed a change of members"));
        }
        if pre { raft.pre_vote(request).await } else { raft.vote(request).await }.map_err(Fault::unavailable)
    }

    pub(super) async fn take_leadership(
        &self,
        group: GroupId,
        request: TransferLeaderRequest<TypeConfig>,
    ) -> Result<TransferLeaderResponse<TypeConfig>, Fault> {
        self.replica(group)?.raft.handle_transfer_leader(request).await.map_err(Fault::unavailable)
    }

    pub(super) async fn install(
        &self,
        group: GroupId,
        position: Bytes,
        exchange: &mut Exchange,
    ) -> Result<SnapshotResponse<TypeConfig>, Fault> {
        let mut reader = Reader(&position);
        let (vote, meta) =
            codec::get_vote(&mut reader).zip(codec::get_snapshot_meta(&mut reader)).ok_or_else(malformed)?;
        let (replica, _held) = self.replica_for_leader(group).await?;
        let receiver = replica.receive_snapshot();
        let mut bytes = 0;
        loop {
            let ((), chunk) = exchange.receive().await?;
            bytes += chunk.len();
            if chunk.is_empty() || receiver.push(chunk).await.is_err() {
                break;
            }
        }
        let snapshot = receiver.finish().await.map_err(Fault::unavailable)?;
        tracing::info!("received a snapshot of {}: {bytes} bytes", group_name(group));
        let installed = replica.raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await;
        self.advance_tails(&replica).await;
        installed.map_err(Fault::unavailable)
    }

    /// Erases this node's replica if its leader reports that the group has gone on without it.
    pub(super) async fn erase_if_unwanted(&self, id: GroupId, led: &Led) -> Result<(), Fault> {
        let is_out = id != META && led.is_firm && !led.placement.holds(self.me);
        let (true, Some(floor), Some(written)) = (is_out, led.membership, self.custody.written.get(&id)) else {
            return Ok(());
        };
        let (Some(replica), Ok(alone)) = (self.local.group(id), written.try_write()) else { return Ok(()) };
        let own_membership = *super::metrics(&replica).membership_config.log_id();
        if alone.lock().elapsed() < UNWANTED_FOR || own_membership > Some(floor) {
            return Ok(());
        }
        drop(replica);
        let floors = {
            let mut floors = self.custody.floors.lock();
            floors.entry(id).and_modify(|known| *known = floor.max(*known)).or_insert(floor);
            floors.clone()
        };
        let path = self.custody.path.clone();
        tokio::task::spawn_blocking(move || file::save(&path, &floors)).await.map_err(Fault::internal)??;
        tracing::info!("erasing the replica of {}, which has moved to other nodes", group_name(id));
        self.local.remove_group(id).await.map_err(Fault::internal)
    }

    /// A leader's first message makes the replica.
    async fn replica_for_leader(
        &self,
        group: GroupId,
    ) -> Result<(Arc<Group>, RwLockReadGuard<'_, Mutex<Instant>>), Fault> {
        let held = self.custody.written.get(&group).ok_or_else(malformed)?.read().await;
        *held.lock() = Instant::now();
        let replica = match self.local.group(group) {
            Some(replica) => replica,
            None => self.start_replica(group).await.map_err(Fault::unavailable)?,
        };
        Ok((replica, held))
    }
}

fn decode_append(body: &Bytes) -> Option<AppendEntriesRequest<TypeConfig>> {
    let reader = &mut Reader(body);
    let (vote, prev_log_id, leader_commit) =
        (codec::get_vote(reader)?, codec::get_log_id(reader)?, codec::get_log_id(reader)?);
    let entries = std::iter::from_fn(|| (!reader.is_empty()).then(|| codec::get_entry(reader, body)));
    Some(AppendEntriesRequest { vote, prev_log_id, entries: entries.collect::<Option<_>>()?, leader_commit })
}

fn malformed() -> Fault {
    Fault::internal("a peer sent a malformed Raft message")
}
