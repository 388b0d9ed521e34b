//! A thread's state. It is in memory only from a write until a checkpoint finds it unused.

use std::io;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::ThreadSpec;
use fascicle_wire::{Code, Fault};
use foldhash::HashMap;
use smallvec::SmallVec;

use super::history::OpenChunk;
use super::{Stop, parse};
use crate::codec::Put;
use crate::propose::encoding::{get_spec, put_spec};
use crate::store::{Rows, keys};
use crate::tail::{Tail, Tails};

/// What a thread in memory costs, with the rows that a checkpoint makes of it.
const THREAD_BYTES: usize = 768;
/// A shard keeps no more threads than this past a checkpoint.
const KEPT_THREADS: usize = 8192;

#[derive(Default)]
pub struct Thread {
    pub head: u64,
    pub updated_ms: u64,
    pub closed: bool,
    /// Whether only its actor may add entries.
    pub has_actor: bool,
    /// Whether it changed since the last checkpoint.
    pub dirty: bool,
    pub open: OpenChunk,
    tail: Option<Weak<Tail>>,
    /// [`Tails::opened`] when `tail` was looked up.
    tails_opened: u64,
    /// Apart, so that what every append touches fits in few cache lines.
    fixed: Box<Fixed>,
}

#[derive(Default)]
struct Fixed {
    spec: ThreadSpec,
    created_ms: u64,
}

#[derive(Default)]
pub struct Threads {
    /// A minted id fits inline, which spares each write a cache miss.
    by_id: HashMap<SmallVec<[u8; 24]>, Thread>,
    saves: u64,
}

impl Thread {
    pub fn new(spec: ThreadSpec, created_ms: u64) -> Self {
        let has_actor = spec.agent.is_some() || spec.coalesce_ms > 0;
        Self { has_actor, fixed: Box::new(Fixed { spec, created_ms }), ..Self::default() }
    }

    /// Reads the thread's `row`. Without one, it asks `get` why.
    pub(super) fn load(
        id: &[u8],
        row: Option<Bytes>,
        get: impl Fn(&[u8]) -> io::Result<Option<Bytes>>,
    ) -> Result<Self, Stop> {
        let Some(row) = row else {
            return Err(if get(&keys::deleted(id))?.is_some() { gone(id) } else { not_found(id) }.into());
        };
        Ok(parse("thread", &row, |row| {
            let fresh = Self::new(get_spec(row)?, row.number()?);
            Some(Self { head: row.number()?, updated_ms: row.number()?, closed: row.flag()?, ..fresh })
        })?)
    }

    /// Writes the thread's row and its open chunk.
    pub fn save(&mut self, id: &[u8], rows: &mut Rows) {
        self.open.seal(id, self.head, rows);
        self.save_row(id, rows);
    }

    pub fn save_row(&self, id: &[u8], rows: &mut Rows) {
        let mut row = Vec::with_capacity(32);
        put_spec(&mut row, &self.fixed.spec);
        [self.fixed.created_ms, self.head, self.updated_ms].into_iter().for_each(|number| row.put_number(number));
        row.push(self.closed.into());
        rows.put(keys::thread(id), row);
    }

    /// The row that reserves its name, if the name is a key.
    pub fn name_key(&self) -> Option<keys::Key> {
        name_key(&self.fixed.spec)
    }

    pub fn info(&self, id: &str) -> ThreadInfo {
        let ThreadSpec { agent, name, group, coalesce_ms, .. } = self.fixed.spec.clone();
        let (seq, created_ms, updated_ms, closed) = (self.head, self.fixed.created_ms, self.updated_ms, self.closed);
        ThreadInfo { id: id.to_owned(), agent, name, group, coalesce_ms, seq, created_ms, updated_ms, closed }
    }

    /// The thread's tail, if someone watches it. It is looked up again only after a tail was opened somewhere.
    #[inline]
    pub fn tail(&mut self, id: &[u8], tails: &Tails) -> Option<Arc<Tail>> {
        let known = self.tail.as_ref().and_then(Weak::upgrade);
        let opened = tails.opened();
        if known.is_some() || self.tails_opened == opened {
            return known;
        }
        let tail = tails.get(str::from_utf8(id).ok()?);
        (self.tail, self.tails_opened) = (tail.as_ref().map(Arc::downgrade), opened);
        tail
    }
}

impl Threads {
    pub fn get(&self, id: &[u8]) -> Option<&Thread> {
        self.by_id.get(id)
    }

    /// Hands the thread to `change`, having loaded it if need be.
    #[inline]
    pub(super) fn with<T>(
        &mut self,
        id: &[u8],
        rows: &mut Rows,
        change: impl FnOnce(&mut Thread, &mut Rows) -> Result<T, Stop>,
    ) -> Result<T, Stop> {
        let thread = match self.by_id.get_mut(id) {
            Some(thread) => thread,
            None => self.insert(id, Thread::load(id, rows.get(&keys::thread(id))?, |key| rows.get(key))?, rows),
        };
        change(thread, rows)
    }

    pub fn insert(&mut self, id: &[u8], thread: Thread, rows: &mut Rows) -> &mut Thread {
        rows.unsaved_bytes += THREAD_BYTES;
        self.by_id.entry(id.into()).insert_entry(thread).into_mut()
    }

    pub fn remove(&mut self, id: &[u8]) {
        self.by_id.remove(id);
    }

    /// How often threads may have left memory.
    pub fn saves(&self) -> u64 {
        self.saves
    }

    /// Saves the threads that changed, and forgets the others.
    pub fn save(&mut self, rows: &mut Rows) {
        let mut kept = 0;
        self.saves += 1;
        self.by_id.retain(|id, thread| {
            let changed = std::mem::take(&mut thread.dirty);
            if changed {
                thread.save(id, rows);
                kept += 1;
            }
            changed && kept <= KEPT_THREADS
        });
        self.by_id.shrink_to(2 * self.by_id.len());
    }
}

pub fn name_key(spec: &ThreadSpec) -> Option<keys::Key> {
    let name = spec.name.as_deref().filter(|_| spec.name_is_key)?;
    Some(keys::name(spec.agent.as_deref().unwrap_or_default(), name))
}

#[cold]
pub fn refuse(code: Code, id: &[u8], what: impl std::fmt::Display) -> Fault {
    Fault::new(code, format_args!("thread {:?} {what}", String::from_utf8_lossy(id)))
}

pub fn gone(id: &[u8]) -> Fault {
    refuse(Code::Gone, id, "was deleted")
}

fn not_found(id: &[u8]) -> Fault {
    refuse(Code::NotFound, id, "does not exist")
}
