//! Raft's messages, as they are sent. `replica` receives them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::Fault;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::request::Request;
use crate::peer::{Lane, Peers, SILENCE};
use crate::raft::{GroupId, LogId, NodeId, Snapshot, TypeConfig, Vote, codec, group_name};
use crate::store::SnapshotData;

/// An append takes no further entry past this size, so that one group's backlog leaves room for the others.
const APPEND_BYTES: usize = 2 << 20;

/// [`AppendResult`], in a form that can be sent.
#[derive(Serialize, Deserialize)]
pub(super) enum Appended {
    Through(Option<LogId>),
    Conflict(LogId, Option<Vec<LogId>>),
    HigherVote(Vote),
}

/// Counts the elections that this node begins because a leader fell silent.
#[derive(Default)]
pub(super) struct Elections(Mutex<(u64, foldhash::HashMap<GroupId, u64>)>);

impl Elections {
    pub fn count(&self) -> u64 {
        self.0.lock().0
    }

    fn note(&self, group: GroupId, term: u64) {
        let (count, terms) = &mut *self.0.lock();
        *count += u64::from(terms.insert(group, term) != Some(term));
    }
}

/// How one group reaches its other replicas.
#[derive(Clone)]
pub(crate) struct Network {
    pub(super) peers: Arc<Peers>,
    pub(super) elections: Arc<Elections>,
    pub(super) group: GroupId,
}

pub(crate) struct Remote {
    network: Network,
    node: NodeId,
    /// For appends.
    lane: Lane,
}

impl RaftNetworkFactory<TypeConfig> for Network {
    type Network = Remote;

    async fn new_client(&mut self, node: NodeId, _: &EmptyNode) -> Remote {
        Remote { network: self.clone(), node, lane: Lane::Replication }
    }

    async fn new_heartbeat_client(&mut self, node: NodeId, _: &EmptyNode) -> Remote {
        Remote { network: self.clone(), node, lane: Lane::Control }
    }
}

impl Remote {
    async fn ask<T: DeserializeOwned>(
        &self,
        lane: Lane,
        request: &Request,
        body: &[Bytes],
    ) -> Result<T, RPCError<TypeConfig>> {
        let asking = self.network.peers.ask(self.node, lane, request, body);
        let answer = match lane {
            // Raft never withdraws these, and an old answer is of no use to it.
            Lane::Control => tokio::time::timeout(SILENCE, asking).await.map_err(|late| Unreachable::new(&late))?,
            _ => asking.await,
        };
        Ok(answer.map_err(|fault| Unreachable::new(&fault))?.0)
    }

    async fn stream(&self, vote: Vote, snapshot: Snapshot) -> Result<SnapshotResponse<TypeConfig>, Fault> {
        let mut exchange = self.network.peers.open(self.node, Lane::Replication).await?;
        let mut position = Vec::new();
        codec::put_vote(&mut position, &vote);
        codec::put_snapshot_meta(&mut position, &snapshot.meta);
        exchange.send(&Request::Snapshot(self.network.group), &[position.into()]).await?;
        tracing::info!("sending a snapshot of {} to node {}", group_name(self.network.group), self.node);
        let chunks = snapshot.snapshot.into_chunks();
        while let Ok(chunk) = chunks.recv_async().await {
            exchange.send(&(), &[chunk.map_err(Fault::internal)?]).await?;
        }
        exchange.send_last(&(), &[]).await?;
        Ok(exchange.reply().await?.0)
    }
}

impl RaftNetworkV2<TypeConfig> for Remote {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<TypeConfig>,
        _: RPCOption,
    ) -> Result<AppendResult<TypeConfig>, RPCError<TypeConfig>> {
        let mut body = Vec::new();
        codec::put_vote(&mut body, &request.vote);
        codec::put_log_id(&mut body, request.prev_log_id.as_ref());
        codec::put_log_id(&mut body, request.leader_commit.as_ref());
        for entry in &request.entries {
            codec::put_entry(&mut body, entry);
            if body.len() >= APPEND_BYTES {
                break;
            }
        }
        Ok(match self.ask(self.lane, &Request::Append(self.network.group), &[body.into()]).await? {
            Appended::Through(log_id) => Ok(log_id),
            Appended::Conflict(log_id, hint) => {
                Err(AppendError::Conflict { log_id, hint: hint.map(ConflictHint::new) })
            }
            Appended::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<TypeConfig>,
        _: RPCOption,
    ) -> Result<VoteResponse<TypeConfig>, RPCError<TypeConfig>> {
        let group = self.network.group;
        if request.leadership_transfer_from.is_none() {
            self.network.elections.note(group, request.vote.leader_id.term);
        }
        self.ask(Lane::Control, &Request::Vote { group, pre: false, request }, &[]).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<TypeConfig>,
        _: RPCOption,
    ) -> Result<VoteResponse<TypeConfig>, RPCError<TypeConfig>> {
        self.ask(Lane::Control, &Request::Vote { group: self.network.group, pre: true, request }, &[]).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<TypeConfig>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<TypeConfig>, RPCError<TypeConfig>> {
        self.ask(Lane::Control, &Request::TransferLeader(self.network.group, request), &[]).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<TypeConfig>, StreamingError<TypeConfig>> {
        tokio::select! {
            answer = self.stream(vote, snapshot) => Ok(answer.map_err(|fault| Unreachable::new(&fault))?),
            closed = cancel => Err(closed.into()),
        }
    }

    /// The link already spaces its dials, and a node that is back should not wait for a long backoff.
    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(Duration::from_millis(200))))
    }
}

impl From<AppendResult<TypeConfig>> for Appended {
    fn from(result: AppendResult<TypeConfig>) -> Self {
        match result {
            Ok(log_id) => Self::Through(log_id),
            Err(AppendError::Conflict { log_id, hint }) => Self::Conflict(log_id, hint.map(|hint| hint.log_ids)),
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}
