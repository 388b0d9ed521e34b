//! Answers queries from a replica's state. The machine's lock is never held while the disk is read.

use std::io;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering::Acquire;

use bytes::Bytes;
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::{Read, RequestId, Slice, Table, Written};
use fascicle_wire::{Code, Fault, Run};

use super::history::{CHUNK_BYTES, chunk, parse_outline};
use super::receipts::{Key, Window};
use super::thread::Thread;
use super::{Machine, Stop};
use crate::health::{OpenError, damage, is_damage};
use crate::query::{Answer, Query};
use crate::store::keys::{self, Span};
use crate::store::{Wanted, scan};

impl Machine {
    /// It may read the disk.
    pub fn query(&self, query: &Query) -> Result<Answer, Fault> {
        let answer = loop {
            // A snapshot brings another replica's chunks, which are cut in other places.
            let resets = self.resets.load(Acquire);
            let answer = self.answer(query);
            if self.resets.load(Acquire) == resets {
                break answer;
            }
        };
        answer.map_err(|stop| match stop {
            Stop::Refused(fault) => fault,
            Stop::Storage(error) => {
                self.storage.report(&error);
                // A node that has peers leaves the shard to a replica that is whole.
                let code = if self.storage.has_peers() { Code::Unavailable } else { Code::Internal };
                if is_damage(&error) { Fault::new(code, OpenError::from(error)) } else { Fault::new(code, error) }
            }
        })
    }

    fn answer(&self, query: &Query) -> Result<Answer, Stop> {
        match query {
            Query::Thread(id) => self.with_thread(id, |thread| Answer::Thread(thread.info(id))),
            Query::Threads { after, limit } => self.threads(after.as_deref(), *limit as usize).map(Answer::Threads),
            Query::Read(read) => self.read(read).map(Answer::Slice),
            Query::Recall { thread, request } => self.recall(thread, request).map(Answer::Recalled),
            Query::Note { table, thread, key } => self
                .get(&keys::note(*table as u8, thread.as_bytes(), key.as_bytes()))
                .map(Answer::Note)
                .map_err(Stop::from),
            Query::Notes { table, thread, after, limit } => {
                self.notes(*table, thread.as_deref(), after.as_ref(), *limit as usize).map(Answer::Notes)
            }
        }
    }

    /// The answer, if it takes no waiting.
    pub fn query_now(&self, query: &Query) -> Option<Answer> {
        let Query::Thread(id) = query else { return None };
        Some(Answer::Thread(self.state.try_lock()?.threads.get(id.as_bytes())?.info(id)))
    }

    pub(super) fn scan(
        &self,
        range: Range<keys::Key>,
        wanted: Wanted,
        visit: impl FnMut(Bytes, Bytes) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<()> {
        scan(|range| self.state.lock().rows.view(range), range, wanted, visit)
    }

    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        let lookup = self.state.lock().rows.lookup(key);
        lookup.finish(key)
    }

    fn with_thread<T>(&self, id: &str, look: impl FnOnce(&Thread) -> T) -> Result<T, Stop> {
        let state = self.state.lock();
        if let Some(thread) = state.threads.get(id.as_bytes()) {
            return Ok(look(thread));
        }
        // Under the same lock: the row of a thread created after this would be ahead of its sealed chunks.
        let key = keys::thread(id.as_bytes());
        let row = state.rows.lookup(&key);
        drop(state);
        Ok(look(&Thread::load(id.as_bytes(), row.finish(&key)?, |key| self.get(key))?))
    }

    fn threads(&self, after: Option<&str>, limit: usize) -> Result<Vec<ThreadInfo>, Stop> {
        let range = keys::within_after(keys::THREADS, after.map(|after| keys::thread(after.as_bytes())));
        let (mut threads, saves) = (Vec::new(), self.state.lock().threads.saves());
        self.scan(range, Wanted::Values, |key, row| {
            let id = String::from_utf8_lossy(&key[keys::THREADS.len()..]);
            let state = self.state.lock();
            // The row is behind only if the thread is in memory, or has left it during the scan.
            let is_current = state.threads.saves() == saves && state.threads.get(id.as_bytes()).is_none();
            drop(state);
            let thread = match is_current {
                true => Thread::load(id.as_bytes(), Some(row), |_| Ok(None)).map(|thread| thread.info(&id)),
                false => self.with_thread(&id, |thread| thread.info(&id)),
            };
            match thread {
                Ok(thread) => threads.push(thread),
                // Deleted meanwhile.
                Err(Stop::Refused(_)) => {}
                Err(Stop::Storage(error)) => return Err(error),
            }
            Ok(until(threads.len() >= limit))
        })?;
        threads.truncate(limit);
        Ok(threads)
    }

    fn notes(
        &self,
        table: Table,
        thread: Option<&str>,
        after: Option<&(String, String)>,
        limit: usize,
    ) -> Result<Vec<(String, String, Bytes)>, Stop> {
        let note = |thread: &str, key: &str| keys::note(table as u8, thread.as_bytes(), key.as_bytes());
        let prefix = thread.map_or_else(|| keys::table(table as u8), |thread| note(thread, ""));
        let mut notes = Vec::new();
        self.scan(
            keys::within_after(&prefix, after.map(|(thread, key)| note(thread, key))),
            Wanted::Values,
            |key, value| {
                let (thread, key) = keys::split_note(&key).ok_or_else(|| damage("a stored note is malformed"))?;
                notes.push((thread.to_owned(), key.to_owned(), value));
                Ok(until(notes.len() >= limit))
            },
        )?;
        notes.truncate(limit);
        Ok(notes)
    }

