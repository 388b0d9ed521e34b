//! Moves frames over QUIC, for the node and for its client alike.
//!
//! A [`Pump`] is one task that owns one UDP socket and every connection on it. It drives `quinn-proto` directly, rather
//! than with a task and a lock for each connection, so that it can visit the connections that have something to send in
//! turn and write all that each has gathered. Under load its packets then grow by themselves. What the frames mean is
//! left to a [`Session`].

mod acks;
mod connection;
pub mod pinned;
mod pump;
mod session;
pub mod settings;
mod socket;
mod timers;

pub use pump::{Acceptor, Pump};
pub use session::{Session, Turn};
pub use socket::bind;
