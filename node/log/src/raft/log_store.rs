//! One group's part of the shared Raft log, as openraft sees it.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, TryStreamExt, stream};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};

use super::{Entry, GroupId, LogId, META, TypeConfig, Vote};
use crate::storage::Storage;
use crate::wal::Change;

/// About how much is read at once, for a follower or for the state machine.
const READ_BYTES: usize = 1 << 20;
/// A sync that takes longer than this counts as a hung disk.
const STALL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct LogStore {
    group: GroupId,
    storage: Arc<Storage>,
}

impl LogStore {
    pub(crate) fn new(group: GroupId, storage: Arc<Storage>) -> Self {
        Self { group, storage }
    }

    fn read(&self, range: impl RangeBounds<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let (start, end) = bounds(range);
        self.storage.wal.read(self.group, start..end, max_bytes).inspect_err(|error| self.storage.fail(error))
    }

    async fn change(&self, change: Change) -> io::Result<()> {
        self.storage.wal.change(self.group, change);
        self.storage.wal.sync().await
    }
}

fn bounds(range: impl RangeBounds<u64>) -> (u64, u64) {
    let start = match range.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(before) => before + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(end) => *end,
        Bound::Unbounded => u64::MAX,
    };
    (start, end)
}

impl RaftLogReader<TypeConfig> for LogStore {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.read(range, usize::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, READ_BYTES)
    }

    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let (mut next, end) = bounds(range);
        let parts = std::iter::from_fn(move || {
            let part = (next < end).then(|| self.read(next..end, READ_BYTES))?;
            next = part.as_ref().ok().and_then(|part| part.last()).map_or(end, |last| last.log_id.index + 1);
            Some(part)
        });
        stream::iter(parts).map_ok(|part| stream::iter(part.into_iter().map(Ok))).try_flatten()
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.storage.wal.inspect(self.group, |log| log.vote))
    }
}

impl RaftLogStorage<TypeConfig> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<TypeConfig>> {
        Ok(self
            .storage
            .wal
            .inspect(self.group, |log| LogState { last_purged_log_id: log.purged, last_log_id: log.last() }))
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.change(Change::Vote(*vote)).await
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.storage.wal.change(self.group, Change::Committed(committed));
        // A shard's mark rides on the next sync. A node that restarts needs the latest members to find its peers.
        if self.group == META {
            self.storage.wal.wake();
        }
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.storage.wal.inspect(self.group, |log| log.committed))
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<TypeConfig>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        // Waiting here bounds what is held in memory, and stops this group's heartbeats, so that another node leads.
        while self.storage.wal.syncing_for() > STALL && !self.storage.health.is_stopping() {
            tokio::time::sleep(STALL / 40).await;
        }
        self.storage.wal.append(self.group, entries, flushed)
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.change(Change::Truncate { from: last.next_index() }).await
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        // No wait: whatever relies on the purge comes later in the same log.
        self.storage.wal.change(self.group, Change::Purge(through));
        Ok(())
    }
}
