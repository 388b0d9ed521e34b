//! Deploying, listing and removing agents.

use axum::extract::State;
use axum::routing::{delete, get};
use axum::{Json, Router};
use fascicle_wire::api::AgentList;

use super::{Answer, Body, Key, Nothing, Path};
use crate::{Caller, Deployment, Service, Source};

pub fn routes() -> Router<Service> {
    Router::new().route("/v1/agents", get(list).post(deploy)).route("/v1/agents/{agent}", delete(remove))
}

async fn list(State(service): State<Service>, caller: Caller) -> Answer<Json<AgentList>> {
    Ok(Json(AgentList { agents: service.agent_list(&caller).await? }))
}

async fn deploy(
    State(service): State<Service>,
    caller: Caller,
    key: Key,
    Body(source): Body<Source>,
) -> Answer<Json<Deployment>> {
    let request = key.request(&source);
    Ok(Json(service.deploy(&caller, source, request).await?))
}

async fn remove(
    State(service): State<Service>,
    caller: Caller,
    Path(agent): Path<String>,
    key: Key,
    Body(nothing): Body<Nothing>,
) -> Answer<Json<Nothing>> {
    service.remove_agent(&caller, &agent, key.request(&nothing)).await?;
    Ok(Json(nothing))
}
