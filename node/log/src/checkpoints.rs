//! The upkeep that bounds memory, the time to start, and the Raft log: checkpoint, purge, compact.
//!
//! It goes by size and never by the clock, so it gives an idle node nothing to do. The groups take turns, one
//! whenever too much is unsaved. Under load that spreads the work evenly, where all at once would hold up the writes.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::group::Group;
use crate::health::{is_damage, is_full_disk};
use crate::local::Local;
use crate::raft::SnapshotMeta;
use crate::storage::Storage;
use crate::throttle::behind_other_work;

/// How much of the Raft log a group with other members keeps for them, in checkpoints.
const KEPT_CHECKPOINTS: u64 = 2;
const KEPT_ENTRIES: usize = 20_000;
/// How many times as much it keeps while it sends a snapshot.
const TRANSFER_FACTOR: u64 = 16;
/// A group that takes longer to answer is left for the next round.
pub(crate) const STEP_DEADLINE: Duration = Duration::from_secs(30);
/// Once for each turn of all groups, in case none frees anything, as when one has stopped.
const PAUSE: Duration = Duration::from_millis(10);

pub(crate) async fn run(local: Arc<Local>) {
    let compaction_due = Notify::new();
    let storage = &local.storage;
    let checkpoints = async {
        let mut last = None;
        loop {
            storage.checkpoint_due().await;
            let next = local.groups().into_iter().min_by_key(|group| (Some(group.id) <= last, group.id));
            let before = std::mem::replace(&mut last, next.as_ref().map(|group| group.id));
            if let Some(group) = next {
                tokio::time::timeout(STEP_DEADLINE, checkpoint_and_purge(&group, storage)).await.ok();
            }
            let wal = storage.wal.clone();
            match spawn_blocking(move || wal.reclaim()).await {
                Ok(Err(error)) if !is_full_disk(&error) => storage.fail(&error),
                _ => {}
            }
            compaction_due.notify_one();
            if last <= before {
                tokio::time::sleep(PAUSE).await;
            }
        }
    };
    // Apart from the checkpoints, which must not wait for a long merge.
    let compactions = async {
        loop {
            compaction_due.notified().await;
            let local = local.clone();
            spawn_blocking(move || behind_other_work(|| compact(&local))).await.ok();
        }
    };
    tokio::join!(checkpoints, compactions);
}

fn compact(local: &Local) {
    let (storage, is_stopping) = (&local.storage, || local.storage.health.is_stopping());
    for space in local.groups().iter().filter_map(|group| group.machine.space()).take_while(|_| !is_stopping()) {
        match space.compact(is_stopping) {
            Err(error) if is_full_disk(&error) || is_damage(&error) => storage.report(&error),
            Err(error) => storage.fail(&error),
            Ok(()) => {}
        }
    }
}

/// Stores all that the group has applied, and gives how far that is. `None` if that is nothing, or the group stopped.
pub(crate) async fn checkpoint(group: &Group) -> Option<SnapshotMeta> {
    // Raft ignores a trigger while it builds a snapshot, so the second of two callers would wait in vain.
    let _turn = group.checkpointing.lock().await;
    let applied = group.machine.applied();
    let last = applied.last_log_id?;
    group.raft.trigger().snapshot().await.ok()?;
    group.raft.wait(None).metrics(|now| now.snapshot >= Some(last), "checkpoint").await.ok()?;
    Some(applied)
}

/// `None` if the group stopped meanwhile.
async fn checkpoint_and_purge(group: &Group, storage: &Storage) -> Option<()> {
    let (raft, applied) = (&group.raft, checkpoint(group).await?);
    let mut through = applied.last_log_id?.index;
    if applied.last_membership.nodes().count() > 1 {
        let factor = if group.machine.is_pinned() { TRANSFER_FACTOR } else { 1 };
        let position = storage.wal.end().saturating_sub(factor * KEPT_CHECKPOINTS * storage.checkpoint_bytes);
        let old = storage.wal.inspect(group.id, |log| log.last_before(position, KEPT_ENTRIES * factor as usize))?;
        through = through.min(old.index);
    }
    raft.trigger().purge_log(through).await.ok()?;
    // Raft handles requests in order, so this returns after the purge, unless a follower is still reading those entries.
    raft.with_raft_state(|_| ()).await.ok()
}
