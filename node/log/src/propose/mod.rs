//! The leader's side of a group: claim it, then keep one proposal in flight for as long as it leads.

pub(crate) mod encoding;
mod pace;
mod queue;

use std::pin::pin;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use fascicle_wire::Fault;
use tokio::time::timeout;

pub(crate) use self::pace::{Load, Pace};
pub use self::queue::Done;
pub(crate) use self::queue::Queue;
use self::queue::{PROPOSAL_BYTES, unknown};
use crate::group::Group;
use crate::raft::{Command, Outcomes, group_name};

/// A proposal that takes longer is given up, though it may still commit.
const COMMIT_DEADLINE: Duration = Duration::from_secs(10);
/// How long a deposed leader waits to learn what became of its last proposal.
const LAST_WORD: Duration = Duration::from_secs(1);
/// A leader that is handing over refuses proposals while it still counts as the leader.
const CLAIM_RETRY: Duration = Duration::from_millis(50);

/// Runs until the group's Raft stops.
pub(crate) async fn lead(group: &Group, queue: &Queue) {
    while let Some(vote) = group.role(|role| role.state.is_leader().then_some(role.vote)).await {
        let mut deposed = pin!(group.role(|role| (!role.state.is_leader() || role.vote != vote).then_some(())));
        let claim = tokio::select! {
            claim = group.raft.client_write(Command(encoding::claim())) => claim,
            _ = &mut deposed => continue,
        };
        let Ok(claim) = claim else {
            tokio::time::sleep(CLAIM_RETRY).await;
            continue;
        };
        group.set_claimed(claim.log_id.leader_id.term);
        let closed = queue.closed();
        queue.open(claim.log_id.index);
        let mut serving = pin!(serve(group, queue));
        tokio::select! {
            () = &mut serving => continue,
            _ = &mut deposed => queue.close(),
            () = closed => {}
        }
        timeout(LAST_WORD, serving).await.ok();
    }
}

/// Ends when a proposal's fate is unknown. The next claim comes after it in the log, which settles it for the actors.
async fn serve(group: &Group, queue: &Queue) {
    while let Some((proposal, callers)) = queue.next(now_ms).await {
        match commit(group, proposal).await {
            Ok(outcomes) => callers.answer(outcomes.writes),
            Err(fault) => {
                callers.fail(&fault);
                return queue.close();
            }
        }
    }
}

async fn commit(group: &Group, proposal: Bytes) -> Result<Outcomes, Fault> {
    if proposal.len() <= PROPOSAL_BYTES + PROPOSAL_BYTES / 4 {
        return propose(group, proposal).await;
    }
    let (id, pieces) = (fastrand::u64(..), proposal.chunks(PROPOSAL_BYTES));
    let (count, mut outcomes) = (pieces.len(), Outcomes::default());
    for (number, piece) in pieces.enumerate() {
        outcomes = propose(group, encoding::part(id, number, count, piece)).await?;
    }
    Ok(outcomes)
}

async fn propose(group: &Group, proposal: Bytes) -> Result<Outcomes, Fault> {
    let storage = &group.machine.storage;
    let committed = timeout(COMMIT_DEADLINE, async {
        storage.room().await;
        group.raft.client_write(Command(proposal)).await
    });
    let Ok(committed) = committed.await else {
        let cause = if storage.health.is_disk_full() {
            "the disk is full"
        } else if storage.wal.syncing_for() > COMMIT_DEADLINE / 2 {
            "the disk does not answer"
        } else {
            "no quorum answers"
        };
        let name = group_name(group.id);
        tracing::warn!("{name} has committed nothing for {COMMIT_DEADLINE:?}: {cause}");
        return Err(Fault::unavailable(format_args!("{name}: {cause}; the write may or may not be stored")));
    };
    committed.map(|committed| committed.data).map_err(|_| unknown())
}

/// Wall-clock milliseconds since the Unix epoch.
pub fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}
