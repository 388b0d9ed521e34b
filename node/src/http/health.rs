//! What supervisors, load balancers and Prometheus ask.

use axum::extract::State;
use axum::http::header;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use fascicle_wire::Fault;
use fascicle_wire::api::Scope;
use serde_json::{Value, json};

use super::{Answer, guard};
use crate::Service;
use crate::metrics::Page;

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/healthz", get(async || Json(json!({"status": "alive"}))))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
}

/// Ready means that a write to any thread has somewhere to go.
async fn ready(State(service): State<Service>) -> Answer<Json<Value>> {
    if service.is_stopping() {
        return Err(Fault::unavailable("the node is stopping").into());
    }
    match ownerless_shards(&service) {
        0 => Ok(Json(json!({"status": "ready"}))),
        count => Err(Fault::unavailable(format_args!("{count} shards have no owner that this node can reach")).into()),
    }
}

async fn metrics(State(service): State<Service>, parts: Parts) -> Answer {
    if !service.settings().listen.ip().is_loopback() {
        guard::admit(&service, &parts).await?.has(Scope::Read)?;
    }
    let (log, mut page) = (service.log(), Page::default());
    page.family("build_info", "gauge", "The release that this node runs");
    page.sample(format_args!("build_info{{version=\"{}\"}}", env!("CARGO_PKG_VERSION")), 1);
    let owned = (0..log.shard_count()).filter(|&shard| log.ownership(shard).borrow().is_some()).count();
    page.gauge("members", "Nodes in the cluster", log.client_addresses().borrow().len());
    page.gauge("protected", "1 if any one node can fail and nothing is lost", u8::from(log.status().await.protected));
    page.gauge("damaged", "1 if this node has found damage in its history", u8::from(log.is_damaged()));
    page.gauge("shards_owned", "Shards whose threads run on this node", owned);
    page.gauge("shards_ownerless", "Shards with no owner that this node knows of", ownerless_shards(&service));
    page.gauge("threads_awake", "Threads that have an actor on this node", service.actors().awake_threads());
    if let Some(bytes) = resident_bytes() {
        page.gauge("resident_bytes", "The process's resident memory", bytes);
    }
    service.metrics().render(&mut page);
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], page.0).into_response())
}

fn ownerless_shards(service: &Service) -> usize {
    (0..service.log().shard_count()).filter(|&shard| service.log().owner(shard).is_none()).count()
}

fn resident_bytes() -> Option<usize> {
    let pages: usize = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size())
}
