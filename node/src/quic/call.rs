//! A `Call` frame is a request to the HTTP router, so that each operation is written once.

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Method, Request, header};
use bytes::Bytes;
use fascicle_wire::frame::Call;
use fascicle_wire::{Code, Fault};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

/// Above the JSON of the largest page.
const MAX_ANSWER_BYTES: usize = 256 << 20;

/// Returns the answer's status and body.
pub(super) async fn call(router: Router, token: &str, head: Call, body: Bytes) -> Result<(u16, Bytes), Fault> {
    let mut request = Request::builder()
        .method(head.method.as_str())
        .uri(head.path)
        .header(header::AUTHORIZATION, format!("Bearer {token}"))
        .header(header::CONTENT_TYPE, "application/json");
    if let Some(key) = head.idempotency_key {
        request = request.header("idempotency-key", key);
    }
    let request = request.body(Body::from(body)).map_err(|error| Fault::bad_request(error).within("the call"))?;
    let is_get = request.method() == Method::GET;
    let Ok(response) = TowerToHyperService::new(router).call(request).await;
    if is_get
        && response
            .headers()
            .get(header::CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
    {
        return Err(Fault::bad_request("a call has one answer; use Subscribe for a stream"));
    }
    let status = response.status().as_u16();
    let body = to_bytes(response.into_body(), MAX_ANSWER_BYTES).await;
    Ok((status, body.map_err(|error| Fault::new(Code::TooLarge, error).within("the answer"))?))
}
