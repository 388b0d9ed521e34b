//! Makes what was deleted leave the disk, whether or not anything else is written.
//!
//! A deletion only hides rows. Their bytes stay in segments of the Raft log and in files of the store that they share
//! with other threads. So a sweep ends the segment, purges all before it, and copies each store that had a deletion.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::checkpoints::{STEP_DEADLINE, checkpoint};
use crate::group::Group;
use crate::health::is_damage;
use crate::local::Local;
use crate::raft::group_name;

/// A peer that is away for less than this needs no snapshot because of a sweep.
const GRACE: Duration = Duration::from_secs(300);
const RETRY_AFTER: Duration = Duration::from_secs(3600);
const PURGE_POLL: Duration = Duration::from_millis(50);

pub(crate) async fn run(local: Arc<Local>, every: Duration) {
    let folder = &local.storage.folder;
    // By the wall clock, so that restarts do not put a sweep off. A time in the future proves nothing.
    let since = |time: SystemTime| time.elapsed().unwrap_or(every);
    let mut wait = every.saturating_sub(folder.last_sweep().map_or(every, since));
    loop {
        sleep(wait).await;
        let began = SystemTime::now();
        wait = match sweep(&local, GRACE.min(every / 4)).await.and_then(|()| folder.note_sweep(began)) {
            Ok(()) => every.saturating_sub(since(began)),
            Err(_) if local.storage.health.is_stopping() => return,
            Err(error) => {
                let wait = RETRY_AFTER.min(every);
                tracing::warn!("deleted threads may still be on the disk; trying again in {wait:?}: {error}");
                wait
            }
        };
    }
}

/// Erases all that was deleted before the call. One replica's trouble does not hold up the others.
pub(crate) async fn sweep(local: &Local, grace: Duration) -> io::Result<()> {
    let storage = &local.storage;
    let position = storage.wal.end_segment().await?;
    sleep(grace).await;
    let mut outcome = Ok(());
    for group in local.groups() {
        let purged = timeout(STEP_DEADLINE, purge_before(&group, position)).await.ok().flatten();
        let late = || io::Error::other(format!("{} did not let go of its old Raft entries", group_name(group.id)));
        outcome = outcome.and(purged.ok_or_else(late));
    }
    let wal = storage.wal.clone();
    outcome = outcome.and(spawn_blocking(move || wal.reclaim()).await?);
    for group in local.groups() {
        let rewritten = spawn_blocking(move || group.machine.rewrite()).await?;
        rewritten.as_ref().err().filter(|error| is_damage(error)).inspect(|error| storage.report(error));
        outcome = outcome.and(rewritten);
    }
    outcome
}

/// `None` if the group stopped meanwhile.
async fn purge_before(group: &Group, position: u64) -> Option<()> {
    let wal = &group.machine.storage.wal;
    // Also with nothing to purge: the copy is made from what is stored.
    checkpoint(group).await;
    while let Some(old) = wal.inspect(group.id, |log| log.last_before(position, usize::MAX)) {
        group.raft.trigger().purge_log(old.index).await.ok()?;
        sleep(PURGE_POLL).await;
    }
    Some(())
}
