//! The parts of a request, as routes take them. Unlike axum's own, these refuse in our error form.

use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use fascicle_wire::journal::RequestId;
use fascicle_wire::{Code, Fault};
use futures_util::StreamExt;
use ring::digest;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Answer, Refused};
use crate::{Caller, Service};

const MAX_KEY_BYTES: usize = 255;
/// Parsed, a body of tiny values takes up to fifty times its size. So a large one also counts by its values.
const WEIGHED_PAST_BYTES: usize = 1 << 20;
const VALUE_BYTES: usize = 64;

/// A JSON body, within the request limit. No body at all reads as `{}`.
pub struct Body<T>(pub T);

/// The body of a route without input.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// The `{...}` parts of the path.
pub struct Path<T>(pub T);

pub struct Query<T>(pub T);

/// The `Idempotency-Key` of a write, if it has one.
pub struct Key(Option<(String, digest::Context)>);

impl<T: DeserializeOwned> FromRequest<Service> for Body<T> {
    type Rejection = Refused;

    async fn from_request(request: Request, service: &Service) -> Answer<Self> {
        let limits = service.limits();
        let too_large = || {
            let message = format_args!("the body is past the request limit of {} bytes", limits.request_bytes);
            Refused::from(Fault::new(Code::TooLarge, message))
        };
        let stalled = |_| {
            let fault = Fault::bad_request(format_args!("the body stalled for {} s", limits.stall_s));
            Refused::from(fault).with_status(StatusCode::REQUEST_TIMEOUT)
        };
        let declared = request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok());
        if declared.and_then(|length| length.parse::<usize>().ok()).is_some_and(|length| length > limits.request_bytes)
        {
            return Err(too_large());
        }
        let room = request.extensions().get::<super::guard::Room>().cloned();
        let (mut chunks, mut bytes) = (request.into_body().into_data_stream(), Vec::new());
        let patience = Duration::from_secs(limits.stall_s);
        while let Some(chunk) = tokio::time::timeout(patience, chunks.next()).await.map_err(stalled)? {
            let chunk = chunk.map_err(|error| Fault::bad_request(error).within("the body was cut short"))?;
            if bytes.len() + chunk.len() > limits.request_bytes {
                return Err(too_large());
            }
            if let Some(room) = &room {
                room.take(chunk.len())?;
            }
            bytes.extend_from_slice(&chunk);
        }
        if let Some(room) = room.filter(|_| bytes.len() > WEIGHED_PAST_BYTES) {
            // Never so much that a body within the request limit would be refused on an idle node.
            let values = bytes.iter().filter(|byte| **byte == b',').count();
            room.take((values * VALUE_BYTES).min((limits.bodies_bytes / 2).saturating_sub(bytes.len())))?;
        }
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii_end();
        let value = serde_json::from_slice(if text.is_empty() { b"{}" } else { text });
        Ok(Self(value.map_err(|error| Fault::bad_request(error).within("the JSON body"))?))
    }
}

impl<T: DeserializeOwned + Send> FromRequestParts<Service> for Path<T> {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Answer<Self> {
        let path = axum::extract::Path::from_request_parts(parts, service).await;
        Ok(Self(path.map_err(|rejection| Fault::bad_request(rejection.body_text()))?.0))
    }
}

impl<T: DeserializeOwned> FromRequestParts<Service> for Query<T> {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, _: &Service) -> Answer<Self> {
        // The guard has dealt with the token, and routes refuse what they do not know.
        let pairs = parts.uri.query().unwrap_or_default().split('&').filter(|pair| !pair.starts_with("access_token="));
        let uri = format!("/?{}", pairs.collect::<Vec<_>>().join("&")).parse().map_err(Fault::bad_request)?;
        let query = axum::extract::Query::try_from_uri(&uri).map_err(|rejection| {
            Fault::bad_request(rejection.body_text().replace("Failed to deserialize query string", "the query"))
        })?;
        Ok(Self(query.0))
    }
}

impl FromRequestParts<Service> for Caller {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, _: &Service) -> Answer<Self> {
        Ok(parts.extensions.get().cloned().ok_or_else(|| Fault::internal("only /v1 routes have a caller"))?)
    }
}

impl FromRequestParts<Service> for Key {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, _: &Service) -> Answer<Self> {
        let Some(value) = parts.headers.get("idempotency-key") else { return Ok(Self(None)) };
        let key = str::from_utf8(value.as_bytes()).ok().filter(|key| (1..=MAX_KEY_BYTES).contains(&key.len()));
        let key = key.ok_or_else(|| {
            Fault::bad_request(format_args!("Idempotency-Key must be 1 to {MAX_KEY_BYTES} bytes of text"))
        })?;
        let mut hash = digest::Context::new(&digest::SHA256);
        hash.update(format!("{} {}\n", parts.method, parts.uri.path()).as_bytes());
        Ok(Self(Some((key.to_owned(), hash))))
    }
}

impl Key {
    /// For a route that binds the key to its input itself.
    pub fn into_text(self) -> Option<String> {
        self.0.map(|(key, _)| key)
    }

    /// The key, bound to this route and `input`. The parsed input is hashed, so its layout makes no difference.
    pub fn request(self, input: &impl Serialize) -> Option<RequestId> {
        let (key, mut hash) = self.0?;
        hash.update(&serde_json::to_vec(input).expect("what was parsed from JSON has a JSON form"));
        let hash = u128::from_le_bytes(*hash.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes"));
        Some(RequestId::Key { key, hash })
    }
}
