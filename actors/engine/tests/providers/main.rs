//! The adapters against a loopback server.

mod answers;
mod chat;
mod failures;
mod proxy;
mod requests;
mod rig;
