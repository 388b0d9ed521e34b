//! The cluster's status, and changes to its members.

use axum::extract::State;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use fascicle_wire::api::Scope;
use fascicle_wire::cluster::{Held, Invite, Invited, Status};

use super::{Answer, Body, Key, Nothing, Path};
use crate::{Caller, Service};

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/v1/cluster", get(status))
        .route("/v1/cluster/invitations", post(invite))
        .route("/v1/cluster/nodes/{id}", delete(remove))
        .route("/v1/cluster/nodes/{id}/workspaces", get(workspaces))
        .route("/v1/cluster/nodes/{id}/drain", post(drain::<true>).delete(drain::<false>))
}

async fn status(State(service): State<Service>, caller: Caller) -> Answer<Json<Status>> {
    caller.may(Scope::Read)?;
    Ok(Json(service.log().status().await))
}

async fn workspaces(State(service): State<Service>, caller: Caller, Path(node): Path<u64>) -> Answer<Json<Held>> {
    caller.may(Scope::Read)?;
    Ok(Json(Held { workspaces: service.workspaces_on(node).await }))
}

async fn invite(
    State(service): State<Service>,
    caller: Caller,
    key: Key,
    Body(wish): Body<Invite>,
) -> Answer<Json<Invited>> {
    caller.may(Scope::Admin)?;
    let invited = service.log().invite(&wish, key.request(&wish)).await?;
    tracing::info!(by = caller.token().id, "made an invitation");
    Ok(Json(invited))
}

async fn drain<const DRAINING: bool>(
    State(service): State<Service>,
    caller: Caller,
    Path(node): Path<u64>,
    Body(nothing): Body<Nothing>,
) -> Answer<Json<Nothing>> {
    caller.may(Scope::Admin)?;
    service.log().drain(node, DRAINING).await?;
    tracing::info!(node, draining = DRAINING, by = caller.token().id, "changed a node's standing");
    Ok(Json(nothing))
}

async fn remove(
    State(service): State<Service>,
    caller: Caller,
    Path(node): Path<u64>,
    Body(nothing): Body<Nothing>,
) -> Answer<Json<Nothing>> {
    caller.may(Scope::Admin)?;
    service.log().remove(node).await?;
    tracing::info!(node, by = caller.token().id, "began to remove a node");
    Ok(Json(nothing))
}
