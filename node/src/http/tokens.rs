//! Issuing, listing and revoking tokens.

use axum::extract::State;
use axum::routing::{delete, get};
use axum::{Json, Router};
use fascicle_wire::api::{CreateToken, IssuedToken, Scope, TokenInfo, TokenList};

use super::{Answer, Body, Key, Nothing, Path};
use crate::{Caller, Service};

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/v1/tokens", get(list).post(create))
        .route("/v1/tokens/{id}", delete(revoke))
        .route("/v1/whoami", get(whoami))
}

async fn create(
    State(service): State<Service>,
    caller: Caller,
    key: Key,
    Body(wish): Body<CreateToken>,
) -> Answer<Json<IssuedToken>> {
    caller.may(Scope::Admin)?;
    let request = key.request(&wish);
    let issued = service.tokens().create(wish, caller.token().expires_ms, request).await?;
    tracing::info!(id = issued.id, by = caller.token().id, "issued a token");
    Ok(Json(issued))
}

async fn list(State(service): State<Service>, caller: Caller) -> Answer<Json<TokenList>> {
    caller.may(Scope::Admin)?;
    Ok(Json(TokenList { tokens: service.tokens().list().await? }))
}

async fn revoke(
    State(service): State<Service>,
    caller: Caller,
    Path(id): Path<String>,
    key: Key,
    Body(nothing): Body<Nothing>,
) -> Answer<Json<Nothing>> {
    caller.may(Scope::Admin)?;
    service.tokens().revoke(&id, key.request(&nothing)).await?;
    service.let_owners_catch_up().await;
    tracing::info!(id, by = caller.token().id, "revoked a token");
    Ok(Json(nothing))
}

async fn whoami(caller: Caller) -> Json<TokenInfo> {
    Json(caller.token().clone())
}
