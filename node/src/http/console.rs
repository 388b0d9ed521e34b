//! The console's files. They hold no data, so they need no token.

use axum::Router;
use axum::http::header;
use axum::routing::{MethodRouter, get};

use crate::Service;

/// Nothing inline, nothing from elsewhere, and no way to turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

/// Each file is served under its path in the repository, so that one import works for browsers and for tsc.
macro_rules! assets {
    ($($kind:literal in $folder:literal: $($name:literal),+;)+) => {
        Router::new()$($(
            .route(concat!("/assets/", $folder, $name), file($kind, include_str!(concat!("../../../", $folder, $name))))
        )+)+
    };
}

pub fn routes() -> Router<Service> {
    let assets = assets! {
        "text/javascript" in "wire/typescript/src/": "client.js", "retry.js", "sse.js";
        "text/javascript" in "node/src/console/": "approvals.js", "cluster.js", "council.js", "dom.js", "format.js",
            "main.js", "plot.js", "session.js", "thread.js", "threads.js", "transcript.js";
        "text/css" in "node/src/console/": "layout.css", "pages.css";
        "image/svg+xml" in "node/src/console/": "icon.svg";
    };
    assets.route("/", file("text/html", include_str!("../console/index.html")))
}

fn file(kind: &'static str, text: &'static str) -> MethodRouter<Service> {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        // An upgraded node must not meet its predecessor's scripts.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    get(move || std::future::ready((headers.clone(), text)))
}
