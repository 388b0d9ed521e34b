//! Creating, listing and deleting threads, and sending them messages.

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use fascicle_actors::{Control, Outcome};
use fascicle_wire::Fault;
use fascicle_wire::api::{Accepted, CreateThread, Created, SendMessage, ThreadInfo, ThreadList};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Answer, Body, Key, Nothing, Path, Query};
use crate::{Caller, Service};

const DEFAULT_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1000;
const HOLDS_READ_AT_ONCE: usize = 32;

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/v1/threads", post(create).get(list))
        .route("/v1/threads/{id}", get(show).delete(delete))
        .route("/v1/threads/{id}/messages", post(send))
}

/// The size of a page, from its `limit`.
pub fn page_size(limit: Option<u32>) -> Result<u32, Fault> {
    Some(limit.unwrap_or(DEFAULT_PAGE))
        .filter(|limit| (1..=MAX_PAGE).contains(limit))
        .ok_or_else(|| Fault::bad_request(format_args!("limit must be from 1 to {MAX_PAGE}")))
}

async fn create(
    State(service): State<Service>,
    caller: Caller,
    key: Key,
    Body(wish): Body<CreateThread>,
) -> Answer<Json<Created>> {
    Ok(Json(Created { id: service.create_thread(&caller, &wish, key.request(&wish)).await? }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Listing {
    after: Option<String>,
    limit: Option<u32>,
    #[serde(default)]
    order: Order,
    /// Whether to tell which threads are held, at the cost of a read for each.
    #[serde(default)]
    holds: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Order {
    #[default]
    Id,
    Recent,
}

#[derive(Serialize, Deserialize)]
pub struct ShownThread {
    #[serde(flatten)]
    pub info: ThreadInfo,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShownThreads {
    pub threads: Vec<ShownThread>,
    pub next_cursor: Option<String>,
    pub has_more: bool,
}

async fn shown(service: &Service, info: ThreadInfo, with_hold: bool) -> Result<ShownThread, Fault> {
    Ok(ShownThread { held: with_hold && service.is_held(&info).await?, info })
}

async fn list(
    State(service): State<Service>,
    caller: Caller,
    Query(query): Query<Listing>,
) -> Answer<Json<ShownThreads>> {
    let limit = page_size(query.limit)? as usize;
    let ThreadList { threads, next_cursor, has_more } = match (query.order, query.after.as_deref()) {
        (Order::Id, after) => service.threads(&caller, after, limit).await?,
        (Order::Recent, None) => service.recent_threads(&caller, limit).await?,
        (Order::Recent, Some(_)) => return Err(Fault::bad_request("order=recent has one page, and no `after`").into()),
    };
    let threads = stream::iter(threads).map(|info| shown(&service, info, query.holds)).buffered(HOLDS_READ_AT_ONCE);
    Ok(Json(ShownThreads { threads: threads.try_collect().await?, next_cursor, has_more }))
}

async fn show(State(service): State<Service>, caller: Caller, Path(id): Path<String>) -> Answer<Json<ShownThread>> {
    caller.may_read(&id)?;
    Ok(Json(shown(&service, service.thread(&id).await?, true).await?))
}

async fn delete(
    State(service): State<Service>,
    caller: Caller,
    Path(id): Path<String>,
    key: Key,
    Body(nothing): Body<Nothing>,
) -> Answer<Json<Outcome>> {
    Ok(Json(service.control(&caller, &id, Control::Delete, key.request(&nothing)).await?))
}

async fn send(
    State(service): State<Service>,
    caller: Caller,
    Path(id): Path<String>,
    key: Key,
    Body(message): Body<SendMessage>,
) -> Answer<(StatusCode, Json<Accepted>)> {
    let request = key.request(&message);
    Ok((StatusCode::ACCEPTED, Json(service.send(&caller, &id, message, request).await?)))
}
