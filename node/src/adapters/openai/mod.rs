//! OpenAI's chat completions. The model is an agent, which runs its tools itself, so a client sees only its words.

mod answer;
mod request;

use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use fascicle_wire::api::AgentInfo;
use fascicle_wire::{Code, Fault};
use serde_json::{Value, json};

use self::answer::{Chunks, Completion, Head};
use self::request::Request;
use super::exchange::Exchange;
use super::run::{OnDisconnect, Options, Source};
use crate::http::{Answer, Body, Key, Path, Query, Refused};
use crate::{Caller, Service};

/// In a request, the thread to keep the conversation in. In an answer, the thread that has it.
const THREAD_HEADER: &str = "fascicle-thread";
const COMPLETIONS: &str = "/v1/chat/completions";
const MODELS: &str = "/v1/models";

pub fn routes() -> Router<Service> {
    Router::new()
        .route(COMPLETIONS, post(complete))
        .route(MODELS, get(models))
        .route(&format!("{MODELS}/{{agent}}"), get(model))
}

/// Answers a request that never reached its route, in the form of that route.
pub fn refuse(path: &str, refused: Refused) -> Response {
    if path == COMPLETIONS || path.starts_with(MODELS) {
        Error::from(refused).into_response()
    } else {
        refused.into_response()
    }
}

/// A failure, with the fields of OpenAI's form.
struct Error {
    refused: Refused,
    /// In place of the fault's.
    code: Option<&'static str>,
    param: Option<String>,
}

async fn complete(
    State(service): State<Service>,
    caller: Caller,
    headers: HeaderMap,
    key: Answer<Key>,
    options: Answer<Query<Options>>,
    body: Answer<Body<Request>>,
) -> Result<Response, Error> {
    let (key, Query(options), Body(request)) = (key?, options?, body?);
    if let Some(param) = request.unsupported() {
        let fault =
            Fault::bad_request(format_args!("{param} is not supported: an agent has its own tools and settings"));
        return Err(Error { code: Some("unsupported_parameter"), param: Some(param.into()), ..fault.into() });
    }
    // Another token must not reach this one's thread by repeating its key.
    let key = key.request(&(&caller.token().id, &request));
    let (agent, is_streamed, stream_options) =
        (request.model.clone(), request.stream == Some(true), request.stream_options);
    let chat = request.into_chat()?;
    let exchange = match headers.get(THREAD_HEADER) {
        Some(id) => {
            let id = str::from_utf8(id.as_bytes()).map_err(|_| Fault::bad_request("Fascicle-Thread must be UTF-8"))?;
            Exchange::named(service, caller, &agent, id.to_owned()).await
        }
        None => Exchange::fresh(service, caller, &agent, key.clone()).await,
    };
    let exchange = exchange.map_err(no_such_model)?;
    let thread = HeaderValue::from_bytes(exchange.thread.as_bytes()).map_err(Fault::internal)?;
    // Hanging up is this protocol's only cancel, and a key its only way to come back.
    let usual = if key.is_some() { OnDisconnect::Continue } else { OnDisconnect::Cancel };
    let accepted = exchange.submit(&chat, key).await?;
    let head = Head::new(&accepted.invocation_id, agent);
    let source = Source::new(exchange, accepted, options.on_disconnect.unwrap_or(usual));
    let answer = if is_streamed {
        let with_usage = stream_options.is_some_and(|options| options.include_usage == Some(true));
        source.stream(Chunks::new(head, with_usage)).await.map_err(Error::from)
    } else {
        let completion = source.gather(Completion::new(head)).await.map_err(Error::from);
        completion.and_then(Completion::finish).map(|body| Json(body).into_response())
    };
    // The node has retried what can be, and the client's own retry would run the tools again.
    let answer = answer.unwrap_or_else(|error| ([("x-should-retry", "false")], error).into_response());
    Ok(([(THREAD_HEADER, thread)], answer).into_response())
}

async fn models(State(service): State<Service>, caller: Caller) -> Result<Json<Value>, Error> {
    let agents = service.agent_list(&caller).await?;
    Ok(Json(json!({"object": "list", "data": agents.iter().map(describe).collect::<Vec<_>>()})))
}

async fn model(State(service): State<Service>, caller: Caller, Path(name): Path<String>) -> Result<Json<Value>, Error> {
    let agent = service.agent_list(&caller).await?.into_iter().find(|agent| agent.name == name);
    let missing = || no_such_model(Fault::new(Code::NotFound, format_args!("there is no agent {name:?}")));
    Ok(Json(describe(&agent.ok_or_else(missing)?)))
}

fn describe(agent: &AgentInfo) -> Value {
    json!({"id": agent.name, "object": "model", "created": agent.deployed_ms.unwrap_or(0) / 1000, "owned_by": "fascicle"})
}

fn no_such_model(fault: Fault) -> Error {
    match fault.code {
        Code::NotFound => Error { code: Some("model_not_found"), param: Some("model".into()), ..fault.into() },
        _ => fault.into(),
    }
}

fn error_type(status: StatusCode) -> &'static str {
    match status.as_u16() {
        401 => "authentication_error",
        402 => "insufficient_quota",
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    }
}

impl Error {
    fn body(&self) -> Value {
        let mut body = self.refused.body();
        let error = &mut body["error"];
        (error["type"], error["param"]) = (error_type(self.refused.status()).into(), json!(self.param));
        if let Some(code) = self.code {
            error["code"] = code.into();
        }
        body
    }
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        Self { refused, code: None, param: None }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Refused::from(fault).into()
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        self.refused.respond_with(self.body())
    }
}
