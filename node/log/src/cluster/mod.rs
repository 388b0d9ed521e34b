//! What makes several nodes one log: who the members are, where each group lives, and how a request reaches its owner.

mod file;
mod identity;

pub use identity::Identity;
