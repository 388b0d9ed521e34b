//! The Raft log of every group on this node: one sequence of checksummed records, cut into segment files.
//!
//! It is not kept in fjall. Entries here live for seconds and are never looked up by key, while fjall would write each
//! twice, compact it, and on finding damage cut its journal without a word.

mod group_log;
mod mark;
pub(crate) mod record;
mod recover;
mod writer;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use openraft::storage::IOFlushed;
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use self::group_log::{GroupLog, Place};
use self::mark::Mark;
pub use self::record::Change;
use self::record::Record;
use self::recover::{Recovered, open_segment, recover, segment_path};
use crate::health::{Health, at, damage};
use crate::raft::{Entry, GroupId, TypeConfig};

pub struct Wal {
    dir: PathBuf,
    segment_bytes: u64,
    state: Mutex<State>,
    work: Condvar,
    mark: Mutex<Mark>,
}

#[derive(Default)]
struct State {
    groups: BTreeMap<GroupId, GroupLog>,
    /// By the position of their first byte.
    segments: BTreeMap<u64, Arc<File>>,
    /// The records that the writer has yet to take. They end at `end`.
    buffer: Vec<u8>,
    end: u64,
    waiters: Vec<Waiter>,
    /// Where Raft runs.
    runtime: Option<Handle>,
    /// Whether the writer should take the buffer even though nobody waits for it.
    wanted: bool,
    /// Whether the segment should end even though it is not full.
    ending: bool,
    syncing_since: Option<Instant>,
    closed: bool,
}

/// Who is told when the records before it are synced.
enum Waiter {
    Raft(IOFlushed<TypeConfig>),
    Caller(oneshot::Sender<()>),
}

impl Wal {
    pub fn create(dir: &Path) -> io::Result<()> {
        fs::create_dir(dir).map_err(at(dir.display()))?;
        open_segment(&segment_path(dir, 0))?.sync_all()?;
        Mark::create(dir)
    }

    /// Recovers the log and starts its writer, which runs until [`close`](Self::close).
    pub fn open(dir: &Path, segment_bytes: u64, health: Arc<Health>) -> io::Result<Arc<Self>> {
        let mut mark = Mark::open(dir)?;
        let Recovered { groups, segments, end } = recover(dir, &mark)?;
        mark.synced = end;
        let state = State { groups, segments, end, ..State::default() };
        let (state, mark) = (Mutex::new(state), Mutex::new(mark));
        let wal = Arc::new(Self { dir: dir.to_owned(), segment_bytes, state, work: Condvar::new(), mark });
        let writer = wal.clone();
        std::thread::Builder::new().name("log-writer".into()).spawn(move || writer::run(&writer, &health))?;
        Ok(wal)
    }

    /// The groups that have or had entries.
    pub fn groups(&self) -> Vec<GroupId> {
        self.state.lock().groups.iter().filter(|(_, log)| log.last().is_some()).map(|(group, _)| *group).collect()
    }

    pub fn inspect<T>(&self, group: GroupId, look: impl FnOnce(&GroupLog) -> T) -> T {
        look(self.state.lock().groups.entry(group).or_default())
    }

    /// The position after the last record.
    pub fn end(&self) -> u64 {
        self.state.lock().end
    }

    /// The entries are readable at once. `flushed` is called when they are synced.
    pub fn append(
        self: &Arc<Self>,
        group: GroupId,
        entries: impl IntoIterator<Item = Entry>,
        flushed: IOFlushed<TypeConfig>,
    ) -> io::Result<()> {
        let mut state = self.state.lock();
        if state.closed {
            return Err(closed());
        }
        entries.into_iter().try_for_each(|entry| state.push(group, Record::Entry(entry)))?;
        state.waiters.push(Waiter::Raft(flushed));
        state.runtime.get_or_insert_with(Handle::current);
        if state.waiters.len() == 1 && state.syncing_since.is_none() {
            // Let the other groups that are ready to run append first, so that one sync covers them all.
            let wal = self.clone();
            tokio::spawn(async move {
                tokio::task::yield_now().await;
                wal.work.notify_one();
            });
        }
        Ok(())
    }

    /// Takes effect at once, and is stored with the next sync.
    pub fn change(&self, group: GroupId, change: Change) {
        self.state.lock().push(group, Record::Change(change)).expect("only an entry can be out of place");
    }

    /// Starts a sync, without waiting for it.
    pub fn wake(&self) {
        self.state.lock().wanted = true;
        self.work.notify_one();
    }

