//! What one node asks of another. This is the head of an exchange's first message; each reply's head is a `Result`.

use openraft::raft::{TransferLeaderRequest, VoteRequest};
use serde::{Deserialize, Serialize};

use super::plan::Step;
use super::reports::Report;
use crate::raft::{GroupId, LogId, ShardId, TypeConfig};

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The body is the vote, two log ids and the entries.
    Append(GroupId),
    Vote {
        group: GroupId,
        pre: bool,
        request: VoteRequest<TypeConfig>,
    },
    TransferLeader(GroupId, TransferLeaderRequest<TypeConfig>),
    /// The body is the vote and the snapshot's position. Each chunk follows as a message, and then an empty one.
    Snapshot(GroupId),
    /// Answered with the other node's.
    Report(Box<Report>),
    /// For a group's leader, if its members are still those of this log entry. Answered with its report.
    Step {
        group: GroupId,
        membership: Option<LogId>,
        step: Step,
    },
    /// The body is writes, and that of the reply their outcomes.
    Forward(ShardId),
    /// The body is a query, and that of the reply its answer.
    Query(ShardId),
    /// The body is the changes. Answered with their log index.
    WriteMeta,
    /// Answered with a log index that covers all acknowledged metadata.
    MetaIndex,
    /// Answered with a stream of what is committed to the thread.
    Feed {
        thread: String,
        after: u64,
    },
    /// Answered with the size of a snapshot. Its chunks follow once the caller sends a second message.
    Backup(GroupId),
    /// From a member whose storage is damaged. Answered with an invitation, with which it comes back as a new node.
    Reinvite,
    /// For a service of the layers above.
    Call(u8),
}
