//! Creating, listing and deleting threads, and sending them messages.

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use fascicle_actors::{Control, Outcome};
use fascicle_wire::Fault;
use fascicle_wire::api::{Accepted, CreateThread, Created, SendMessage, ThreadInfo, ThreadList};
use serde::Deserialize;

use super::{Answer, Body, Key, Nothing, Path, Query};
use crate::{Caller, Service};

const DEFAULT_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1000;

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
}

async fn list(
    State(service): State<Service>,
    caller: Caller,
    Query(query): Query<Listing>,
) -> Answer<Json<ThreadList>> {
    Ok(Json(service.threads(&caller, query.after.as_deref(), page_size(query.limit)? as usize).await?))
}

async fn show(State(service): State<Service>, caller: Caller, Path(id): Path<String>) -> Answer<Json<ThreadInfo>> {
    caller.may_read(&id)?;
    Ok(Json(service.thread(&id).await?))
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
