//! An online backup: a snapshot of every group, each from its owner.
//!
//! ```text
//! "fascicle backup 1\n" | header, checksum | the metadata's chunks | shard 0's chunks | shard 1's ...
//! ```
//!
//! After the first line, each part stands behind its length, in four bytes.

use std::io;

use bytes::Bytes;
use fascicle_wire::{Code, Fault};
use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Cluster;
use super::ask::is_passing;
use super::identity::Authority;
use super::request::Request;
use crate::Log;
use crate::folder::FORMAT;
use crate::group::Group;
use crate::peer::{Exchange, Lane};
use crate::raft::{GroupId, META, group_name};
use crate::store::{SnapshotData, is_last_chunk};

pub(super) const MAGIC: &str = "fascicle backup ";

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub shards: u16,
    /// Tokens name the authority, so they stay valid with it.
    pub authority: Authority,
}

/// Everything that was acknowledged before it began. It holds the cluster's secrets.
pub struct Backup {
    pub estimated_bytes: u64,
    pub bytes: BoxStream<'static, Result<Bytes, Fault>>,
}

/// A group's snapshot, which nobody has begun to read.
enum Source {
    Here(Box<SnapshotData>),
    Owner(Exchange),
}

impl Log {
    /// With `this_node` it asks no other, and so needs no quorum, but has only what this node's replicas have applied.
    pub async fn backup(&self, this_node: bool) -> Result<Backup, Fault> {
        let cluster = &self.cluster;
        // Every view is opened before any is read, so that the shards are of nearly one moment. The metadata's comes
        // last, so that it has every agent that a thread names.
        let source = |group| cluster.backup_source(group, this_node);
        let mut sources = try_join_all((0..cluster.shards).map(source)).await?;
        sources.insert(0, source(META).await?);

        let header = Header { shards: cluster.shards, authority: cluster.identity.credentials().authority.clone() };
        let mut header = serde_json::to_vec(&header).map_err(Fault::internal)?;
        header.extend_from_slice(&xxh3_64(&header).to_le_bytes());
        let estimated_bytes = sources.iter().map(|(bytes, _)| bytes).sum();
        let chunks = stream::iter(sources).flat_map(|(_, source)| source.chunks());
        let parts = stream::iter([Ok(Bytes::from(header))]).chain(chunks);
        let framed =
            parts.map_ok(|part| stream::iter([(part.len() as u32).to_le_bytes().to_vec().into(), part].map(Ok)));
        let bytes = stream::iter([Ok(format!("{MAGIC}{FORMAT}\n").into())]).chain(framed.try_flatten()).boxed();
        Ok(Backup { estimated_bytes, bytes })
    }
}

impl Cluster {
    async fn backup_source(&self, group: GroupId, this_node: bool) -> Result<(u64, Source), Fault> {
        let here = |(bytes, data)| (bytes, Source::Here(Box::new(data)));
        if this_node {
            let Some(replica) = self.local.group(group) else {
                let lacking = format_args!("node {} has no replica of {}", self.me, group_name(group));
                return Err(Fault::new(Code::Conflict, lacking));
            };
            return self.applied_snapshot(&replica).await.map(here);
        }
        let open = |owner| async move {
            if owner == self.me {
                return self.fresh_snapshot(group).await.map(here);
            }
            let mut exchange = self.peers.open(owner, Lane::Requests).await?;
            exchange.send(&Request::Backup(group), &[]).await?;
            Ok((exchange.reply().await?.0, Source::Owner(exchange)))
        };
        self.with_owner(group, is_passing, open).await
    }

    /// On the owner: all that is acknowledged, and about its size.
    async fn fresh_snapshot(&self, group: GroupId) -> Result<(u64, SnapshotData), Fault> {
        let replica = self.replica(group)?;
        replica.barrier().await?;
        self.applied_snapshot(&replica).await
    }

    async fn applied_snapshot(&self, replica: &Group) -> Result<(u64, SnapshotData), Fault> {
        let (group, machine) = (replica.id, replica.machine.clone());
        if machine.storage.health.is_disk_full() {
            return Err(Fault::unavailable(format_args!("the disk of node {} is full", self.me)));
        }
        let take = move || {
            machine.checkpoint().inspect_err(|error| machine.storage.fail(error))?;
            io::Result::Ok(machine.space().zip(machine.snapshot()?))
        };
        let taken = self.local.runtime().spawn_blocking(take).await.map_err(Fault::unavailable)?;
        let moved = || Fault::unavailable(format_args!("{} has left node {}", group_name(group), self.me));
        let (space, snapshot) = taken.map_err(Fault::internal)?.ok_or_else(moved)?;
        Ok((space.size_bytes(), snapshot.snapshot))
    }

    pub(super) async fn supply_backup(&self, group: GroupId, exchange: &mut Exchange) -> Result<(), Fault> {
        let (bytes, data) = match self.fresh_snapshot(group).await {
            Ok(snapshot) => snapshot,
            Err(fault) => return exchange.send_last(&Err::<(), _>(fault), &[]).await,
        };
        exchange.send(&Ok::<_, Fault>(bytes), &[]).await?;
        // Chunks that nobody reads yet would fill the connection's window.
        exchange.receive::<()>().await?;
        let mut chunks = Source::Here(Box::new(data)).chunks();
        while let Some(chunk) = chunks.next().await {
            exchange.send(&chunk.as_ref().map(drop), chunk.as_ref().map_or(&[], std::slice::from_ref)).await?;
        }
        Ok(())
    }
}

impl Source {
    fn chunks(self) -> BoxStream<'static, Result<Bytes, Fault>> {
        match self {
            Self::Here(data) => data.into_chunks().into_stream().map_err(Fault::internal).boxed(),
            Self::Owner(exchange) => stream::try_unfold(Some((exchange, false)), next_from_owner).boxed(),
        }
    }
}

/// The exchange, and whether the owner has been told to send.
type Progress = Option<(Exchange, bool)>;

async fn next_from_owner(progress: Progress) -> Result<Option<(Bytes, Progress)>, Fault> {
    let Some((mut exchange, has_begun)) = progress else { return Ok(None) };
    if !has_begun {
        exchange.send_last(&(), &[]).await?;
    }
    let ((), chunk) = exchange.reply().await?;
    let progress = (!is_last_chunk(&chunk)).then_some((exchange, true));
    Ok(Some((chunk, progress)))
}
