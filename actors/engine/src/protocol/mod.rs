//! Each provider's request and stream formats. Nothing here does IO.

mod anthropic;
mod body;
mod calls;
mod chat;
mod content;
#[cfg(test)]
mod fuzz;
mod history;
mod output;
mod responses;

use serde::Deserialize;

pub(crate) use anthropic::ANTHROPIC;
pub(crate) use body::Body;
pub(crate) use chat::CHAT;
pub(crate) use history::Call;
pub(crate) use output::Output;
pub(crate) use responses::RESPONSES;

use crate::{EngineError, ErrorKind};

pub(crate) struct Protocol {
    pub name: &'static str,
    pub base_url: &'static str,
    pub path: &'static str,
    pub key_env: &'static str,
    /// `None` for `Authorization: Bearer`.
    pub key_header: Option<&'static str>,
    pub headers: &'static [(&'static str, &'static str)],
    /// Writes every field but `model` and `stream`.
    pub encode: fn(&Call, &mut Body),
    pub decoder: fn() -> Box<dyn Decoder>,
}

pub(crate) trait Decoder: Send {
    /// Takes the data of one SSE event.
    fn event(&mut self, data: &str, output: &mut Output) -> Result<(), EngineError>;

    /// The stream has ended early. Finishes the answer if the provider had already said why it stopped.
    fn close(&mut self, _output: &mut Output) {}
}

pub(crate) fn parse<'a, T: Deserialize<'a>>(data: &'a str) -> Result<T, EngineError> {
    serde_json::from_str(data).map_err(|error| {
        EngineError::new(ErrorKind::Malformed, format!("the provider sent an event that cannot be read: {error}"))
    })
}

/// The error that the event `data` reports.
fn reported(data: &str) -> EngineError {
    parse(data).map_or_else(|malformed| malformed, |event| crate::http::failure::of_event(&event))
}
