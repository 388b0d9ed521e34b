//! Other shapes of the same log.
//!
//! A view is a pure function of one entry and the earlier entries that it names by `seq`. It keeps no running state, so
//! it can start at any cursor. Anyone may append to a thread that has no agent, so a view trusts no name.

pub mod agent;
pub mod events;
mod message;
mod named;

pub use named::Named;

/// The stop reasons of an attempt that did not finish.
pub const ABORTED: &str = "aborted";
pub const FAILED: &str = "error";
