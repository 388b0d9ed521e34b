//! The peers, each with a client that does no more than its protocol demands.

pub mod durable_streams;
mod endpoint;
mod http;
mod inbox;
pub mod nats;
pub mod pi;
mod pipe;
mod sse;
pub mod valkey;

pub use durable_streams::DurableStreams;
pub use endpoint::Security;
pub use inbox::Form;
pub use nats::Nats;
pub use pi::Pi;
pub use sse::FascicleSse;
pub use valkey::Valkey;
