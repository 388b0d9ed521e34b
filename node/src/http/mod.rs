//! The HTTP gateway. QUIC's `Call` frames go through the same [`router`], so each route serves both.
//!
//! A file of routes has a `routes()` and a line in [`router`]. Every path under `/v1` has passed the token check, and
//! its handler takes a [`Caller`](crate::Caller) to check the scope.

mod agents;
mod backups;
mod capsules;
mod cluster;
mod connection;
mod console;
mod controls;
mod cors;
mod councils;
mod engine;
mod entries;
mod extract;
mod guard;
mod health;
mod pathways;
mod refusal;
mod seldom;
mod server;
mod sse;
mod threads;
mod tls;
mod tokens;
mod tree;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::response::Response;
use fascicle_wire::{Code, Fault};

pub(crate) use self::cors::Origins;
pub use self::extract::{Body, Key, Nothing, Path, Query};
pub(crate) use self::pathways::thread_label;
pub use self::refusal::{Answer, Refused};
pub(crate) use self::server::serve;
pub use self::sse::event_stream;
pub(crate) use self::threads::{ShownThread, ShownThreads};
pub(crate) use self::tls::Tls;
use crate::Service;

pub fn router(service: Service) -> Router {
    Router::new()
        .merge(crate::adapters::routes())
        .merge(agents::routes())
        .merge(capsules::routes())
        .merge(backups::routes())
        .merge(cluster::routes())
        .merge(console::routes())
        .merge(controls::routes())
        .merge(councils::routes())
        .merge(engine::routes())
        .merge(entries::routes())
        .merge(health::routes())
        .merge(pathways::routes())
        .merge(threads::routes())
        .merge(tokens::routes())
        .merge(tree::routes())
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(service.clone(), guard::guard))
        .with_state(service)
}

async fn no_route(method: Method, uri: Uri) -> Refused {
    Fault::new(Code::NotFound, format_args!("there is no route {method} {}", uri.path())).into()
}

async fn wrong_method(method: Method, uri: Uri) -> Response {
    let fault = Fault::bad_request(format_args!("{} does not take {method}; see the Allow header", uri.path()));
    crate::adapters::refuse(uri.path(), Refused::from(fault).with_status(StatusCode::METHOD_NOT_ALLOWED))
}
