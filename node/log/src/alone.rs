//! A cluster of one node.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::Fault;
use fascicle_wire::journal::Write;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{AppendEntriesRequest, AppendResult, SnapshotResponse, VoteRequest, VoteResponse};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use tokio::sync::watch;

use crate::cluster::Identity;
use crate::group::Group;
use crate::local::Local;
use crate::propose::Done;
use crate::query::{Answer, Query};
use crate::raft::{GroupId, META, NodeId, ShardId, Snapshot, TypeConfig, Vote};
use crate::store::SnapshotData;
use crate::{Log, MetaChange, OpenError, Options};

pub(crate) struct Cluster {
    local: Arc<Local>,
    identity: Identity,
    shards: u16,
    peer_address: SocketAddr,
    addresses: watch::Sender<Vec<String>>,
}

impl Cluster {
    pub async fn start(local: Arc<Local>, options: &Options) -> Result<Arc<Self>, OpenError> {
        let host = options.advertise.clone().unwrap_or_else(|| "127.0.0.1".into());
        let identity = Identity::load_or_create(&options.dir, std::slice::from_ref(&host))?;
        let node = identity.node_id();
        start_group(&local, node, META).await?;
        let stored = local.meta().get("cluster/shards").and_then(|text| str::from_utf8(&text).ok()?.parse().ok());
        let shards = stored.unwrap_or(options.shards);
        if stored.is_none() {
            let value = Some(shards.to_string().into());
            local.write_meta(&[MetaChange { key: "cluster/shards".into(), value, expect: None }]).await?;
        }
        futures_util::future::try_join_all((0..shards).map(|shard| start_group(&local, node, shard))).await?;
        let addresses = watch::Sender::new(vec![format!("{host}:{}", options.client_port)]);
        Ok(Arc::new(Self { local, identity, shards, peer_address: options.peer_listen, addresses }))
    }

    pub fn shard_count(&self) -> u16 {
        self.shards
    }

    pub fn forward(&self, shard: ShardId, _: Write, done: Done) {
        done(Err(Fault::unavailable(format_args!("shard {shard} has no owner just now"))));
    }

    pub async fn ask(&self, shard: ShardId, query: Query) -> Result<Answer, Fault> {
        let group = self.group(shard)?;
        group.wait_applied(group.barrier().await?).await;
        group.query(query).await
    }

    pub async fn write_meta(&self, changes: Vec<MetaChange>) -> Result<(), Fault> {
        self.local.write_meta(&changes).await.map(drop)
    }

    pub async fn sync_meta(&self) -> Result<(), Fault> {
        self.group(META)?.barrier().await.map(drop)
    }

    fn group(&self, id: GroupId) -> Result<Arc<Group>, Fault> {
        self.local.group(id).ok_or_else(|| Fault::unavailable("the node is stopping"))
    }
}

async fn start_group(local: &Arc<Local>, node: NodeId, id: GroupId) -> Result<(), OpenError> {
    let group = local.start_group(node, id, Nobody).await?;
    if !group.raft.is_initialized().await.map_err(Fault::internal)? {
        group.raft.initialize(BTreeSet::from([node])).await.map_err(Fault::internal)?;
    }
    let mut ownership = local.ownership(id);
    tokio::select! {
        _ = ownership.wait_for(Option::is_some) => Ok(()),
        reason = local.storage.health.failure() => Err(Fault::internal(reason).into()),
    }
}

impl Log {
    pub fn identity(&self) -> Identity {
        self.cluster.identity.clone()
    }

    pub fn peer_address(&self) -> SocketAddr {
        self.cluster.peer_address
    }

    pub fn owner(&self, _: ShardId) -> Option<NodeId> {
        Some(self.cluster.identity.node_id())
    }

    pub fn lease_remaining(&self, shard: ShardId) -> Option<Duration> {
        self.ownership(shard).borrow().map(|_| Duration::MAX)
    }

    pub fn client_addresses(&self) -> watch::Receiver<Vec<String>> {
        self.cluster.addresses.subscribe()
    }

    pub async fn call(&self, node: NodeId, _service: u8, _request: Bytes) -> Result<Bytes, Fault> {
        Err(Fault::unavailable(format_args!("node {node} is not a peer")))
    }

    pub fn serve<F>(&self, _service: u8, _handler: impl Fn(Bytes) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Bytes, Fault>> + Send + 'static,
    {
    }
}

struct Nobody;

fn unreachable() -> Unreachable<TypeConfig> {
    Unreachable::new(&std::io::Error::other("this node has no peers"))
}

impl RaftNetworkFactory<TypeConfig> for Nobody {
    type Network = Self;

    async fn new_client(&mut self, _: NodeId, _: &EmptyNode) -> Self {
        Self
    }
}

impl RaftNetworkV2<TypeConfig> for Nobody {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        _: AppendEntriesRequest<TypeConfig>,
        _: RPCOption,
    ) -> Result<AppendResult<TypeConfig>, RPCError<TypeConfig>> {
        Err(unreachable().into())
    }

    async fn vote(
        &mut self,
        _: VoteRequest<TypeConfig>,
        _: RPCOption,
    ) -> Result<VoteResponse<TypeConfig>, RPCError<TypeConfig>> {
        Err(unreachable().into())
    }

    async fn full_snapshot(
        &mut self,
        _: Vote,
        _: Snapshot,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<TypeConfig>, StreamingError<TypeConfig>> {
        Err(unreachable().into())
    }
}
