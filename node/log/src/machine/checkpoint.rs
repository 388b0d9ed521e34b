//! Moves a replica's state to disk, and whole states between replicas. Everything here blocks.

use std::io;

use bytes::Bytes;

use super::receipts::DAY_MS;
use super::{Machine, Position, State};
use crate::raft::{GroupId, Membership, NodeId, Snapshot, SnapshotMeta, StoredMembership, Vote};
use crate::storage::Storage;
use crate::store::{Changes, Received, Rows, SnapshotData, Space, keys};
use crate::wal::Change;

/// The most expired receipts of one kind that a checkpoint removes. It is more than one checkpoint can add.
const SWEEP_ROWS: usize = 500_000;
/// For the files that list the others.
const SPARE_BYTES: u64 = 1 << 20;

impl Machine {
    /// Stores everything that is applied. While the disk is full it waits.
    pub fn checkpoint(&self) -> io::Result<()> {
        let removed = self.saving.lock();
        let mut state = self.state.lock();
        if *removed || (state.charged_bytes == 0 && state.rows.space.is_some()) {
            return Ok(());
        }
        let State { position, rows, threads, producers, charged_bytes } = &mut *state;
        threads.save(rows);
        producers.save(rows);
        rows.put(keys::POSITION.to_vec(), position.encode());
        rows.unsaved_bytes = 0;
        let (changes, space, saved_bytes, now_ms) =
            (rows.freeze(), rows.space.clone(), *charged_bytes, position.now_ms);
        drop(state);

        // A follower applies what a quorum has synced, which may be more than it has synced itself.
        self.storage.wal.sync_blocking()?;
        let space = space.map_or_else(|| self.with_room(0, || self.storage.store.new_space(self.group)), Ok)?;
        let expired = expired(&space, &changes, now_ms)?;
        self.with_room(saved_bytes, || {
            let (mut changes, mut expired) = (changes.iter().peekable(), expired.iter().peekable());
            space.ingest(std::iter::from_fn(|| {
                let gone = expired.next_if(|gone| changes.peek().is_none_or(|(key, _)| gone < key));
                let change = || changes.next().map(|(key, value)| (key.clone(), value.clone()));
                gone.map(|key| (key.clone(), None)).or_else(change).map(Ok)
            }))
        })?;

        let mut state = self.state.lock();
        state.rows.thaw(space);
        state.charged_bytes -= saved_bytes;
        self.storage.remove_unsaved(saved_bytes);
        Ok(())
    }

    /// Runs `write`, and after a full disk again once `bytes` fit.
    fn with_room<T>(&self, bytes: u64, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let mut is_retry = false;
        self.storage.health.with_room(|| {
            if std::mem::replace(&mut is_retry, true) {
                self.storage.store.check_room(bytes + SPARE_BYTES)?;
            }
            write()
        })
    }

    /// A read view of the last checkpoint.
    pub fn snapshot(&self) -> io::Result<Option<Snapshot>> {
        let Some(space) = self.space() else { return Ok(None) };
        let (snapshot, position) = SnapshotData::of(self.storage.clone(), space, self.pin.clone())?;
        position.map(|row| Ok(Snapshot { meta: Position::decode(&row)?.raft, snapshot })).transpose()
    }

    /// Replaces the state with a snapshot. A crash leaves either the old state or the new one.
    pub fn install(&self, raft: SnapshotMeta, data: SnapshotData) -> io::Result<()> {
        let received = data.into_received(&self.storage, self.group)?;
        let position = Position { raft, ..Position::decode(&received.position)? };
        let _saving = self.saving.lock();
        self.storage.wal.sync_blocking()?;
        let space = received.adopt(position.encode())?;
        self.reset(position, Some(space)).map(|old| old.iter().for_each(Space::retire))
    }

    /// Makes rows from a backup a group whose only member is `node`, without those whose keys start with `dropped`.
    pub fn restore(storage: &Storage, group: GroupId, node: NodeId, rows: Received, dropped: &[u8]) -> io::Result<()> {
        let mut position = Position::decode(&rows.position)?;
        let last = position.raft.last_log_id.ok_or_else(|| io::Error::other("the snapshot is empty"))?;
        let alone = Membership::new_with_defaults(vec![[node].into()], []);
        position.raft.last_membership = StoredMembership::new(Some(last), alone);
        let space = rows.adopt(position.encode())?;
        let mut rows = Rows::on(Some(space.clone()));
        rows.remove_all(keys::within(dropped))?;
        space.ingest(rows.freeze().keys().map(|key| Ok((key.clone(), None))))?;
        storage.wal.change(group, Change::Vote(Vote::new_committed(last.leader_id.term + 1, node)));
        storage.wal.change(group, Change::Purge(last));
        storage.wal.sync_blocking()
    }

    /// Erases the replica, whose Raft has stopped.
    pub fn remove(&self) -> io::Result<()> {
        let mut removed = self.saving.lock();
        *removed = true;
        // The log goes first: rows without a log are a replica that is behind, but a purged log without rows is damage.
        self.storage.wal.change(self.group, Change::Forget);
        self.storage.wal.sync_blocking()?;
        self.reset(Position::default(), None).map(|old| old.iter().for_each(Space::retire))
    }
}

/// The stored receipts that no lookup reaches any more, in order.
fn expired(space: &Space, changes: &Changes, now_ms: u64) -> io::Result<Vec<Bytes>> {
    let yesterday = (now_ms / DAY_MS).saturating_sub(1);
    let old = [keys::IDEMPOTENCY, keys::PRODUCERS].map(|kind| space.keys_before(kind, yesterday).take(SWEEP_ROWS));
    old.into_iter().flatten().filter(|key| !key.as_ref().is_ok_and(|key| changes.contains_key(key))).collect()
}
