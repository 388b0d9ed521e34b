//! openraft, as every group uses it: its types, its timing, and the storage behind it.

pub mod codec;
mod log_store;
mod state_machine;

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::Fault;
use fascicle_wire::journal::Written;
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf};
use openraft::{Config, EmptyNode, SnapshotPolicy};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::log_store::LogStore;
pub use self::state_machine::StateMachine;
use crate::store::SnapshotData;

pub type NodeId = u64;
pub type ShardId = u16;
/// A shard, or [`META`].
pub type GroupId = u16;

/// The metadata group.
pub const META: GroupId = GroupId::MAX;
/// A minted id names its shard in two hexadecimal digits.
pub const MAX_SHARDS: u16 = 256;
pub const HEARTBEAT: Duration = Duration::from_millis(100);
/// How long after a heartbeat a follower votes for nobody else. It stands itself an election timeout later.
pub const LEASE: Duration = Duration::from_millis(600);

openraft::declare_raft_types!(pub TypeConfig: D = Command, R = Outcomes, NodeId = NodeId, Node = EmptyNode);

pub type Raft = openraft::Raft<TypeConfig, StateMachine>;
pub type Entry = EntryOf<TypeConfig>;
pub type LogId = LogIdOf<TypeConfig>;
pub type Vote = VoteOf<TypeConfig>;
pub type Membership = openraft::Membership<NodeId, EmptyNode>;
pub type StoredMembership = StoredMembershipOf<TypeConfig>;
pub type SnapshotMeta = SnapshotMetaOf<TypeConfig>;
pub type Snapshot = SnapshotOf<TypeConfig, SnapshotData>;

/// An encoded proposal.
#[derive(Clone, PartialEq)]
pub struct Command(pub Bytes);

/// What became of each write in a proposal. It never leaves the node that proposed it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcomes {
    #[serde(skip)]
    pub writes: Vec<Result<Written, Fault>>,
}

/// How a group is called in messages.
pub fn group_name(group: GroupId) -> String {
    if group == META { "the metadata".to_owned() } else { format!("shard {group}") }
}

pub fn config(group: GroupId) -> Config {
    Config {
        cluster_name: group_name(group),
        heartbeat_interval: HEARTBEAT.as_millis() as u64,
        // The cluster's pulse triggers the heartbeats of all groups together.
        enable_tick: false,
        election_timeout_min: 300,
        election_timeout_max: LEASE.as_millis() as u64,
        enable_pre_vote: Some(true),
        // With it, a leader that stalls for one lease falls silent, which turns a hiccup into an election. Its purpose,
        // a leader that is heard but cannot hear, is served by QUIC: a connection that works one way is soon closed.
        quorum_loss_probe_interval: None,
        // Transfers go by progress instead.
        install_snapshot_timeout: 24 * 60 * 60 * 1000,
        // The groups share one Raft log, so `checkpoints` decides for all of them when to snapshot and purge.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..Config::default()
    }
}

// Entries are users' data, so they stay out of traces.
impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Command {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Command {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(|bytes: Vec<u8>| Self(bytes.into()))
    }
}
