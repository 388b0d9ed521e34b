//! The replicated log: it stores threads' entries, and shows one only after a quorum has synced it.
//!
//! ```text
//! Log::submit ─► propose (gather, encode) ─► raft ─► wal (one sync for all groups)
//!                                              └───► machine (apply) ─► tail
//!                                                       └─► store (checkpoints, history)
//! ```
//!
//! It never knows what an agent is.

mod checkpoints;
pub mod cluster;
mod codec;
mod erase;
mod folder;
mod group;
mod handle;
mod health;
mod ids;
mod limits;
mod local;
mod machine;
mod meta;
mod options;
mod peer;
mod propose;
mod query;
mod raft;
mod scan;
mod storage;
mod store;
pub mod tail;
#[cfg(test)]
mod tests;
mod throttle;
mod wal;

pub use self::cluster::{Backup, restore};
pub use self::handle::Log;
pub use self::health::OpenError;
pub use self::meta::MetaChange;
pub use self::options::Options;
pub use self::propose::now_ms;
pub use self::raft::{MAX_SHARDS, NodeId, ShardId};
