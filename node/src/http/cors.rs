//! Lets pages of the listed origins call the node.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use fascicle_wire::{Code, Fault};

use super::Refused;

#[derive(Clone)]
pub struct Origins(Arc<[String]>);

impl Origins {
    /// Takes origins as people write them, and keeps them as browsers send them.
    pub fn parse(listed: &[String]) -> anyhow::Result<Self> {
        let origin = |text: &String| {
            let url = url::Url::parse(text)
                .ok()
                .filter(|url| url.host_str().is_some_and(|host| !host.contains('*')) && matches!(url.path(), "" | "/"));
            let url = url.ok_or_else(|| {
                anyhow::anyhow!("--cors-origin {text:?} is not an origin; list each, such as https://app.example.com")
            })?;
            Ok(url[..url::Position::BeforePath].to_owned())
        };
        listed.iter().map(origin).collect::<anyhow::Result<_>>().map(Self)
    }

    pub fn guard(self, router: Router) -> Router {
        router.layer(from_fn_with_state(self, cors))
    }
}

async fn cors(State(Origins(listed)): State<Origins>, request: Request, next: Next) -> Response {
    let Some(origin) = request.headers().get(header::ORIGIN).cloned() else { return next.run(request).await };
    let is_listed = listed.iter().any(|listed| origin == listed);
    let is_preflight =
        request.method() == Method::OPTIONS && request.headers().contains_key(header::ACCESS_CONTROL_REQUEST_METHOD);
    let mut response = match (is_preflight, is_listed) {
        (false, _) => next.run(request).await,
        (true, false) => {
            let message = format_args!("the origin {origin:?} is not allowed; list it with --cors-origin");
            Refused::from(Fault::new(Code::Forbidden, message)).into_response()
        }
        (true, true) => {
            // Client libraries add headers of their own, and none of them carries any authority.
            let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
            let headers = [
                (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, DELETE")),
                (header::ACCESS_CONTROL_ALLOW_HEADERS, asked.unwrap_or(HeaderValue::from_static("authorization"))),
                (header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("7200")),
            ];
            (StatusCode::NO_CONTENT, headers).into_response()
        }
    };
    let headers = response.headers_mut();
    headers.append(header::VARY, HeaderValue::from_static("origin"));
    if is_listed {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    }
    response
}
