//! Answers the other nodes, and carries the calls of the layers above.

use std::sync::Arc;

use bytes::Bytes;
use fascicle_wire::{Code, Fault, archive};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use tokio_util::task::AbortOnDropHandle;

use super::Cluster;
use super::request::Request;
use super::start::Admission;
use crate::peer::{Application, Exchange, Host, Lane};
use crate::raft::{META, NodeId};

pub(super) type Service = Arc<dyn Fn(Bytes) -> BoxFuture<'static, Result<Bytes, Fault>> + Send + Sync>;

impl Host for Cluster {
    type Admission = Admission;

    async fn answer(self: Arc<Self>, from: NodeId, mut exchange: Exchange) {
        // A reply that cannot be sent is the caller's fault to report.
        _ = self.stopped.run_until_cancelled(self.dispatch(from, &mut exchange)).await;
    }

    async fn admit(self: Arc<Self>, key: String, application: Application) -> Result<Admission, Fault> {
        self.consider(key, application).await
    }
}

impl Cluster {
    async fn dispatch(&self, from: NodeId, exchange: &mut Exchange) -> Result<(), Fault> {
        let (request, body) = exchange.receive().await?;
        match request {
            Request::Append(group) => say(exchange, self.append(group, body).await).await,
            Request::Vote { group, pre, request } => say(exchange, self.vote(group, pre, request).await).await,
            Request::TransferLeader(group, request) => say(exchange, self.take_leadership(group, request).await).await,
            Request::Snapshot(group) => {
                let installed = self.install(group, body, exchange).boxed().await;
                say(exchange, installed).await
            }
            Request::Report(report) => {
                self.hear(from, *report);
                say(exchange, Ok(self.addressed(self.report(), from))).await
            }
            Request::Step { group, membership, step } => {
                let taken = self.take_step(group, membership, step).boxed().await;
                say(exchange, taken.map(|()| self.report())).await
            }
            Request::Forward(shard) => give(exchange, self.take_forwarded(shard, &body).await).await,
            Request::Query(group) => give(exchange, self.take_query(group, &body).boxed().await).await,
            Request::WriteMeta => say(exchange, self.local.write_meta(&archive::decode::<Vec<_>>(&body)?).await).await,
            Request::MetaIndex => say(exchange, async { self.replica(META)?.barrier().await }.await).await,
            Request::Feed { thread, after } => {
                let abandoned = exchange.abandoned();
                tokio::select! {
                    ended = self.supply(&thread, after, exchange).boxed() => say(exchange, ended).await,
                    () = abandoned => Ok(()),
                }
            }
            Request::Backup(group) => self.supply_backup(group, exchange).boxed().await,
            Request::Reinvite => say(exchange, self.reinvite(from).boxed().await).await,
            Request::Call(service) => {
                let abandoned = exchange.abandoned();
                tokio::select! {
                    answer = self.call_here(service, body) => give(exchange, answer).await,
                    () = abandoned => Ok(()),
                }
            }
        }
    }

    pub fn serve<F>(&self, service: u8, handler: impl Fn(Bytes) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Bytes, Fault>> + Send + 'static,
    {
        let runtime = tokio::runtime::Handle::current();
        let spawn = move |body| {
            let task = AbortOnDropHandle::new(runtime.spawn(handler(body)));
            async { task.await.map_err(Fault::unavailable)? }.boxed()
        };
        self.services.write().insert(service, Arc::new(spawn));
    }

    pub async fn call(&self, node: NodeId, service: u8, body: Bytes) -> Result<Bytes, Fault> {
        if node == self.me {
            return self.call_here(service, body).await;
        }
        let mut exchange =
            self.peers.open(node, Lane::Requests).await.map_err(|why| Fault::new(Code::NotOwner, why))?;
        exchange.send_last(&Request::Call(service), &[body]).await?;
        Ok(exchange.reply::<()>().await?.1)
    }

    async fn call_here(&self, service: u8, body: Bytes) -> Result<Bytes, Fault> {
        let handler = self.services.read().get(&service).cloned();
        let starting = || Fault::new(Code::NotOwner, format_args!("node {} is still starting", self.me));
        handler.ok_or_else(starting)?(body).await
    }
}

async fn say(exchange: &mut Exchange, head: Result<impl Serialize, Fault>) -> Result<(), Fault> {
    exchange.send_last(&head, &[]).await
}

async fn give(exchange: &mut Exchange, body: Result<Bytes, Fault>) -> Result<(), Fault> {
    exchange.send_last(&body.as_ref().map(drop), body.as_ref().map_or(&[], std::slice::from_ref)).await
}
