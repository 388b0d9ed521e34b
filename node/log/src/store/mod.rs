//! The replicas' rows on disk: one fjall database, with a keyspace for each replica.
//!
//! Rows reach it only in checkpoints, each of which fjall ingests as sorted files, synced and all at once. So fjall's
//! journal and memtables stay empty: the Raft log already holds whatever is newer.
//!
//! A keyspace is never deleted, only emptied and used again. fjall keeps every past state of its list of keyspaces until
//! a restart, and without workers it holds on to the files of a deleted one.

mod blob_names;
mod copy;
mod files;
pub(crate) mod keys;
mod manifest;
mod rows;
mod snapshot;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use fjall::compaction::Leveled;
use fjall::config::{PartitioningPolicy, PinningPolicy};
use fjall::{AbstractTree, CompressionType, Database, Keyspace, KeyspaceCreateOptions, KvSeparationOptions};
use parking_lot::Mutex;

use self::blob_names::AfterMerge;
pub(crate) use self::copy::Draft;
pub(crate) use self::rows::{Changes, Rows, Wanted, scan};
pub(crate) use self::snapshot::{Received, is_last_chunk};
pub use self::snapshot::{SnapshotData, SnapshotReceiver};
use crate::folder::sync_parent;
use crate::health::{at, damage};
use crate::raft::{GroupId, group_name};

const CACHE_BYTES: u64 = 32 << 20;
/// Leaves most of a default limit of 1,024 descriptors to sockets.
const OPEN_FILES: usize = 256;
/// Larger values, which are nearly all chunks, are written once and never moved by compaction.
const BLOB_BYTES: u32 = 512;

pub(crate) struct Store {
    dir: PathBuf,
    database: Database,
    after_merge: AfterMerge,
    next_generation: AtomicU64,
    /// By name, the keyspaces that are no replica's.
    retired: Mutex<BTreeMap<String, Retired>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Retired {
    StillHeld,
    Empty,
}

/// One generation of a replica's rows. A snapshot is received into a new one, beside the one in use.
#[derive(Clone)]
pub(crate) struct Space(Arc<SpaceInner>);

pub(crate) struct SpaceInner {
    store: Arc<Store>,
    group: GroupId,
    name: String,
    keyspace: Keyspace,
    /// The keys written to it, while a [`Draft`] needs to know.
    written: Mutex<Option<BTreeSet<Bytes>>>,
}

impl Store {
    pub fn create(dir: &Path) -> io::Result<()> {
        open_database(dir, AfterMerge::default())?;
        sync_parent(&dir.join("keyspaces/0"))
    }

    pub fn open(dir: &Path) -> io::Result<Arc<Self>> {
        manifest::verify(dir)?;
        let after_merge = AfterMerge::default();
        let database = open_database(dir, after_merge.clone())?;
        let last = database.list_keyspace_names().iter().filter_map(|name| Some(parse_name(name)?.1)).max();
        Ok(Arc::new(Self {
            dir: dir.to_owned(),
            database,
            after_merge,
            next_generation: AtomicU64::new(last.unwrap_or(0) + 1),
            retired: Mutex::default(),
        }))
    }

    /// The groups that have rows.
    pub fn groups(self: &Arc<Self>) -> Vec<GroupId> {
        let spaces = self.names_in_use().into_iter().filter_map(|(group, name)| self.space(group, name).ok());
        spaces.filter(|space| !space.files().is_empty()).map(|space| space.group).collect()
    }

    /// At most one is the replica's. The others are empty, or what a crash left of a snapshot or a copy.
    pub fn spaces(self: &Arc<Self>, group: GroupId) -> io::Result<Vec<Space>> {
        let own = self.names_in_use().into_iter().filter(|(owner, _)| *owner == group);
        own.map(|(_, name)| self.space(group, name)).collect()
    }

    /// An empty one.
    pub fn new_space(self: &Arc<Self>, group: GroupId) -> io::Result<Space> {
        let is_spare = |name: &String, state: &mut Retired| {
            *state == Retired::Empty && parse_name(name).is_some_and(|(owner, _)| owner == group)
        };
        let spare = self.retired.lock().extract_if(.., is_spare).next().map(|(name, _)| name);
        let name = spare.unwrap_or_else(|| format!("{group}-{}", self.next_generation.fetch_add(1, Relaxed)));
        let space = self.space(group, name)?;
        // fjall syncs a keyspace's folder, but not the name of it.
        sync_parent(space.keyspace.path()).map(|()| space)
    }

    fn names_in_use(&self) -> Vec<(GroupId, String)> {
        let names = self.database.list_keyspace_names().into_iter().map(|name| name.to_string());
        let in_use = names.filter(|name| !self.retired.lock().contains_key(name));
        in_use.filter_map(|name| Some((parse_name(&name)?.0, name))).collect()
    }

    /// Fails unless `bytes` could be written just now. A write of fjall's that fails leaves its files until a restart.
    pub fn check_room(&self, bytes: u64) -> io::Result<()> {
        let path = self.dir.join("room");
        let written = File::create(&path).and_then(|mut file| io::copy(&mut io::repeat(0).take(bytes), &mut file));
        fs::remove_file(&path).ok();
        written.map(drop).map_err(at(self.dir.display()))
    }

