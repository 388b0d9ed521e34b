//! What can be asked of a replica. These are plain values, so that they can travel to the node that has one.

use bytes::Bytes;
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::{Read, RequestId, Slice, Table, Written};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub enum Query {
    Thread(String),
    Threads {
        after: Option<String>,
        limit: u32,
    },
    Read(Read),
    Recall {
        thread: String,
        request: RequestId,
    },
    Note {
        table: Table,
        thread: String,
        key: String,
    },
    /// The notes of one thread, or of all, that come after a thread and key.
    Notes {
        table: Table,
        thread: Option<String>,
        after: Option<(String, String)>,
        limit: u32,
    },
}

/// Each [`Query`] has its own kind of answer.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub enum Answer {
    Thread(ThreadInfo),
    Threads(Vec<ThreadInfo>),
    Slice(Slice),
    Recalled(Option<Written>),
    Note(Option<Bytes>),
    /// Each with its thread and key.
    Notes(Vec<(String, String, Bytes)>),
}