    /// Waits until everything so far is synced.
    pub async fn sync(&self) -> io::Result<()> {
        self.request_sync().await.map_err(|_| closed())
    }

    /// Gives a position whose segment holds nothing from before the call.
    pub async fn end_segment(&self) -> io::Result<u64> {
        self.state.lock().ending = true;
        self.sync().await?;
        // The writer opens the next segment after it has answered.
        self.sync().await.map(|()| self.end())
    }

    pub fn sync_blocking(&self) -> io::Result<()> {
        self.request_sync().blocking_recv().map_err(|_| closed())
    }

    fn request_sync(&self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.lock();
        if !state.closed {
            state.waiters.push(Waiter::Caller(sender));
            self.work.notify_one();
        }
        receiver
    }

    /// How long the present write and sync have taken.
    pub fn syncing_for(&self) -> Duration {
        self.state.lock().syncing_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// The entries in `range`, up to the one that passes `max_bytes`.
    pub fn read(&self, group: GroupId, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let (mut stored, mut recent, mut bytes) = (Vec::new(), Vec::new(), 0);
        let state = self.state.lock();
        for (place, entry) in state.groups.get(&group).into_iter().flat_map(|log| log.entries(range.clone())) {
            match entry {
                Some(entry) => recent.push(entry.clone()),
                None => {
                    let (start, file) = state.segments.range(..=place.position).next_back().expect("it is not purged");
                    stored.push((*place, *start, file.clone()));
                }
            }
            bytes += place.size as usize;
            if bytes >= max_bytes {
                break;
            }
        }
        drop(state);
        if stored.is_empty() {
            return Ok(recent);
        }
        let stored = stored.iter().map(|(place, start, file)| self.read_back(place, *start, file));
        stored.chain(recent.into_iter().map(Ok)).collect()
    }

    fn read_back(&self, place: &Place, start: u64, file: &File) -> io::Result<Entry> {
        let (mut bytes, offset) = (vec![0; place.size as usize], place.position - start);
        let entry =
            file.read_exact_at(&mut bytes, offset).and_then(|()| match Record::get(&bytes.into(), place.position) {
                Some((_, Record::Entry(entry), _)) => Ok(entry),
                _ => Err(damage("a Raft entry fails its checksum")),
            });
        entry.map_err(|error| at(format_args!("byte {offset} of {}", segment_path(&self.dir, start).display()))(error))
    }

    /// Deletes the segments whose entries are all purged.
    pub fn reclaim(&self) -> io::Result<()> {
        let state = self.state.lock();
        let keep_from = state.first_needed_segment();
        if state.segments.range(..keep_from).next().is_none() {
            return Ok(());
        }
        drop(state);
        // The purges, and the restatement that opens the first segment to stay, must outlive what they replace.
        self.sync_blocking()?;
        let mut mark = self.mark.lock();
        mark.start = mark.start.max(keep_from);
        mark.write()?;
        let file = mark.file()?;
        drop(mark);
        file.sync_data()?;
        let unused: Vec<_> = self.state.lock().segments.extract_if(..keep_from, |_, _| true).collect();
        unused.into_iter().try_for_each(|(start, _)| fs::remove_file(segment_path(&self.dir, start)))
    }

    /// Stops the writer. What is not yet synced may be lost.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        for waiter in state.waiters.drain(..) {
            waiter.tell(false);
        }
        self.work.notify_one();
    }
}

impl State {
    fn first_needed_segment(&self) -> u64 {
        let needed = self.groups.values().filter_map(|log| Some(log.first()?.position)).min().unwrap_or(self.end);
        self.segments.range(..=needed).next_back().map_or(0, |(start, _)| *start)
    }

    fn push(&mut self, group: GroupId, record: Record) -> io::Result<()> {
        let position = self.end;
        let size = record.put(&mut self.buffer, group, position);
        let log = self.groups.entry(group).or_default();
        match record {
            Record::Change(change) => log.change(change),
            Record::Entry(entry) => log
                .push(Place { log_id: entry.log_id, position, size }, Some(entry))
                .inspect_err(|_| self.buffer.truncate(self.buffer.len() - size as usize))?,
        }
        self.end += u64::from(size);
        Ok(())
    }
}

impl Waiter {
    fn tell(self, synced: bool) {
        match self {
            Self::Raft(flushed) => flushed.io_completed(if synced { Ok(()) } else { Err(closed()) }),
            Self::Caller(caller) if synced => drop(caller.send(())),
            Self::Caller(_) => {}
        }
    }
}

fn closed() -> io::Error {
    io::Error::other("the Raft log is closed")
}
