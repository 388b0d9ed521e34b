//! The controls of a thread and of its agent's loop.

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use fascicle_actors::{Control, Outcome};
use fascicle_wire::Fault;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Answer, Body, Key, Nothing, Path, Query};
use crate::{Caller, Service};

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/v1/threads/{id}/cancel", write(Control::Cancel))
        .route("/v1/threads/{id}/hold", write(|Nothing {}| Control::Hold))
        .route("/v1/threads/{id}/release", write(|Nothing {}| Control::Release))
        .route("/v1/threads/{id}/close", write(|Nothing {}| Control::Close))
        .route("/v1/threads/{id}/continue", write(|Nothing {}| Control::Continue))
        .route("/v1/threads/{id}/reset", write(|Nothing {}| Control::Reset))
        .route("/v1/threads/{id}/settings", write(Control::Settings))
        .route("/v1/threads/{id}/queues", write(Control::Enqueue))
        .route("/v1/threads/{id}/queues/clear", write(Control::ClearQueues))
        .route("/v1/threads/{id}/state", read(Control::State))
        .route("/v1/threads/{id}/idle", read(Control::WaitIdle))
        .route("/v1/threads/{id}/context", read(Control::Messages))
}

/// A route whose body becomes a control.
fn write<T: Serialize + DeserializeOwned + Send + 'static>(control: fn(T) -> Control) -> MethodRouter<Service> {
    post(async move |State(service): State<Service>, caller: Caller, Path(id): Path<String>, key: Key, Body(input)| {
        let request = key.request(&input);
        let outcome = service.control(&caller, &id, control(input), request).await?;
        let status = if matches!(outcome, Outcome::Accepted(_)) { StatusCode::ACCEPTED } else { StatusCode::OK };
        Answer::Ok((status, Json(outcome)))
    })
}

fn read(control: Control) -> MethodRouter<Service> {
    get(async move |State(service): State<Service>, caller: Caller, Path(id): Path<String>, _: Query<Nothing>| {
        let outcome = tokio::select! {
            outcome = service.control(&caller, &id, control, None) => outcome,
            fault = caller.ended() => Err(fault),
            () = service.stopping() => Err(Fault::unavailable("the node is stopping; retry")),
        };
        Answer::Ok(Json(outcome?))
    })
}