    fn space(self: &Arc<Self>, group: GroupId, name: String) -> io::Result<Space> {
        let options = || {
            let blobs = KvSeparationOptions::default().separation_threshold(BLOB_BYTES);
            // Filters and indexes in small parts that come and go with the cache, so that stored rows cost no memory.
            KeyspaceCreateOptions::default()
                .with_kv_separation(Some(blobs.compression(CompressionType::None)))
                .filter_block_partitioning_policy(PartitioningPolicy::all(true))
                .index_block_partitioning_policy(PartitioningPolicy::all(true))
                .filter_block_pinning_policy(PinningPolicy::all(false))
                .index_block_pinning_policy(PinningPolicy::all(false))
        };
        let keyspace = self.database.keyspace(&name, options).map_err(to_io).map_err(at(self.dir.display()))?;
        Ok(Space(Arc::new(SpaceInner { store: self.clone(), group, name, keyspace, written: Mutex::default() })))
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.dir)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}

impl Space {
    pub fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        // Through a view, which keeps compaction from dropping the files that the read has chosen.
        let value = fjall::Readable::get(&self.view(), &self.keyspace, key);
        Ok(value.map_err(|error| self.error(error))?.map(Bytes::from))
    }

    /// Stores `rows`, which are in order, durably and all at once. A row without a value is removed.
    pub fn ingest(&self, rows: impl Iterator<Item = io::Result<(Bytes, Option<Bytes>)>>) -> io::Result<()> {
        let mut ingestion = self.keyspace.start_ingestion().map_err(|error| self.error(error))?;
        for row in rows {
            let row = row?;
            if let Some(written) = &mut *self.written.lock() {
                written.insert(row.0.clone());
            }
            let written = match row {
                (key, Some(value)) => ingestion.write(key, value),
                (key, None) => ingestion.write_tombstone(key),
            };
            written.map_err(|error| self.error(error))?;
        }
        blob_names::sync(self.keyspace.path())?;
        ingestion.finish().map_err(|error| self.error(error))
    }

    /// Merges files until fjall sees nothing more to gain.
    pub fn compact(&self, stop: impl Fn() -> bool) -> io::Result<()> {
        let tree = &self.keyspace.tree;
        let stored_bytes = tree.current_version().iter_tables().map(|table| table.metadata.file_size).sum();
        let strategy = Arc::new(Leveled::default().with_table_target_size(table_bytes(stored_bytes)));
        loop {
            let before = tree.current_version().id();
            let unread = self.store.database.supervisor.snapshot_tracker.get_seqno_safe_to_gc();
            let merge = || tree.compact(strategy.clone(), unread).map_err(|error| self.error(error.into()));
            self.store.after_merge.around(self.keyspace.path(), merge)?;
            if tree.current_version().id() == before || stop() {
                return Ok(());
            }
        }
    }

    pub fn size_bytes(&self) -> u64 {
        self.keyspace.disk_space()
    }

    /// The files go when the last reader lets go of them. A start before that finds them as they were.
    pub fn retire(&self) {
        self.store.retired.lock().insert(self.name.clone(), Retired::StillHeld);
    }

    fn view(&self) -> fjall::Snapshot {
        self.store.database.snapshot()
    }

    #[cold]
    fn error(&self, error: fjall::Error) -> io::Error {
        at(format_args!("{} in {}", group_name(self.group), self.keyspace.path().display()))(to_io(error))
    }
}

impl Deref for Space {
    type Target = SpaceInner;

    fn deref(&self) -> &SpaceInner {
        &self.0
    }
}

impl Drop for SpaceInner {
    fn drop(&mut self) {
        if self.store.retired.lock().get(&self.name) != Some(&Retired::StillHeld) {
            return;
        }
        match self.empty() {
            Ok(()) => _ = self.store.retired.lock().insert(self.name.clone(), Retired::Empty),
            Err(error) => {
                tracing::warn!("{} keeps unused files until the next start: {error}", self.keyspace.path().display());
            }
        }
    }
}

/// The size of the files that a merge writes. Every fourth checkpoint rewrites the first level, which is four such files.
/// With fjall's 64 MiB that would be all of a replica's keys, and with a small fixed size there would be too many files.
fn table_bytes(stored_bytes: u64) -> u64 {
    stored_bytes.saturating_mul(16 << 10).isqrt().clamp(128 << 10, 64 << 20)
}

fn open_database(dir: &Path, after_merge: AfterMerge) -> io::Result<Database> {
    // No workers: one that met a full disk would poison the database for good. `Space::compact` does their job.
    let builder = Database::builder(dir).worker_threads_unchecked(0);
    let builder = builder.with_compaction_filter_factories(Arc::new(move |_| Some(Arc::new(after_merge.clone()))));
    builder.cache_size(CACHE_BYTES).max_cached_files(Some(OPEN_FILES)).open().map_err(to_io).map_err(at(dir.display()))
}

fn parse_name(name: &str) -> Option<(GroupId, u64)> {
    let (group, generation) = name.split_once('-')?;
    group.parse().ok().zip(generation.parse().ok())
}

fn to_io(error: fjall::Error) -> io::Error {
    match error {
        fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => match error.kind() {
            // A file that the lists name, or a place in one.
            io::ErrorKind::NotFound | io::ErrorKind::InvalidInput => damage(error),
            _ => error,
        },
        fjall::Error::Locked | fjall::Error::Poisoned | fjall::Error::KeyspaceDeleted => io::Error::other(error),
        fjall::Error::Storage(fjall::LsmError::ChecksumMismatch { .. }) => damage("a block fails its checksum"),
        error => damage(format_args!("a file is cut or changed ({error})")),
    }
}

#[cfg(test)]
mod tests;
