//! The one thread that writes the Raft log. Whatever gathers during a sync, from any group, is the next one.

use std::fs::File;
use std::io;
use std::mem::{swap, take};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::record::Record;
use super::recover::{open_segment, segment_path};
use super::{State, Waiter, Wal};
use crate::folder::sync_parent;
use crate::health::Health;

/// A buffer that a burst has grown is cut back to this.
const KEPT_BUFFER_BYTES: usize = 4 << 20;
/// The most that the mark on disk lags behind. Syncing it with every commit would double the cost of one.
const MARK_LAG: Duration = Duration::from_secs(1);

struct Writer<'a> {
    wal: &'a Wal,
    health: &'a Health,
    /// Where the present segment starts.
    start: u64,
    file: Arc<File>,
    buffer: Vec<u8>,
    waiters: Vec<Waiter>,
    runtime: Option<Handle>,
    /// When the mark, which has moved, must be synced.
    mark_due: Option<Instant>,
}

pub fn run(wal: &Wal, health: &Health) {
    let last = wal.state.lock().segments.last_key_value().map(|(start, file)| (*start, file.clone()));
    let (start, file) = last.expect("recovery found a segment");
    let (buffer, waiters, runtime, mark_due) = Default::default();
    let mut writer = Writer { wal, health, start, file, buffer, waiters, runtime, mark_due };
    if let Err(error) = writer.run() {
        // After a failed sync the kernel may have dropped the pages, and a second sync would then report success.
        health.fail(format_args!("cannot write the Raft log in {}: {error}", wal.dir.display()));
        wal.close();
        writer.waiters.into_iter().for_each(|waiter| waiter.tell(false));
    }
}

impl Writer<'_> {
    fn run(&mut self) -> io::Result<()> {
        loop {
            let mut state = self.wal.state.lock();
            state.syncing_since = None;
            let is_idle = |state: &mut State| state.waiters.is_empty() && !state.wanted && !state.closed;
            match self.mark_due {
                Some(due) => drop(self.wal.work.wait_while_until(&mut state, is_idle, due)),
                None => self.wal.work.wait_while(&mut state, is_idle),
            }
            if state.closed {
                return Ok(());
            }
            (state.wanted, state.syncing_since) = (false, Some(Instant::now()));
            self.runtime = self.runtime.take().or_else(|| state.runtime.clone());
            swap(&mut state.buffer, &mut self.buffer);
            swap(&mut state.waiters, &mut self.waiters);
            let (end, written) = (state.end, state.end - self.buffer.len() as u64);
            state.groups.values_mut().for_each(|log| log.trim(written));
            let segment_is_full = end - self.start >= if take(&mut state.ending) { 1 } else { self.wal.segment_bytes };
            if segment_is_full {
                restate(&mut state)?;
            }
            drop(state);

            if !self.buffer.is_empty() {
                self.write(written, end)?;
            }
            self.tell_waiters();
            if segment_is_full {
                self.start_segment(end)?;
            }
            if self.mark_due.take_if(|due| *due <= Instant::now()).is_some() {
                self.wal.mark.lock().file()?.sync_data()?;
            }
        }
    }

    /// Several groups are told on Raft's own thread. From here, the first would wake that thread and have its whole
    /// commit sent out before the second had heard.
    fn tell_waiters(&mut self) {
        let callers = self.waiters.extract_if(.., |waiter| matches!(waiter, Waiter::Caller(_)));
        callers.for_each(|caller| caller.tell(true));
        let groups = take(&mut self.waiters);
        let runtime = self.runtime.as_ref().filter(|_| groups.len() > 1);
        let tell = move || groups.into_iter().for_each(|group| group.tell(true));
        match runtime {
            Some(runtime) => drop(runtime.spawn(async { tell() })),
            None => tell(),
        }
    }

    fn write(&mut self, position: u64, end: u64) -> io::Result<()> {
        self.health.with_room(|| self.file.write_all_at(&self.buffer, position - self.start))?;
        self.file.sync_data()?;
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_BUFFER_BYTES);
        let mut mark = self.wal.mark.lock();
        mark.synced = end;
        self.mark_due.get_or_insert_with(|| Instant::now() + MARK_LAG);
        self.health.with_room(|| mark.write())
    }

    fn start_segment(&mut self, start: u64) -> io::Result<()> {
        let path = segment_path(&self.wal.dir, start);
        (self.start, self.file) = (start, Arc::new(self.health.with_room(|| open_segment(&path))?));
        sync_parent(&path)?;
        self.wal.state.lock().segments.insert(start, self.file.clone());
        Ok(())
    }
}

/// Opens the next segment with every group's vote and bounds, so that it needs none of the segments before it.
fn restate(state: &mut State) -> io::Result<()> {
    let changes = state.groups.iter().flat_map(|(group, log)| log.restatement().map(|change| (*group, change)));
    changes.collect::<Vec<_>>().into_iter().try_for_each(|(group, change)| state.push(group, Record::Change(change)))
}
