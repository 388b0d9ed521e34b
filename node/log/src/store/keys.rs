//! The keys of a replica's rows.
//!
//! | Key | Value |
//! |---|---|
//! | `A` | how far the Raft log is applied |
//! | `D` thread | nothing: the thread was deleted |
//! | `E` | nothing: these files may still hold the bytes of a deleted thread |
//! | `H` thread `C` span | a chunk of records |
//! | `H` thread `I` invocation, span | nothing: that chunk has entries of the invocation |
//! | `H` thread `O` span | the chunk's outline: its entries that are not deltas |
//! | `K` day, thread, key | the answer to an idempotency key |
//! | `L` agent, name | the thread that has the name |
//! | `M` key | metadata |
//! | `N` table, thread, key | a note |
//! | `P` day, producer | a producer's window |
//! | `S` proposal, part | a part of a large proposal |
//! | `T` thread | the thread's head and settings |
//!
//! Numbers are big-endian, so that they sort. Text in the middle of a key ends with `0xFF`, which UTF-8 never holds.

use std::ops::Range;

use crate::codec::Reader;

pub type Key = Vec<u8>;

pub const POSITION: &[u8] = b"A";
pub const UNERASED: &[u8] = b"E";
pub const IDEMPOTENCY: &[u8] = b"K";
pub const META: &[u8] = b"M";
pub const PRODUCERS: &[u8] = b"P";
pub const STAGED: &[u8] = b"S";
pub const THREADS: &[u8] = b"T";

const END: &[u8] = &[0xff];

/// The entries in a chunk. Keys sort by `last`, so the first key past a cursor is the chunk with the next entry.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub last: u64,
    pub count: u32,
}

impl Span {
    /// The span that `key` ends with.
    pub fn of(key: &[u8]) -> Option<Self> {
        let mut reader = Reader(key.last_chunk::<12>()?);
        let (last, count) = (u64::from_be_bytes(reader.array()?), u32::from_be_bytes(reader.array()?));
        (last >= count.into() && last < u64::MAX).then_some(Self { last, count })
    }

    pub fn first(self) -> u64 {
        self.last - u64::from(self.count) + 1
    }

    pub fn key(self, prefix: &[u8]) -> Key {
        [prefix, &self.last.to_be_bytes(), &self.count.to_be_bytes()].concat()
    }
}

pub fn thread(thread: &[u8]) -> Key {
    [THREADS, thread].concat()
}

pub fn deleted(thread: &[u8]) -> Key {
    [b"D", thread].concat()
}

pub fn history(thread: &[u8]) -> Key {
    [b"H", thread, END].concat()
}

pub fn chunks(thread: &[u8]) -> Key {
    [b"H", thread, END, b"C"].concat()
}

pub fn outlines(thread: &[u8]) -> Key {
    [b"H", thread, END, b"O"].concat()
}

pub fn invocation(thread: &[u8], invocation: &[u8]) -> Key {
    [b"H", thread, END, b"I", invocation, END].concat()
}

pub fn name(agent: &str, name: &str) -> Key {
    [b"L", agent.as_bytes(), END, name.as_bytes()].concat()
}

pub fn meta(key: &str) -> Key {
    [META, key.as_bytes()].concat()
}

pub fn table(table: u8) -> Key {
    vec![b'N', table]
}

pub fn note(table: u8, thread: &[u8], key: &[u8]) -> Key {
    [&[b'N', table], thread, END, key].concat()
}

/// The thread and key of a note.
pub fn split_note(key: &[u8]) -> Option<(&str, &str)> {
    let mut parts = key.get(2..)?.splitn(2, |byte| *byte == END[0]).map(|part| str::from_utf8(part).ok());
    Some((parts.next()??, parts.next()??))
}

/// The rows of one day, among [`IDEMPOTENCY`] or [`PRODUCERS`].
pub fn day(kind: &[u8], day: u64) -> Key {
    [kind, &day.to_be_bytes()].concat()
}

pub fn idempotency(day: u64, thread: &[u8], key: &[u8]) -> Key {
    [IDEMPOTENCY, &day.to_be_bytes(), thread, END, key].concat()
}

pub fn producer(day: u64, producer: u128) -> Key {
    [PRODUCERS, &day.to_be_bytes(), &producer.to_be_bytes()].concat()
}

pub fn staged(proposal: u64, part: u32) -> Key {
    [STAGED, &proposal.to_be_bytes(), &part.to_be_bytes()].concat()
}

/// Every key that starts with `prefix`.
pub fn within(prefix: &[u8]) -> Range<Key> {
    let mut end = prefix.to_vec();
    while end.pop_if(|byte| *byte == 0xff).is_some() {}
    *end.last_mut().expect("a key starts with a letter") += 1;
    prefix.to_vec()..end
}

/// The keys that start with `prefix` and come after `cursor`.
pub fn within_after(prefix: &[u8], cursor: Option<Key>) -> Range<Key> {
    let all = within(prefix);
    cursor.map_or(all.start, |cursor| after(&cursor))..all.end
}

/// The first key after `key`.
pub fn after(key: &[u8]) -> Key {
    [key, &[0]].concat()
}
