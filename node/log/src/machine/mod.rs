//! A replica's state: what its group's Raft log has built.
//!
//! Entries are applied in memory. A checkpoint stores all that changed, with the position that it reaches, in one step.

mod apply;
mod checkpoint;
mod history;
mod read;
mod receipts;
mod rewrite;
mod thread;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Release};

use bytes::Bytes;
use openraft::LogIdOptionExt;
use parking_lot::Mutex;
use tokio::sync::watch;

use self::receipts::Producers;
use self::thread::Threads;
use crate::codec::{Put, Reader};
use crate::health::damage;
use crate::raft::codec::{get_snapshot_meta, put_snapshot_meta};
use crate::raft::{GroupId, SnapshotMeta, group_name};
use crate::storage::Storage;
use crate::store::{Rows, Space, keys};

pub(crate) struct Machine {
    group: GroupId,
    pub storage: Arc<Storage>,
    state: Mutex<State>,
    /// How often the whole state was replaced.
    resets: AtomicU64,
    /// Held while the rows on disk change. True once the replica is removed.
    saving: Mutex<bool>,
    /// How many entries are applied.
    progress: watch::Sender<u64>,
    /// Shared with each snapshot that is being read.
    pin: Arc<()>,
}

#[derive(Default)]
struct State {
    position: Position,
    rows: Rows,
    threads: Threads,
    producers: Producers,
    /// This replica's share of [`Storage`]'s unsaved bytes.
    charged_bytes: u64,
}

/// How far the Raft log is applied.
#[derive(Clone, Default)]
pub(crate) struct Position {
    pub raft: SnapshotMeta,
    /// The index of the last claim.
    pub epoch: u64,
    /// Log time: the latest time that any proposal bore.
    pub now_ms: u64,
}

/// Why a write or a read did not happen.
enum Stop {
    Refused(fascicle_wire::Fault),
    Storage(io::Error),
}

impl Machine {
    /// Takes up the group's last checkpoint, if it has one.
    pub fn open(group: GroupId, storage: Arc<Storage>) -> io::Result<Arc<Self>> {
        let mut spaces = Vec::new();
        for space in storage.store.spaces(group)? {
            let position = space.get(keys::POSITION)?.map(|row| Position::decode(&row)).transpose()?;
            spaces.push((position, space));
        }
        spaces.sort_by_key(|(position, _)| position.as_ref().map(|position| position.raft.last_log_id));
        let latest = spaces.pop_if(|(position, _)| position.is_some());
        let (position, space) =
            latest.map_or_else(Default::default, |(at, space)| (at.unwrap_or_default(), Some(space)));
        if position.raft.last_log_id < storage.wal.inspect(group, |log| log.purged) {
            let (name, dir) = (group_name(group), storage.folder.state());
            return Err(damage(format_args!("the last checkpoint of {name} is missing from {}", dir.display())));
        }
        // The others are empty, a snapshot or a copy that never came whole, or what one replaced.
        spaces.iter().for_each(|(_, space)| space.retire());

        let (state, resets, saving, progress, pin) = Default::default();
        let machine = Self { group, storage, state, resets, saving, progress, pin };
        machine.reset(position, space)?;
        Ok(Arc::new(machine))
    }

    pub fn applied(&self) -> SnapshotMeta {
        self.state.lock().position.raft.clone()
    }

    pub fn last_applied_index(&self) -> u64 {
        self.progress.borrow().saturating_sub(1)
    }

    /// Waits until the entry at `index` is applied.
    pub async fn wait_applied(&self, index: u64) {
        self.progress.subscribe().wait_for(|applied| *applied > index).await.expect("`self` holds the sender");
    }

    /// Whether a snapshot is being read, so that its receiver will need the entries after it.
    pub fn is_pinned(&self) -> bool {
        Arc::strong_count(&self.pin) > 1
    }

    pub fn space(&self) -> Option<Space> {
        self.state.lock().rows.space.clone()
    }

    /// Replaces the whole state, and gives the space that held the old one.
    fn reset(&self, position: Position, space: Option<Space>) -> io::Result<Option<Space>> {
        let raft = position.raft.clone();
        let fresh = State { position, rows: Rows::on(space), ..State::default() };
        let mut state = self.state.lock();
        self.resets.fetch_add(1, Release);
        let old = std::mem::replace(&mut *state, fresh);
        drop(state);
        self.storage.remove_unsaved(old.charged_bytes);
        self.load_meta(&raft)?;
        self.progress.send_replace(raft.last_log_id.next_index());
        Ok(old.rows.space)
    }
}

impl Position {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        put_snapshot_meta(&mut out, &self.raft);
        out.put_number(self.epoch);
        out.put_number(self.now_ms);
        out
    }

    pub fn decode(row: &Bytes) -> io::Result<Self> {
        parse("position", row, |row| {
            Some(Self { raft: get_snapshot_meta(row)?, epoch: row.number()?, now_ms: row.number()? })
        })
    }
}

/// Reads a stored row, which is damaged if it cannot be read.
fn parse<'a, T>(what: &str, row: &'a [u8], read: impl FnOnce(&mut Reader<'a>) -> Option<T>) -> io::Result<T> {
    read(&mut Reader(row)).ok_or_else(|| damage(format_args!("a stored {what} is malformed")))
}

impl From<fascicle_wire::Fault> for Stop {
    fn from(fault: fascicle_wire::Fault) -> Self {
        Self::Refused(fault)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Storage(error)
    }
}
