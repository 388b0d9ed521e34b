//! Other people's chat protocols, as views of one invocation.
//!
//! An adapter turns its request into a [`Chat`](chat::Chat), which `plan` compares with the log, and writes the
//! [`Step`](protocol::Step)s of the run in its own form. None of them stores anything, so any node can take any request.

mod ag_ui;
mod ai_sdk;
mod chat;
mod exchange;
mod openai;
mod plan;
mod protocol;
mod recent;
mod run;

use axum::Router;

pub(crate) use self::openai::refuse;
use crate::Service;

pub(crate) fn routes() -> Router<Service> {
    Router::new().merge(ag_ui::routes()).merge(ai_sdk::routes()).merge(openai::routes())
}
