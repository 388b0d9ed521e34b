//! The peers, each with a client that does no more than its protocol demands.

mod endpoint;
mod inbox;
pub mod nats;
mod pipe;
pub mod valkey;

pub use endpoint::Security;
pub use inbox::Form;
pub use nats::Nats;
pub use valkey::Valkey;
