//! Reads, and changes to the metadata, from any node. Each goes to its group's owner, which confirms with a quorum that
//! it still is one, so the answer holds everything that was acknowledged before.

use bytes::Bytes;
use fascicle_wire::{Code, Fault, archive};
use tokio::time::timeout;

use super::Cluster;
use super::request::Request;
use super::route::OWNER_WITHIN;
use crate::MetaChange;
use crate::peer::Lane;
use crate::query::{Answer, Query};
use crate::raft::{META, ShardId};

impl Cluster {
    pub async fn ask(&self, shard: ShardId, query: Query) -> Result<Answer, Fault> {
        if self.local.group(shard).is_some_and(|group| group.is_authoritative()) {
            return self.answer_query(shard, query).await;
        }
        if shard >= self.shards {
            return Err(Fault::bad_request(format_args!("there is no shard {shard}")));
        }
        let query = &query;
        // Boxed, so that a lone node's reads do not carry the room for it.
        Box::pin(self.with_owner(shard, is_passing, |owner| async move {
            if owner == self.me {
                return self.answer_query(shard, query.clone()).await;
            }
            archive::decode(
                &self.peers.ask::<()>(owner, Lane::Requests, &Request::Query(shard), &[encode(query)]).await?.1,
            )
        }))
        .await
    }

    pub async fn write_meta(&self, changes: Vec<MetaChange>) -> Result<(), Fault> {
        let (changes, did_nothing) = (&changes, |fault: &Fault| fault.code == Code::NotOwner);
        let write = self.with_owner(META, did_nothing, |owner| async move {
            if owner == self.me {
                return self.local.write_meta(changes).await;
            }
            let unsent = |fault| Fault::new(Code::NotOwner, fault);
            let mut exchange = self.peers.open(owner, Lane::Requests).await.map_err(unsent)?;
            exchange.send_last(&Request::WriteMeta, &[encode(changes)]).await?;
            Ok(exchange.reply().await?.0)
        });
        match write.await {
            Ok(index) => self.await_meta(index).await,
            // The caller will look at this node's copy to see what it missed.
            Err(fault) if fault.code == Code::Conflict => self.sync_meta().await.and(Err(fault)),
            Err(fault) => Err(fault),
        }
    }

    pub async fn sync_meta(&self) -> Result<(), Fault> {
        let index = self.with_owner(META, is_passing, |owner| async move {
            if owner == self.me {
                return self.replica(META)?.barrier().await;
            }
            Ok(self.peers.ask(owner, Lane::Control, &Request::MetaIndex, &[]).await?.0)
        });
        self.await_meta(index.await?).await
    }

    async fn await_meta(&self, index: u64) -> Result<(), Fault> {
        let behind = |_| Fault::unavailable("this node's copy of the metadata is still catching up; try again");
        timeout(OWNER_WITHIN, self.replica(META)?.wait_applied(index)).await.map_err(behind)
    }

    async fn answer_query(&self, shard: ShardId, query: Query) -> Result<Answer, Fault> {
        let group = self.replica(shard)?;
        group.barrier().await?;
        group.query(query).await
    }

    /// The owner's side.
    pub(super) async fn take_query(&self, shard: ShardId, body: &[u8]) -> Result<Bytes, Fault> {
        Ok(encode(&self.answer_query(shard, archive::decode(body)?).await?))
    }
}

pub(super) fn is_passing(fault: &Fault) -> bool {
    matches!(fault.code, Code::NotOwner | Code::Unavailable)
}

pub(super) fn encode(value: &impl archive::Encode) -> Bytes {
    let mut bytes = Vec::new();
    archive::append(&mut bytes, value);
    bytes.into()
}
