//! What actors and gateways ask of the log, and what it answers.

use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

use crate::{Batch, Filter, Run};

/// One change to one thread. All of it commits, or none of it.
#[derive(Clone, Debug, Default, PartialEq, Archive, Serialize, Deserialize)]
pub struct Write {
    pub thread: String,
    pub action: Action,
    pub batch: Batch,
    /// Set by the thread's actor. A write without one goes to the owner from any node, and is numbered as it is applied.
    pub fence: Option<Fence>,
    /// The requests that this write answers, so that repeating one of them stores nothing twice.
    ///
    /// A write without a fence has at most one, which the log checks. An actor checks its own before it writes.
    pub receipts: Vec<Receipt>,
    pub notes: Vec<Note>,
}

#[derive(Clone, Debug, Default, PartialEq, Archive, Serialize, Deserialize)]
pub enum Action {
    #[default]
    Append,
    /// The batch starts with `thread:start`.
    Create(Box<ThreadSpec>),
    /// The batch ends with `thread:end`. Nothing can follow.
    Close,
    /// Removes the entries and notes. The id is never used again.
    Delete,
}

/// What is fixed when a thread is created.
#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct ThreadSpec {
    pub agent: Option<String>,
    pub name: Option<String>,
    /// The name is unique for this agent: creating it again gives the thread that has it.
    pub name_is_key: bool,
    pub group: Option<String>,
    pub coalesce_ms: u32,
}

/// Lets only the present owner write, and only on top of the entries that it knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Fence {
    /// The log index of the owner's claim on the shard.
    pub epoch: u64,
    /// The thread's last `seq` before this write.
    pub head: u64,
}

#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub struct Receipt {
    pub request: RequestId,
    /// How many of the batch's entries reach up to this request's last one. That gives the `seq` of its answer.
    pub entries: u32,
    /// The rest of its answer, such as an invocation's id.
    pub answer: Bytes,
}

/// How a repeated request is recognised.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Archive, Serialize, Deserialize, serde::Serialize, serde::Deserialize)]
pub enum RequestId {
    /// A QUIC append; see [`Append`](crate::frame::Append). Each shard keeps a bounded window for each producer.
    Producer { producer: u128, id: u64, follows: u64, floor: u64 },
    /// An idempotency key, kept for 24 hours of log time. The same key with another `hash` is a conflict.
    ///
    /// A key belongs to its thread, or for a create to its shard.
    Key { key: String, hash: u128 },
}

/// A value kept beside a thread's entries. It commits with them, and is deleted with them.
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub struct Note {
    pub table: Table,
    pub key: String,
    /// `None` removes the note.
    pub value: Option<Bytes>,
}

/// Notes are ordered by table, thread and key, so that one table can be listed across threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub enum Table {
    // The order is stored: add new tables at the end.
    /// What an actor needs in order to wake without reading the whole thread.
    State,
    /// Present while a thread has work that a new owner must take up.
    Busy,
    /// Escalations that wait for a person.
    Escalation,
    /// Messages for threads on other shards.
    Outbox,
    /// A Council group's indexes.
    Council,
}

impl Table {
    pub const ALL: [Self; 5] = [Self::State, Self::Busy, Self::Escalation, Self::Outbox, Self::Council];
}

/// A write that a quorum has synced.
#[derive(Clone, Debug, Default, PartialEq, Archive, Serialize, Deserialize)]
pub struct Written {
    /// The `seq` of its last entry.
    pub seq: u64,
    /// Set when a create found its name or key already taken: the thread that has it.
    pub existing: Option<String>,
    /// Set when the request had been answered before: its receipt's `answer`.
    pub repeated: Option<Bytes>,
}

/// A request for stored entries.
#[derive(Clone, Debug, PartialEq, Archive, Serialize, Deserialize)]
pub struct Read {
    pub thread: String,
    pub after: u64,
    pub filter: Filter,
    pub max_entries: u32,
    /// One entry is returned even if it is larger.
    pub max_bytes: u32,
}

/// The answer to a [`Read`].
#[derive(Clone, Debug, Default, PartialEq, Archive, Serialize, Deserialize)]
pub struct Slice {
    /// The entries that passed the filter, in order.
    pub runs: Vec<Run>,
    /// The next `after`. It is `head` once nothing more passes the filter.
    pub through: u64,
    /// The thread's last `seq`.
    pub head: u64,
    pub closed: bool,
}
