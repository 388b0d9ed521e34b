//! Real `fascicle` processes and a scripted provider, all on loopback.
//!
//! Everything here panics where a test could not go on, and stops what it started when it is dropped.

mod cluster;
mod disk;
mod doors;
mod entries;
mod faults;
mod followers;
mod history;
mod http;
mod network;
mod node;
pub mod provider;

use std::time::{Duration, Instant};

pub use self::cluster::{Cluster, shard_of};
pub use self::disk::{DiskFault, cut_in_half, flip_a_bit};
pub use self::doors::Doors;
pub use self::entries::*;
pub use self::faults::{Fault, setting};
pub use self::followers::Followers;
pub use self::history::History;
pub use self::http::{Answer, Http, Sse, SseEvent};
pub use self::network::Network;
pub use self::node::{Launch, Node, Ran, fascicle, files_under, run, write_files};
pub use self::provider::{Gate, Provider, Reply, calls, says};

/// How long any wait may take. It is generous, since tests share the machine, and no passing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Asks `probe` again and again, until it gives a value.
pub async fn until<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::from_millis(5));
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(Instant::now() < deadline, "waited {PATIENCE:?} for {what}");
        tokio::time::sleep(pause).await;
        pause = (pause * 3 / 2).min(Duration::from_millis(100));
    }
}

/// Fails the test rather than hang it.
pub async fn within<T>(what: &str, future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("waited {PATIENCE:?} for {what}"))
}
