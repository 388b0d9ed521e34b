//! The replicas' rows on disk: one fjall database, with a keyspace for each replica.
//!
//! Rows reach it only in checkpoints, each of which fjall ingests as sorted files, synced and all at once. So fjall's
//! journal and memtables stay empty: the Raft log already holds whatever is newer.

mod blob_names;
mod copy;
mod files;
pub(crate) mod keys;
mod manifest;
mod rows;
mod snapshot;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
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
}

/// One generation of a replica's rows. A snapshot is received into a new one, beside the one in use.
#[derive(Clone)]
pub(crate) struct Space {
    /// First, so that it is dropped while the database is still locked.
    shared: Arc<Shared>,
    store: Arc<Store>,
    group: GroupId,
    keyspace: Keyspace,
}

/// What the clones of a [`Space`] have in common.
struct Shared {
    path: PathBuf,
    /// The file that announces its deletion.
    farewell: PathBuf,
    is_deleted: AtomicBool,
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
        manifest::forget_deletions(dir)?;
        let last = database.list_keyspace_names().iter().filter_map(|name| Some(parse_name(name)?.1)).max();
        Ok(Arc::new(Self {
            dir: dir.to_owned(),
            database,
            after_merge,
            next_generation: AtomicU64::new(last.unwrap_or(0) + 1),
        }))
    }

    pub fn groups(&self) -> Vec<GroupId> {
        self.database.list_keyspace_names().iter().filter_map(|name| Some(parse_name(name)?.0)).collect()
    }

    /// A group has several only while it receives a snapshot, or after a crash in that.
    pub fn spaces(self: &Arc<Self>, group: GroupId) -> io::Result<Vec<Space>> {
        let names = self.database.list_keyspace_names();
        let own = names.iter().filter(|name| parse_name(name).is_some_and(|(owner, _)| owner == group));
        own.map(|name| self.space(group, name)).collect()
    }

    pub fn new_space(self: &Arc<Self>, group: GroupId) -> io::Result<Space> {
        let space = self.space(group, &format!("{group}-{}", self.next_generation.fetch_add(1, Relaxed)))?;
        // fjall syncs a keyspace's folder, but not the name of it.
        sync_parent(space.keyspace.path()).map(|()| space)
    }

    /// Fails unless `bytes` could be written just now. A write of fjall's that fails leaves its files until a restart.
    pub fn check_room(&self, bytes: u64) -> io::Result<()> {
        let path = self.dir.join("room");
        let written = File::create(&path).and_then(|mut file| io::copy(&mut io::repeat(0).take(bytes), &mut file));
        fs::remove_file(&path).ok();
        written.map(drop).map_err(at(self.dir.display()))
    }

    fn space(self: &Arc<Self>, group: GroupId, name: &str) -> io::Result<Space> {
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
        let keyspace = self.database.keyspace(name, options).map_err(to_io).map_err(at(self.dir.display()))?;
        let (path, farewell) = (keyspace.path().to_owned(), manifest::farewell(&self.dir, keyspace.id()));
        let shared = Arc::new(Shared { path, farewell, is_deleted: false.into(), written: Mutex::default() });
        Ok(Space { shared, store: self.clone(), group, keyspace })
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
            if let Some(written) = &mut *self.shared.written.lock() {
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
        let (tree, strategy) = (&self.keyspace.tree, &self.keyspace.config.compaction_strategy);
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

    /// The files go when the last reader lets go of them.
    pub fn delete(&self) -> io::Result<()> {
        manifest::announce_deletion(&self.shared.farewell)?;
        self.store.database.delete_keyspace(self.keyspace.clone()).map_err(|error| self.error(error))?;
        self.shared.is_deleted.store(true, Relaxed);
        Ok(())
    }

    fn view(&self) -> fjall::Snapshot {
        self.store.database.snapshot()
    }

    #[cold]
    fn error(&self, error: fjall::Error) -> io::Error {
        at(format_args!("{} in {}", group_name(self.group), self.keyspace.path().display()))(to_io(error))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if *self.is_deleted.get_mut()
            && let Err(error) = files::remove(&self.path).and_then(|()| fs::remove_file(&self.farewell))
        {
            tracing::warn!("{} stays on the disk until the next start: {error}", self.path.display());
        }
    }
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
