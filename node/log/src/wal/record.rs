//! The records of the Raft log.
//!
//! ```text
//! length (4) | checksum (8) | group | tag | ...
//! ```
//!
//! The checksum is seeded with the record's position, so that a valid record in the wrong place is caught too.

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::codec::{Put, Reader};
use crate::raft::codec::{get_entry, get_log_id, get_vote, put_entry, put_log_id, put_vote};
use crate::raft::{Entry, GroupId, LogId, Vote};

const HEADER_BYTES: usize = 12;

const ENTRY: u8 = 0;
const VOTE: u8 = 1;
const COMMITTED: u8 = 2;
const TRUNCATE: u8 = 3;
const PURGE: u8 = 4;
const FORGET: u8 = 5;

#[derive(Debug)]
pub enum Record {
    Entry(Entry),
    Change(Change),
}

/// Anything that happens to a group's log, other than a new entry.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    Vote(Vote),
    Committed(Option<LogId>),
    Truncate {
        from: u64,
    },
    /// Drops this entry and those before it.
    Purge(LogId),
    /// The replica has left this node. Its vote stays, in case it comes back.
    Forget,
}

impl Record {
    /// Appends the record, which will stand at `position`, and gives its size.
    pub fn put(&self, out: &mut Vec<u8>, group: GroupId, position: u64) -> u32 {
        let start = out.len();
        out.extend_from_slice(&[0; HEADER_BYTES]);
        out.put_number(group.into());
        match self {
            Self::Entry(entry) => {
                out.push(ENTRY);
                put_entry(out, entry);
            }
            Self::Change(Change::Vote(vote)) => {
                out.push(VOTE);
                put_vote(out, vote);
            }
            Self::Change(Change::Committed(log_id)) => {
                out.push(COMMITTED);
                put_log_id(out, log_id.as_ref());
            }
            Self::Change(Change::Truncate { from }) => {
                out.push(TRUNCATE);
                out.put_number(*from);
            }
            Self::Change(Change::Purge(log_id)) => {
                out.push(PURGE);
                put_log_id(out, Some(log_id));
            }
            Self::Change(Change::Forget) => out.push(FORGET),
        }
        let (header, body) = out[start..].split_at_mut(HEADER_BYTES);
        header[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
        header[4..].copy_from_slice(&xxh3_64_with_seed(body, position).to_le_bytes());
        (out.len() - start) as u32
    }

    /// The record at the front of `bytes`, with its group and size, if it is whole and unharmed.
    pub fn get(bytes: &Bytes, position: u64) -> Option<(GroupId, Self, u32)> {
        let mut header = Reader(bytes);
        let (length, checksum) = (u32::from_le_bytes(header.array()?), u64::from_le_bytes(header.array()?));
        let body = header.0.get(..length as usize).filter(|body| xxh3_64_with_seed(body, position) == checksum)?;
        let reader = &mut Reader(body);
        let group = reader.narrow()?;
        let record = match reader.byte()? {
            ENTRY => Self::Entry(get_entry(reader, bytes)?),
            VOTE => Self::Change(Change::Vote(get_vote(reader)?)),
            COMMITTED => Self::Change(Change::Committed(get_log_id(reader)?)),
            TRUNCATE => Self::Change(Change::Truncate { from: reader.number()? }),
            PURGE => Self::Change(Change::Purge(get_log_id(reader)??)),
            FORGET => Self::Change(Change::Forget),
            _ => return None,
        };
        Some((group, record, length + HEADER_BYTES as u32))
    }
}
