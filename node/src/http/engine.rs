//! Lends an agent's engine to a client, such as a browser, that must not see the provider's key.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::routing::post;
use fascicle_engine::{self as engine, Engine, EngineError, ErrorKind, Event, Request, Usage, proxy};
use fascicle_wire::api::Scope;
use fascicle_wire::{Code, Fault};
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::sync::OwnedSemaphorePermit;

use super::{Answer, Body, Path, Query, event_stream};
use crate::{Caller, Service};

pub fn routes() -> Router<Service> {
    Router::new().route("/v1/agents/{agent}/engine", post(call))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Choice {
    /// One of the agent's `[engines.NAME]`.
    engine: Option<String>,
}

async fn call(
    State(service): State<Service>,
    caller: Caller,
    Path(agent): Path<String>,
    Query(choice): Query<Choice>,
    Body(request): Body<Request>,
) -> Answer {
    caller.may_use_agent(&agent)?;
    caller.may_see_internals()?;
    let agent = service.agent(&agent).await?;
    let engine = agent.named_engine(choice.engine.as_ref().unwrap_or(&agent.engine));
    let engine = engine.map_err(|error| Fault::new(Code::NotFound, error.message()))?.clone();
    if request.model.as_ref().is_some_and(|model| model != engine.model()) {
        caller.has(Scope::Admin).map_err(|fault| fault.within("another model is the operator's to choose"))?;
    }
    let place = caller.start_engine_call()?;
    service.ledger().check(caller.token()).await?;

    let events = engine.stream(request.clone());
    let mut meter = Meter { service: service.clone(), caller: caller.clone(), engine, request, place, answer: None };
    let events = events.map(move |item| {
        item.iter().for_each(|event| meter.observe(event));
        Ok(proxy::encode(&item))
    });
    let last_words = |fault: Fault| proxy::encode(&Err(EngineError::new(ErrorKind::Auth, fault.message)));
    Ok(event_stream(&service, &caller, events, last_words))
}

/// Charges the caller when it is dropped, however the call ended.
struct Meter {
    service: Service,
    caller: Caller,
    engine: Arc<dyn Engine>,
    request: Request,
    /// Present for a caller with a spend limit.
    place: Option<OwnedSemaphorePermit>,
    /// Present once the provider has taken a request that counts against a limit.
    answer: Option<engine::Answer>,
}

impl Meter {
    fn observe(&mut self, event: &Event) {
        if self.place.is_some() {
            self.answer.get_or_insert_default().push(event);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let Some(answer) = &self.answer else { return };
        let cost = self.engine.bill(self.request.model.as_deref(), Usage::settle(&self.request, answer)).cost;
        let (service, token, place) = (self.service.clone(), self.caller.token().id.clone(), self.place.take());
        tokio::spawn(async move {
            if let Err(fault) = service.ledger().charge(&token, cost.unwrap_or_default().total_nano_usd()).await {
                tracing::warn!(token, %fault, "cannot record the cost of a model call");
            }
            drop(place);
        });
    }
}
