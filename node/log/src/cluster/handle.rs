//! The part of the [`Log`] handle that is about nodes.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::cluster::{Invite, Invited, Standing, Status};
use fascicle_wire::journal::RequestId;
use fascicle_wire::{Code, Fault};
use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Identity;
use super::reconcile::MAY_LEAVE;
use super::route::OWNER_WITHIN;
use crate::{Log, NodeId, ShardId};

impl Log {
    pub fn identity(&self) -> Identity {
        self.cluster.identity.clone()
    }

    /// Where this node listens for its peers.
    pub fn peer_address(&self) -> SocketAddr {
        self.cluster.peer_address
    }

    /// Every member's address for clients, this node's first.
    pub fn client_addresses(&self) -> watch::Receiver<Vec<String>> {
        self.cluster.client_addresses.subscribe()
    }

    /// The shard's owner, if this node knows and reaches one. It may be out of date.
    pub fn owner(&self, shard: ShardId) -> Option<NodeId> {
        self.cluster.owner(shard)
    }

    /// [`Self::owner`], waiting through an election. Where no majority can be reached, it says so at once.
    pub async fn await_owner(&self, shard: ShardId) -> Result<NodeId, Fault> {
        self.cluster.await_owner(shard, Instant::now() + OWNER_WITHIN).await
    }

    /// How long this node is sure to be the shard's only owner: `Duration::MAX` for a lone voter.
    pub fn lease_remaining(&self, shard: ShardId) -> Option<Duration> {
        self.cluster.lease_remaining(shard)
    }

    /// Calls what a node, maybe this one, [serves](Self::serve). It waits for as long as that node is alive. After
    /// `NotOwner` the handler has not run; after `Unavailable` it may have.
    pub async fn call(&self, node: NodeId, service: u8, request: Bytes) -> Result<Bytes, Fault> {
        self.cluster.call(node, service, request).await
    }

    /// `handler` runs on the runtime of this call, not on Raft's, and is dropped if its caller gives up. Service 0
    /// is the log's own.
    pub fn serve<F>(&self, service: u8, handler: impl Fn(Bytes) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Bytes, Fault>> + Send + 'static,
    {
        self.cluster.serve(service, handler);
    }

    /// A live node's removal waits until `is_ready` gives true, so that it can pass on what it keeps outside the log.
    pub fn before_removal<F>(&self, is_ready: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = bool> + Send + 'static,
    {
        let answer = |is_ready| if is_ready { Ok(Bytes::new()) } else { Err(Fault::new(Code::Busy, "not yet")) };
        self.serve(MAY_LEAVE, move |_| is_ready().map(answer));
    }

    /// Asks every member. It needs no quorum.
    pub async fn status(&self) -> Status {
        self.cluster.status().await
    }

    pub async fn invite(&self, wish: &Invite, request: Option<RequestId>) -> Result<Invited, Fault> {
        self.cluster.invite(wish.expires_in_s, request).await
    }

    /// Starts or ends the draining of a node. The moves follow.
    pub async fn drain(&self, node: NodeId, draining: bool) -> Result<(), Fault> {
        self.cluster.set_standing(node, if draining { Standing::Draining } else { Standing::Active }).await
    }

    /// Begins the removal of a node. It leaves the status once its replicas have moved.
    pub async fn remove(&self, node: NodeId) -> Result<(), Fault> {
        self.cluster.set_standing(node, Standing::Leaving).await
    }
}
