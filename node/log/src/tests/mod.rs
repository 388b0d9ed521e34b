//! One node's log, on a real disk.

mod damage;
mod erasure;
mod fixture;
pub(crate) mod fuzz;
mod reading;
mod receipts;
mod restarts;
mod suite;
mod writing;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fascicle_wire::journal::{Action, Fence, Note, Read, Receipt, RequestId, Slice, Table, ThreadSpec, Write};
use fascicle_wire::payload::{Custom, Text};
use fascicle_wire::{Batch, Code, Fault, Filter, NewEntry, Payload};
use tempfile::TempDir;

use crate::{Log, OpenError, Options};

const DEADLINE: Duration = Duration::from_secs(120);

/// A data folder, and how it is opened.
struct Disk {
    options: Options,
    _dir: TempDir,
}

impl Disk {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self { options: Options { shards: 2, ..Options::new(dir.path().join("data")) }, _dir: dir }
    }

    fn with_small_checkpoints() -> Self {
        let mut disk = Self::new();
        disk.options.checkpoint_bytes = 128 << 10;
        disk
    }

    async fn open(&self) -> Log {
        self.try_open().await.unwrap()
    }

    /// A log that was dropped lets go of its folder a moment later.
    async fn try_open(&self) -> Result<Log, OpenError> {
        let start = Instant::now();
        loop {
            match Log::open(self.options.clone()).await {
                Err(OpenError::InUse(_)) if start.elapsed() < DEADLINE => pause().await,
                opened => return opened,
            }
        }
    }

    /// Stops as a crash would, and starts again.
    async fn crash(&self, log: Log) -> Log {
        drop(log);
        self.open().await
    }

    async fn restart(&self, log: Log) -> Log {
        log.shutdown().await;
        self.crash(log).await
    }

    /// Waits until the log is gone from the folder.
    async fn release(&self, log: Log) {
        drop(log);
        self.released().await;
    }

    async fn released(&self) {
        eventually(|| std::fs::File::open(&self.options.dir).unwrap().try_lock().is_ok()).await;
    }

    /// Every file under `path`, in order.
    fn files(&self, path: &str) -> Vec<PathBuf> {
        let mut files = walk(&self.options.dir.join(path));
        files.sort();
        files
    }
}

fn walk(path: &Path) -> Vec<PathBuf> {
    let list = |dir: std::fs::ReadDir| dir.flatten().flat_map(|file| walk(&file.path())).collect();
    std::fs::read_dir(path).map_or_else(|_| vec![path.to_owned()], list)
}

fn copy_files(from: &Path, to: &Path) {
    for file in walk(from) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        // fjall's journal is 64 MiB of nothing.
        let is_journal = file.extension().is_some_and(|extension| extension == "jnl");
        std::fs::write(copy, if is_journal { Vec::new() } else { std::fs::read(file).unwrap() }).unwrap();
    }
}

async fn pause() {
    tokio::time::sleep(Duration::from_millis(5)).await;
}

async fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < DEADLINE, "the condition never came true");
        pause().await;
    }
}

fn delta(text: &str) -> NewEntry {
    Payload::MessageDelta(Text { content: text.into() }).into()
}

/// An entry that is not a delta.
fn mark(name: &str) -> NewEntry {
    Payload::Custom(Custom { name: name.into(), ..Custom::default() }).into()
}

fn append(thread: &str, entries: &[NewEntry]) -> Write {
    Write { thread: thread.into(), batch: Batch::encode(entries, 1).unwrap(), ..Write::default() }
}

fn create(thread: &str) -> Write {
    create_with(thread, ThreadSpec::default())
}

fn create_with(thread: &str, spec: ThreadSpec) -> Write {
    Write { action: Action::Create(Box::new(spec)), ..append(thread, &[mark("start")]) }
}

fn close(thread: &str) -> Write {
    Write { action: Action::Close, ..append(thread, &[mark("end")]) }
}

fn delete(thread: &str) -> Write {
    Write { action: Action::Delete, ..append(thread, &[]) }
}

fn noting(thread: &str, table: Table, key: &str, value: Option<&str>) -> Write {
    let note = Note { table, key: key.into(), value: value.map(|value| value.to_owned().into()) };
    Write { notes: vec![note], ..append(thread, &[]) }
}

fn fenced(log: &Log, head: u64, write: Write) -> Write {
    let epoch = log.ownership(log.shard_of(&write.thread)).borrow().unwrap();
    Write { fence: Some(Fence { epoch, head }), ..write }
}

fn answering(request: RequestId, write: Write) -> Write {
    Write { receipts: vec![Receipt { request, entries: write.batch.count(), answer: Bytes::from("answer") }], ..write }
}

fn key(key: &str, hash: u128) -> RequestId {
    RequestId::Key { key: key.into(), hash }
}

fn produced(id: u64, follows: u64, floor: u64) -> RequestId {
    RequestId::Producer { producer: 7, id, follows, floor }
}

fn page(thread: &str, after: u64) -> Read {
    Read { thread: thread.into(), after, filter: Filter::default(), max_entries: u32::MAX, max_bytes: u32::MAX }
}

fn entries(slice: &Slice) -> Vec<(u64, NewEntry)> {
    slice.runs.iter().flat_map(|run| run.iter()).map(|(seq, record)| (seq, record.to_new_entry().unwrap())).collect()
}

/// Every entry after the first.
async fn stored(log: &Log, thread: &str) -> Vec<NewEntry> {
    let entries = entries(&log.read(page(thread, 1)).await.unwrap());
    assert!(entries.iter().map(|(seq, _)| *seq).eq(2..entries.len() as u64 + 2));
    entries.into_iter().map(|(_, entry)| entry).collect()
}

fn code<T>(result: Result<T, Fault>) -> Option<Code> {
    result.err().map(|fault| fault.code)
}

/// Checkpoints the thread's shard.
async fn checkpoint(log: &Log, thread: &str) {
    let machine = log.local.group(log.shard_of(thread)).unwrap().machine.clone();
    tokio::task::spawn_blocking(move || machine.checkpoint()).await.unwrap().unwrap();
}
