//! What every request passes before its route: the token, its rate, and the node's room.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use axum::extract::{Query, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::Response;
use fascicle_wire::{Code, Fault};
use serde::Deserialize;

use super::connection::Connection;
use super::{Answer, Refused};
use crate::{Caller, Service, adapters};

/// Guards by path rather than by route, so that no route under `/v1` can forget to.
pub async fn guard(State(service): State<Service>, request: Request, next: Next) -> Response {
    if !request.uri().path().starts_with("/v1") {
        return next.run(request).await;
    }
    let (started, (mut parts, body)) = (Instant::now(), request.into_parts());
    // Held until the route has answered, since what it parsed from the body lives that long.
    let room = Room(Arc::new(Taken { bytes: AtomicUsize::new(0), service: service.clone() }));
    let mut response = match admit(&service, &parts).await {
        Ok(caller) => {
            parts.extensions.insert(caller);
            parts.extensions.insert(room.clone());
            next.run(Request::from_parts(parts, body)).await
        }
        Err(refused) => adapters::refuse(parts.uri.path(), refused),
    };
    let headers = response.headers_mut();
    headers.entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    service.metrics().answered(response.status().as_u16(), started.elapsed());
    response
}

/// Finds who sent a request, and counts it against their rate.
pub async fn admit(service: &Service, parts: &Parts) -> Answer<Caller> {
    let caller = identify(service, parts).await?;
    if let Some(connection) = parts.extensions.get::<Arc<Connection>>() {
        connection.recognise()?;
    }
    caller.count_request().map_err(|(fault, wait)| Refused::from(fault).retry_after(wait))?;
    Ok(caller)
}

async fn identify(service: &Service, parts: &Parts) -> Result<Caller, Fault> {
    #[derive(Deserialize)]
    struct InQuery {
        access_token: String,
    }
    let refusal = |message| Fault::new(Code::Unauthorized, message);
    if let Some(value) = parts.headers.get(header::AUTHORIZATION) {
        let words = value.to_str().ok().and_then(|value| value.split_once(' '));
        let (_, token) = words
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| refusal("the Authorization header must read `Bearer TOKEN`"))?;
        return service.authenticate(token.trim()).await;
    }
    // A browser's EventSource cannot send a header.
    let Query(InQuery { access_token }) = Query::try_from_uri(&parts.uri)
        .ok()
        .filter(|_| parts.method == Method::GET)
        .ok_or_else(|| refusal("send `Authorization: Bearer TOKEN`; the node's client.json holds a token"))?;
    let caller = service.authenticate(&access_token).await?;
    if caller.token().expires_ms.is_none() {
        return Err(refusal("URLs end up in logs, so access_token takes only a token that expires"));
    }
    Ok(caller)
}

/// One request's share of the memory for bodies.
#[derive(Clone)]
pub struct Room(Arc<Taken>);

struct Taken {
    bytes: AtomicUsize,
    service: Service,
}

impl Room {
    pub fn take(&self, bytes: usize) -> Result<(), Fault> {
        let Taken { bytes: mine, service } = &*self.0;
        mine.fetch_add(bytes, Relaxed);
        if service.metrics().body_bytes.fetch_add(bytes, Relaxed) + bytes > service.limits().bodies_bytes {
            return Err(Fault::new(Code::Busy, "the node is busy with other requests' bodies; retry shortly"));
        }
        Ok(())
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.service.metrics().body_bytes.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}
