//! Direct calls: a pathway or a script, run once on a thread of its own.

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::IntoResponse;
use axum::routing::post;
use fascicle_actors::capsule::SCRIPT_PREFIX;
use fascicle_actors::{Control, DEFAULT_PATHWAY};
use fascicle_wire::api::{Accepted, CreateThread, SendMessage};
use fascicle_wire::payload::AgentError;
use fascicle_wire::{Code, Fault, Filter, Json, Payload, Projection};
use futures_util::stream;
use serde_json::json;

use super::{Answer, Body, Key, Path, Refused, event_stream};
use crate::feed::{Framing, Reader};
use crate::{Caller, Service};

/// Closes the thread if the node that took the call dies before it can.
const IDLE_S: u32 = 300;

pub fn routes() -> Router<Service> {
    Router::new().route("/v1/agents/{agent}/pathways/{*route}", post(call))
}

/// The name of the thread that one call of `route` runs on.
pub fn thread_label(route: &str) -> String {
    let Some(script) = route.strip_prefix(SCRIPT_PREFIX) else { return "__exec__".to_owned() };
    let hex = format!("{:032x}", fastrand::u128(..));
    format!("__script__:{script}:{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

async fn call(
    State(service): State<Service>,
    caller: Caller,
    Path((agent, route)): Path<(String, String)>,
    key: Key,
    headers: HeaderMap,
    Body(input): Body<Json>,
) -> Answer {
    let request = key.request(&input);
    let message = match route.as_str() {
        DEFAULT_PATHWAY => input.decode()?,
        _ => SendMessage { pathway: Some(route.clone()), input: Some(input), ..SendMessage::default() },
    };
    let (agent, name) = (Some(agent), Some(thread_label(&route)));
    let wish = CreateThread { agent, name, idle_timeout_s: Some(IDLE_S), ..CreateThread::default() };
    let thread = service.create_thread(&caller, &wish, request.clone()).await?;
    let accepted = service.send(&caller, &thread, message, request).await?;
    // Work outlives its connection, and so does the duty to close its thread.
    let outcome = tokio::spawn(finish(service.clone(), caller.clone(), thread.clone(), accepted));
    let wants_stream =
        headers.get(header::ACCEPT).is_some_and(|accept| accept.as_bytes().starts_with(b"text/event-stream"));
    let mut response = if wants_stream {
        let projection = Projection { filter: caller.narrow(Filter::default()), ..Projection::default() };
        let reader = Reader::open(service.log(), &thread, 0, projection, true).await?;
        let events =
            stream::unfold(reader, |mut reader| async { Some((reader.next_text(Framing::Sse).await?, reader)) });
        let last_words = |fault| format!("event: error\ndata: {}\n\n", Refused::from(fault).body()).into();
        event_stream(&service, &caller, events, last_words)
    } else {
        let outcome = tokio::select! {
            outcome = outcome => outcome.map_err(Fault::unavailable).flatten(),
            fault = caller.ended() => Err(fault),
        };
        outcome.map(axum::Json).map_err(Refused::from).into_response()
    };
    response
        .headers_mut()
        .extend(HeaderValue::try_from(thread).map(|id| (header::HeaderName::from_static("fascicle-thread"), id)));
    Ok(response)
}

async fn finish(service: Service, caller: Caller, thread: String, accepted: Accepted) -> Result<Json, Fault> {
    let outcome = tokio::select! {
        outcome = follow(&service, &thread, accepted) => outcome?,
        () = service.stopping() => return Err(Fault::unavailable("the node is stopping; repeat the call with its key")),
    };
    if let Err(fault) = service.control(&caller, &thread, Control::Close, None).await {
        tracing::debug!(thread, %fault, "a direct call's thread is left to its idle limit");
    }
    outcome
}

/// The inner error is the invocation's own.
async fn follow(service: &Service, thread: &str, accepted: Accepted) -> Result<Result<Json, Fault>, Fault> {
    let filter = Filter { without_deltas: true, invocation: Some(accepted.invocation_id), ..Filter::default() };
    let projection = Projection { filter, ..Projection::default() };
    let mut reader = Reader::open(service.log(), thread, accepted.seq, projection, true).await?;
    let (mut code, mut answer) = (Code::Internal, None);
    while let Some(runs) = reader.next_runs().await {
        for entry in runs?.iter().flat_map(|run| run.entries(thread)) {
            match entry?.payload {
                Payload::AgentMessage(message) => answer = Some(json!({ "text": message.content })),
                Payload::AgentError(AgentError::PathwayNotFound { .. }) => code = Code::NotFound,
                Payload::AgentError(AgentError::MiddlewareRejected { .. }) => code = Code::Forbidden,
                Payload::AgentError(AgentError::Balance { .. }) => code = Code::OverBudget,
                Payload::PathwayComplete(complete) => return Ok(complete.result.map_or_else(|| Json::of(&answer), Ok)),
                Payload::PathwayError(failed) => return Ok(Err(Fault::new(code, failed.error))),
                Payload::PathwayAbort(_) => return Ok(Err(Fault::new(Code::Conflict, "the call was cancelled"))),
                _ => {}
            }
        }
    }
    Err(Fault::new(Code::Conflict, "the thread was closed before the call ended"))
}
