use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

const DAY: Duration = Duration::from_secs(86_400);

/// How a [`Log`](crate::Log) is opened.
#[derive(Clone, Debug)]
pub struct Options {
    /// The data folder.
    pub dir: PathBuf,
    /// From 1 to 256. It counts only when the cluster is created.
    pub shards: u16,
    pub peer_listen: SocketAddr,
    /// The host by which peers and clients reach this node.
    pub advertise: Option<String>,
    /// The `HOST:PORT` by which peers reach `peer_listen`, where that is not `advertise` and the same port.
    pub peer_advertise: Option<String>,
    /// How long a node may be silent before its replicas are made again on others.
    pub replace_after: Duration,
    /// The port on which this node serves clients.
    pub client_port: u16,
    /// An invitation to a cluster. A node that is already a member ignores it.
    pub join: Option<String>,
    /// The memory that all tails share.
    pub tail_budget_bytes: usize,
    /// How much gathers in memory before a checkpoint, which is also about the most that a start replays. Under full
    /// load, up to twice as much is held.
    pub checkpoint_bytes: u64,
    /// The time between two scans of stored history for damage.
    pub scan_every: Duration,
    /// How often the bytes of deleted threads are swept from the disk.
    pub erase_every: Duration,
}

impl Options {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            shards: 12,
            peer_listen: (Ipv4Addr::LOCALHOST, 0).into(),
            advertise: None,
            peer_advertise: None,
            replace_after: Duration::from_secs(300),
            client_port: 0,
            join: None,
            tail_budget_bytes: 128 << 20,
            checkpoint_bytes: 64 << 20,
            scan_every: DAY,
            erase_every: DAY,
        }
    }
}
