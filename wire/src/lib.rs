//! What Fascicle stores and sends: entries, batches of them, and the frames of the QUIC protocol.
//!
//! An entry is encoded once, as a [`Record`] in a [`Batch`]. Those bytes go unchanged into the Raft log, the history,
//! the tail and each subscriber's stream. This crate knows no sockets, clocks or runtimes.

pub mod api;
pub mod archive;
mod batch;
pub mod cluster;
#[cfg(test)]
mod declarations;
mod entry;
mod fault;
pub mod frame;
pub mod journal;
pub mod json;
pub mod payload;
mod projection;
mod record;
mod redact;
pub mod view;
mod vocabulary;

pub use batch::{Batch, BatchBuilder, Records, Run};
pub use entry::{Entry, EventTime, NewEntry};
pub use fault::{Code, Fault};
pub use json::Json;
pub use projection::{Filter, Projection, View};
pub use record::{MAX_LABEL_BYTES, Record};
pub use vocabulary::{Kind, Payload, PayloadRef};
