//! A Fascicle node: the log and the actors, under one [`Service`], behind a QUIC and an HTTP gateway.
//!
//! The `fascicle` binary is [`cli::main`]. To run a node inside your own program, start a [`Node`]:
//!
//! ```
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! # let folder = tempfile::tempdir()?;
//! use fascicle::wire::api::CreateThread;
//! use fascicle::{Node, Settings};
//!
//! let node = Node::start(Settings::local(folder.path())).await?;
//! let client = node.client().await?;
//! let thread = client.create_thread(&CreateThread { agent: Some("demo".into()), ..Default::default() }).await?;
//! client.send(&thread, &"hello".into()).await?;
//! node.shutdown().await;
//! # Ok(()) }
//! ```

// A route awaits the service, which awaits the log, which awaits Raft. Laying out that future passes the default.
#![recursion_limit = "256"]

mod access;
mod adapters;
pub mod cli;
pub mod feed;
pub mod http;
mod listen;
mod meta;
mod metrics;
mod node;
mod quic;
mod registry;
pub mod service;
mod settings;

pub use access::Caller;
pub use fascicle_log::now_ms;
pub use metrics::{Latency, Metrics};
pub use node::Node;
pub use registry::{Registry, Source};
pub use service::{Deployment, Service};
pub use settings::{Limits, LogFormat, Settings};
pub use {
    fascicle_actors as actors, fascicle_capsule as capsule, fascicle_client as client, fascicle_engine as engine,
    fascicle_wire as wire,
};
