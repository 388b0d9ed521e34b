//! Council, for people. A token reaches a group if it reaches that group's log.

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router};
use fascicle_actors::council::{
    self, Annotation, Complaint, ComplaintQuery, Council, Draft, MembersQuery, Page, ReadQuery, Settings, ThreadRoot,
    ThreadsQuery,
};
use fascicle_wire::Fault;
use fascicle_wire::api::Scope;
use fascicle_wire::payload::CouncilEntry;
use serde_json::{Value, json};

use super::{Answer, Body, Key, Path, Query};
use crate::{Caller, Service};

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/v1/councils/{group}/entries", get(read).post(publish))
        .route("/v1/councils/{group}/entries/{id}", get(entry))
        .route("/v1/councils/{group}/threads", get(threads))
        .route("/v1/councils/{group}/members", get(members))
        .route("/v1/councils/{group}/settings", get(settings).post(configure))
        .route("/v1/councils/{group}/complaints", get(complaints))
        .route("/v1/councils/{group}/complaints/{id}", post(annotate))
}

fn open(service: &Service, caller: &Caller, scope: Scope, group: &str) -> Result<Council, Fault> {
    caller.may_on(scope, &council::log_id(group))?;
    if scope == Scope::Read {
        caller.may_see_internals()?;
    }
    service.actors().council(group)
}

async fn publish(
    State(service): State<Service>,
    caller: Caller,
    Path(group): Path<String>,
    key: Key,
    Body(mut draft): Body<Draft>,
) -> Answer<Json<CouncilEntry>> {
    let council = open(&service, &caller, Scope::Send, &group)?;
    // The field wins, since a client library may add a header of its own to each call.
    draft.idempotency_key = draft.idempotency_key.or(key.into_text());
    if draft.ping.is_some()
        && let Err(fault) = service.ledger().check(caller.token()).await
    {
        // The first answer is due even if the budget has run out since.
        return Ok(Json(council.recall(caller.name(), draft).await?.ok_or(fault)?));
    }
    Ok(Json(council.charged_to(caller.account()).publish(caller.name(), draft).await?))
}

async fn annotate(
    State(service): State<Service>,
    caller: Caller,
    Path((group, id)): Path<(String, u64)>,
    key: Key,
    Body(mut annotation): Body<Annotation>,
) -> Answer<Json<CouncilEntry>> {
    annotation.idempotency_key = annotation.idempotency_key.or(key.into_text());
    Ok(Json(open(&service, &caller, Scope::Send, &group)?.annotate(caller.name(), id, annotation).await?))
}

async fn configure(
    State(service): State<Service>,
    caller: Caller,
    Path(group): Path<String>,
    Body(settings): Body<Settings>,
) -> Answer<Json<Settings>> {
    open(&service, &caller, Scope::Admin, &group)?.configure(settings.clone()).await?;
    Ok(Json(settings))
}

async fn settings(State(service): State<Service>, caller: Caller, Path(group): Path<String>) -> Answer<Json<Settings>> {
    Ok(Json(open(&service, &caller, Scope::Read, &group)?.settings().await?))
}

async fn entry(
    State(service): State<Service>,
    caller: Caller,
    Path((group, id)): Path<(String, u64)>,
) -> Answer<Json<CouncilEntry>> {
    Ok(Json(open(&service, &caller, Scope::Read, &group)?.get(id).await?))
}

async fn read(
    State(service): State<Service>,
    caller: Caller,
    Path(group): Path<String>,
    Query(query): Query<ReadQuery>,
) -> Answer<Json<Page<CouncilEntry>>> {
    Ok(Json(open(&service, &caller, Scope::Read, &group)?.read(query).await?))
}

async fn threads(
    State(service): State<Service>,
    caller: Caller,
    Path(group): Path<String>,
    Query(query): Query<ThreadsQuery>,
) -> Answer<Json<Page<ThreadRoot>>> {
    Ok(Json(open(&service, &caller, Scope::Read, &group)?.threads(query).await?))
}

async fn members(
    State(service): State<Service>,
    caller: Caller,
    Path(group): Path<String>,
    Query(query): Query<MembersQuery>,
) -> Answer<Json<Value>> {
    Ok(Json(json!({"members": open(&service, &caller, Scope::Read, &group)?.members(query).await?})))
}

async fn complaints(
    State(service): State<Service>,
    caller: Caller,
    Path(group): Path<String>,
    Query(query): Query<ComplaintQuery>,
) -> Answer<Json<Page<Complaint>>> {
    Ok(Json(open(&service, &caller, Scope::Read, &group)?.complaints(query).await?))
}
