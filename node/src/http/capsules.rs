//! Escalations, and the modules of a thread.

use axum::extract::State;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use fascicle_actors::capsule::Decision;
use fascicle_wire::payload::CapsuleManifest;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Body, Nothing, Path, Query};
use crate::{Caller, Service};

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/v1/escalations", get(list))
        .route("/v1/escalations/{id}", post(decide))
        .route("/v1/threads/{id}/modules", post(install))
        .route("/v1/threads/{id}/modules/{module}", delete(remove))
}

async fn list(State(service): State<Service>, caller: Caller, _: Query<Nothing>) -> Answer<Json<Value>> {
    Ok(Json(json!({ "escalations": service.escalations(&caller).await? })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Verdict {
    allow: bool,
    reason: Option<String>,
}

async fn decide(
    State(service): State<Service>,
    caller: Caller,
    Path(id): Path<String>,
    Body(Verdict { allow, reason }): Body<Verdict>,
) -> Answer<Json<Decision>> {
    Ok(Json(service.decide(&caller, &id, allow, reason).await?))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Install {
    npm_package: String,
    module: Option<String>,
}

async fn install(
    State(service): State<Service>,
    caller: Caller,
    Path(thread): Path<String>,
    Body(Install { npm_package, module }): Body<Install>,
) -> Answer<Json<CapsuleManifest>> {
    Ok(Json(service.install_module(&caller, thread, npm_package, module).await?))
}

async fn remove(
    State(service): State<Service>,
    caller: Caller,
    Path((thread, module)): Path<(String, String)>,
    _: Body<Nothing>,
) -> Answer<Json<Value>> {
    Ok(Json(json!({ "seq": service.remove_module(&caller, thread, module).await? })))
}