    fn recall(&self, thread: &str, request: &RequestId) -> Result<Option<Written>, Stop> {
        let state = self.state.lock();
        let now_ms = state.position.now_ms;
        match *request {
            RequestId::Producer { producer, id, follows, floor } => {
                if let Some(window) = state.producers.get(producer, now_ms) {
                    return Ok(window.recall(id, follows, floor)?);
                }
                drop(state);
                Ok(Window::load(producer, now_ms, |key| self.get(key))?.recall(id, follows, floor)?)
            }
            RequestId::Key { ref key, hash } => {
                drop(state);
                Key { thread: thread.as_bytes(), key: key.as_bytes(), hash }.recall(now_ms, |key| self.get(key))
            }
        }
    }

    fn read(&self, read: &Read) -> Result<Slice, Stop> {
        let (head, closed, open) =
            self.with_thread(&read.thread, |thread| (thread.head, thread.closed, thread.open.run(thread.head)))?;
        if read.after > head {
            let message =
                format_args!("the cursor {} is past the thread's end; the valid range is 0 to {head}", read.after);
            return Err(Fault::new(Code::BadRequest, message).into());
        }
        let mut page = Page { read, runs: Vec::new(), through: read.after, entries: 0, bytes: 0, full: false };
        if read.after + 1 < open.first
            && let Err(error) = self.read_sealed(&mut page, open.first)
        {
            // Chunks also go missing when their thread is deleted during the read.
            self.with_thread(&read.thread, |_| ())?;
            return Err(error.into());
        }
        page.take(&open);
        Ok(Slice { through: if page.full { page.through } else { head }, runs: page.runs, head, closed })
    }

    /// Fills the page from the chunks before the entry `end`, through whichever index suits its filter.
    fn read_sealed(&self, page: &mut Page<'_>, end: u64) -> io::Result<()> {
        let Read { thread, filter, after, .. } = page.read;
        let id = thread.as_bytes();
        let (chunks, outlines) = (keys::chunks(id), keys::outlines(id));
        let lost = || damage(format_args!("some history of thread {thread:?} is missing"));
        let index = match &filter.invocation {
            Some(invocation) if invocation.len() > fascicle_wire::MAX_LABEL_BYTES => return Ok(()),
            Some(invocation) => keys::invocation(id, invocation.as_bytes()),
            None if filter.without_deltas => outlines.clone(),
            None => chunks.clone(),
        };
        let range = Span { last: after + 1, count: 0 }.key(&index)..Span { last: end, count: 0 }.key(&index);
        self.scan(range, Wanted::Values, |key, value| {
            let span = Span::of(&key).ok_or_else(lost)?;
            let whole = || io::Result::Ok(vec![chunk(span, self.get(&span.key(&chunks))?.ok_or_else(lost)?)]);
            let outline = |row: Bytes| if row.is_empty() { whole() } else { parse_outline(&row) };
            let runs = match (&filter.invocation, filter.without_deltas) {
                (None, false) if filter.keeps_all() && span.first() > page.through + 1 => return Err(lost()),
                (None, false) => vec![chunk(span, value)],
                (None, true) => outline(value)?,
                (Some(_), false) => whole()?,
                (Some(_), true) => self.get(&span.key(&outlines))?.map(outline).transpose()?.unwrap_or_default(),
            };
            runs.iter().for_each(|run| page.take(run));
            Ok(until(page.full))
        })?;
        if filter.keeps_all() && !page.full && page.through + 1 < end { Err(lost()) } else { Ok(()) }
    }
}

fn until(done: bool) -> ControlFlow<()> {
    if done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

/// The answer to a [`Read`], as it fills.
struct Page<'a> {
    read: &'a Read,
    runs: Vec<Run>,
    /// The last entry taken.
    through: u64,
    entries: u32,
    bytes: usize,
    full: bool,
}

impl Page<'_> {
    fn take(&mut self, run: &Run) {
        if self.full || run.batch.is_empty() || run.last() <= self.through {
            return;
        }
        let Read { filter, max_entries, max_bytes, .. } = self.read;
        for mut run in filter.apply(&run.after(self.through)) {
            let (entries_left, bytes_left) =
                (max_entries - self.entries, (*max_bytes as usize).saturating_sub(self.bytes));
            if run.batch.count() > entries_left || run.batch.bytes().len() > bytes_left {
                let mut bytes = 0;
                let fitting = run.batch.iter().take_while(|record| {
                    bytes += record.as_bytes().len();
                    bytes <= bytes_left
                });
                let count = (fitting.take(entries_left as usize).count() as u32).max((self.entries == 0).into());
                (run.batch, self.full) = (run.batch.split_at(count.min(entries_left)).0, true);
            }
            if !run.batch.is_empty() {
                self.through = run.last();
                self.entries += run.batch.count();
                self.bytes += run.batch.bytes().len();
                self.runs.push(run);
            }
            if self.full {
                return;
            }
        }
        // A long read ends between chunks, so that the next does not fetch the same chunk again.
        let is_long = self.bytes >= CHUNK_BYTES / 2 && self.bytes + CHUNK_BYTES > *max_bytes as usize;
        self.full = filter.keeps_all() && (self.entries == *max_entries || is_long);
    }
}
