//! What was answered before: idempotency keys, and each producer's window.
//!
//! Both last a day of log time. Their rows are filed by day, so that a checkpoint drops the old ones as a range.

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;
use fascicle_wire::journal::Written;
use fascicle_wire::{Code, Fault};
use foldhash::HashMap;

use super::{Stop, parse};
use crate::codec::Put;
use crate::store::{Rows, keys};

pub const DAY_MS: u64 = 24 * 60 * 60 * 1000;
/// The most unconfirmed answers that a shard keeps for one producer.
const WINDOW: usize = 4096;
const WINDOW_OVERHEAD_BYTES: usize = 256;

/// The row that is no older than a day, among those that `key` gives for today and yesterday.
fn recent(
    now_ms: u64,
    key: impl Fn(u64) -> keys::Key,
    get: impl Fn(&[u8]) -> io::Result<Option<Bytes>>,
) -> io::Result<Option<(u64, Bytes)>> {
    let today = now_ms / DAY_MS;
    for day in (today.saturating_sub(1)..=today).rev() {
        if let Some(row) = get(&key(day))? {
            let (ms, rest) = parse("receipt", &row, |reader| Some((reader.number()?, row.slice_ref(reader.0))))?;
            return Ok(is_recent(ms, now_ms).then_some((ms, rest)));
        }
    }
    Ok(None)
}

#[inline]
fn is_recent(ms: u64, now_ms: u64) -> bool {
    now_ms.saturating_sub(ms) < DAY_MS
}

/// An idempotency key. It belongs to `thread`, which is empty for a create.
pub struct Key<'a> {
    pub thread: &'a [u8],
    pub key: &'a [u8],
    pub hash: u128,
}

impl Key<'_> {
    pub(super) fn recall(
        &self,
        now_ms: u64,
        get: impl Fn(&[u8]) -> io::Result<Option<Bytes>>,
    ) -> Result<Option<Written>, Stop> {
        let Some((_, row)) = recent(now_ms, |day| keys::idempotency(day, self.thread, self.key), get)? else {
            return Ok(None);
        };
        let (hash, written) = parse("receipt", &row, |row| {
            let (hash, seq) = (u128::from_le_bytes(row.array()?), row.number()?);
            let existing = row.optional(|row| row.text().map(str::to_owned))?;
            Some((hash, Written { seq, existing, repeated: Some(Bytes::copy_from_slice(row.bytes()?)) }))
        })?;
        if hash != self.hash {
            let key = String::from_utf8_lossy(self.key);
            let message = format_args!("the idempotency key {key:?} was used for a different request");
            return Err(Fault::new(Code::Conflict, message).into());
        }
        Ok(Some(written))
    }

    pub fn record(&self, now_ms: u64, seq: u64, created: Option<&[u8]>, answer: &[u8], rows: &mut Rows) {
        let mut row = Vec::new();
        row.put_number(now_ms);
        row.extend_from_slice(&self.hash.to_le_bytes());
        row.put_number(seq);
        row.put_optional(created);
        row.put_bytes(answer);
        rows.put(keys::idempotency(now_ms / DAY_MS, self.thread, self.key), row);
    }
}

/// The answers that one producer may not have heard.
#[derive(Clone, Default)]
pub struct Window {
    used_ms: u64,
    floor: u64,
    /// Request ids in order, each with its `seq`.
    answers: VecDeque<(u64, u64)>,
    dirty: bool,
}

impl Window {
    pub fn load(producer: u128, now_ms: u64, get: impl Fn(&[u8]) -> io::Result<Option<Bytes>>) -> io::Result<Self> {
        let Some((used_ms, row)) = recent(now_ms, |day| keys::producer(day, producer), get)? else {
            return Ok(Self::default());
        };
        parse("producer window", &row, |row| {
            let floor = row.number()?;
            let answers = (0..row.number()?).map(|_| row.number().zip(row.number())).collect::<Option<_>>()?;
            Some(Self { used_ms, floor, answers, dirty: false })
        })
    }

    /// The earlier answer to request `id`; `None` if it is new and its turn has come.
    #[inline]
    pub fn recall(&self, id: u64, follows: u64, floor: u64) -> Result<Option<Written>, Fault> {
        if let Ok(at) = self.find(id) {
            return Ok(Some(Written { seq: self.answers[at].1, existing: None, repeated: Some(Bytes::new()) }));
        }
        let floor = floor.max(self.floor);
        if id < floor {
            return Err(Fault::new(Code::Conflict, format_args!("append {id} was already answered")));
        }
        if follows != 0 && follows >= floor && self.find(follows).is_err() {
            return Err(Fault::unavailable(format_args!("append {id} came before append {follows}; send both again")));
        }
        if self.answers.len() >= WINDOW && self.answers[0].0 >= floor {
            return Err(Fault::new(Code::Busy, format_args!("a producer may have {WINDOW} unanswered appends")));
        }
        Ok(None)
    }

    #[inline]
    pub fn record(&mut self, id: u64, floor: u64, seq: u64, now_ms: u64) {
        (self.used_ms, self.dirty, self.floor) = (now_ms, true, self.floor.max(floor));
        while self.answers.pop_front_if(|(oldest, _)| *oldest < self.floor).is_some() {}
        match self.find(id) {
            Ok(_) => {}
            Err(at) if at == self.answers.len() => self.answers.push_back((id, seq)),
            Err(at) => self.answers.insert(at, (id, seq)),
        }
        // Only an actor's write gets here with a full window. What is forgotten is refused, never stored twice.
        if self.answers.len() > WINDOW
            && let Some((oldest, _)) = self.answers.pop_front()
        {
            self.floor = self.floor.max(oldest.saturating_add(1));
        }
    }

    #[inline]
    fn find(&self, id: u64) -> Result<usize, usize> {
        match self.answers.back() {
            Some((newest, _)) if id <= *newest => self.answers.binary_search_by_key(&id, |(id, _)| *id),
            _ => Err(self.answers.len()),
        }
    }
}

#[derive(Default)]
pub struct Producers(HashMap<u128, Window>);

impl Producers {
    pub fn get(&self, producer: u128, now_ms: u64) -> Option<&Window> {
        self.0.get(&producer).filter(|window| is_recent(window.used_ms, now_ms))
    }

    #[inline]
    pub fn window(&mut self, producer: u128, now_ms: u64, rows: &mut Rows) -> io::Result<&mut Window> {
        use std::collections::hash_map::Entry;
        let window = match self.0.entry(producer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                rows.unsaved_bytes += WINDOW_OVERHEAD_BYTES;
                unknown.insert(Window::load(producer, now_ms, |key| rows.get(key))?)
            }
        };
        // Replicas must agree, whichever of them still has the window in memory.
        if !is_recent(window.used_ms, now_ms) {
            *window = Window::default();
        }
        Ok(window)
    }

    /// Saves the windows that changed, and forgets the others.
    pub fn save(&mut self, rows: &mut Rows) {
        self.0.retain(|producer, window| {
            if window.dirty {
                let mut row = Vec::new();
                let answers = window.answers.iter().flat_map(|(id, seq)| [*id, *seq]);
                let numbers = [window.used_ms, window.floor, window.answers.len() as u64].into_iter().chain(answers);
                numbers.for_each(|number| row.put_number(number));
                rows.put(keys::producer(window.used_ms / DAY_MS, *producer), row);
            }
            std::mem::take(&mut window.dirty)
        });
    }
}
