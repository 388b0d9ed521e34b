//! A proposal: many writes in one flat buffer, which replicas apply in place.
//!
//! ```text
//! CLAIM
//! WRITES | ms (8) | write...
//! PART   | id (8) | number | count | a piece of a WRITES proposal
//!
//! write:   flags | thread | entry count | records | [spec] | [epoch, head] | [receipts] | [notes]
//!          META  | changes
//! ```

use bytes::Bytes;
use fascicle_wire::journal::{Action, Fence, RequestId, ThreadSpec, Write};

use crate::MetaChange;
use crate::codec::{Put, Reader};

const CLAIM: u8 = 0;
const WRITES: u8 = 1;
const PART: u8 = 2;

const ACTION: u8 = 0x0f;
const APPEND: u8 = 0;
const CREATE: u8 = 1;
const CLOSE: u8 = 2;
const DELETE: u8 = 3;
const META: u8 = 4;
const HAS_FENCE: u8 = 0x10;
const HAS_RECEIPTS: u8 = 0x20;
const HAS_NOTES: u8 = 0x40;

const KEY: u8 = 0;
const PRODUCER: u8 = 1;
/// The producer of the receipt before. Appends arrive in runs from one connection, and its id is a fifth of each.
const SAME_PRODUCER: u8 = 2;

pub fn claim() -> Bytes {
    Bytes::from_static(&[CLAIM])
}

pub fn part(id: u64, number: usize, count: usize, piece: &[u8]) -> Bytes {
    let mut out = vec![PART];
    out.extend_from_slice(&id.to_le_bytes());
    out.put_number(number as u64);
    out.put_number(count as u64);
    out.extend_from_slice(piece);
    out.into()
}

/// A `WRITES` proposal that is still growing.
pub struct Encoder {
    out: Vec<u8>,
    producer: Option<u128>,
}

impl Encoder {
    pub fn with_capacity(bytes: usize) -> Self {
        let mut out = Vec::with_capacity(bytes);
        out.push(WRITES);
        out.extend_from_slice(&[0; 8]);
        Self { out, producer: None }
    }

    pub fn size(&self) -> usize {
        self.out.len()
    }

    pub fn finish(mut self, ms: u64) -> Bytes {
        self.out[1..9].copy_from_slice(&ms.to_le_bytes());
        self.out.into()
    }

    #[inline]
    pub fn push_write(&mut self, write: &Write) {
        let out = &mut self.out;
        let action = match write.action {
            Action::Append => APPEND,
            Action::Create(_) => CREATE,
            Action::Close => CLOSE,
            Action::Delete => DELETE,
        };
        let flag = |flag: u8, set: bool| if set { flag } else { 0 };
        let (has_receipts, has_notes) = (!write.receipts.is_empty(), !write.notes.is_empty());
        out.push(
            action
                | flag(HAS_FENCE, write.fence.is_some())
                | flag(HAS_RECEIPTS, has_receipts)
                | flag(HAS_NOTES, has_notes),
        );
        out.put_bytes(write.thread.as_bytes());
        out.put_number(write.batch.count().into());
        out.put_bytes(write.batch.bytes());
        if let Action::Create(spec) = &write.action {
            put_spec(out, spec);
        }
        if let Some(fence) = write.fence {
            out.put_number(fence.epoch);
            out.put_number(fence.head);
        }
        if has_receipts {
            out.put_number(write.receipts.len() as u64);
        }
        for receipt in &write.receipts {
            out.put_number(receipt.entries.into());
            match &receipt.request {
                &RequestId::Producer { producer, id, follows, floor } => {
                    if self.producer.replace(producer) == Some(producer) {
                        out.push(SAME_PRODUCER);
                    } else {
                        out.push(PRODUCER);
                        out.extend_from_slice(&producer.to_le_bytes());
                    }
                    [id, follows, floor].into_iter().for_each(|number| out.put_number(number));
                }
                RequestId::Key { key, hash } => {
                    out.push(KEY);
                    out.put_bytes(key.as_bytes());
                    out.extend_from_slice(&hash.to_le_bytes());
                    out.put_bytes(&receipt.answer);
                }
            }
        }
        if has_notes {
            out.put_number(write.notes.len() as u64);
        }
        for note in &write.notes {
            out.push(note.table as u8);
            out.put_bytes(note.key.as_bytes());
            out.put_optional(note.value.as_deref());
        }
    }

    pub fn push_meta(&mut self, changes: &[MetaChange]) {
        self.out.push(META);
        self.out.put_number(changes.len() as u64);
        for change in changes {
            self.out.put_bytes(change.key.as_bytes());
            self.out.put_optional(change.value.as_deref());
            self.out.push(change.expect.is_some().into());
            if let Some(expected) = &change.expect {
                self.out.put_optional(expected.as_deref());
            }
        }
    }
}

pub fn put_spec(out: &mut Vec<u8>, spec: &ThreadSpec) {
    for text in [&spec.agent, &spec.name, &spec.group] {
        out.put_optional(text.as_deref().map(str::as_bytes));
    }
    out.push(spec.name_is_key.into());
    out.put_number(spec.coalesce_ms.into());
}

pub fn get_spec(reader: &mut Reader<'_>) -> Option<ThreadSpec> {
    let mut text = || reader.optional(|reader| reader.text().map(str::to_owned));
    let (agent, name, group) = (text()?, text()?, text()?);
    Some(ThreadSpec { agent, name, group, name_is_key: reader.flag()?, coalesce_ms: reader.narrow()? })
}

pub enum Proposal<'a> {
    /// A new leader takes the group. The entry's index is its epoch.
    Claim,
    Writes {
        ms: u64,
        writes: Decoder<'a>,
    },
    Part {
        id: u64,
        number: u32,
        count: u32,
        piece: &'a [u8],
    },
}

impl<'a> Proposal<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        match reader.byte()? {
            CLAIM => Some(Self::Claim),
            WRITES => {
                let ms = u64::from_le_bytes(reader.array()?);
                Some(Self::Writes { ms, writes: Decoder { reader, producer: 0, write: WriteRef::default() } })
            }
            PART => {
                let (id, number, count) = (u64::from_le_bytes(reader.array()?), reader.narrow()?, reader.narrow()?);
                Some(Self::Part { id, number, count, piece: reader.0 })
            }
            _ => None,
        }
    }
}

/// A [`Write`] that borrows from its proposal.
#[derive(Default)]
pub struct WriteRef<'a> {
    pub thread: &'a [u8],
    pub action: Action,
    pub count: u32,
    pub records: &'a [u8],
    pub fence: Option<Fence>,
    /// Each with how many of the entries reach up to its request's last.
    pub receipts: Vec<(u32, ReceiptRef<'a>)>,
    pub notes: Vec<NoteRef<'a>>,
}

#[derive(Clone, Copy)]
pub enum ReceiptRef<'a> {
    Producer { producer: u128, id: u64, follows: u64, floor: u64 },
    Key { key: &'a [u8], hash: u128, answer: &'a [u8] },
}

pub struct NoteRef<'a> {
    pub table: u8,
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
}

pub enum Operation<'d, 'a> {
    Thread(&'d WriteRef<'a>),
    Meta(Vec<MetaChange>),
}

/// Reads the writes of a proposal into one reused value.
pub struct Decoder<'a> {
    reader: Reader<'a>,
    producer: u128,
    write: WriteRef<'a>,
}

impl<'a> Decoder<'a> {
    pub fn is_finished(&self) -> bool {
        self.reader.is_empty()
    }

    #[inline]
    pub fn next_operation(&mut self) -> Option<Operation<'_, 'a>> {
        let Self { reader, producer, write } = self;
        let flags = reader.byte()?;
        if flags == META {
            return (0..reader.number()?).map(|_| get_meta_change(reader)).collect::<Option<_>>().map(Operation::Meta);
        }
        (write.thread, write.count, write.records) = (reader.bytes()?, reader.narrow()?, reader.bytes()?);
        write.action = match flags & ACTION {
            APPEND => Action::Append,
            CREATE => Action::Create(Box::new(get_spec(reader)?)),
            CLOSE => Action::Close,
            DELETE => Action::Delete,
            _ => return None,
        };
        write.fence = None;
        if flags & HAS_FENCE != 0 {
            write.fence = Some(Fence { epoch: reader.number()?, head: reader.number()? });
        }
        write.receipts.clear();
        for _ in 0..if flags & HAS_RECEIPTS != 0 { reader.number()? } else { 0 } {
            write.receipts.push((reader.narrow()?, get_receipt(reader, producer)?));
        }
        write.notes.clear();
        for _ in 0..if flags & HAS_NOTES != 0 { reader.number()? } else { 0 } {
            write.notes.push(NoteRef {
                table: reader.byte()?,
                key: reader.bytes()?,
                value: reader.optional(Reader::bytes)?,
            });
        }
        Some(Operation::Thread(write))
    }
}

#[inline]
fn get_receipt<'a>(reader: &mut Reader<'a>, producer: &mut u128) -> Option<ReceiptRef<'a>> {
    match reader.byte()? {
        KEY => {
            let (key, hash) = (reader.bytes()?, u128::from_le_bytes(reader.array()?));
            return Some(ReceiptRef::Key { key, hash, answer: reader.bytes()? });
        }
        PRODUCER => *producer = u128::from_le_bytes(reader.array()?),
        SAME_PRODUCER => {}
        _ => return None,
    }
    let (id, follows, floor) = (reader.number()?, reader.number()?, reader.number()?);
    Some(ReceiptRef::Producer { producer: *producer, id, follows, floor })
}

fn get_meta_change(reader: &mut Reader<'_>) -> Option<MetaChange> {
    let value = |reader: &mut Reader<'_>| reader.optional(|reader| reader.bytes().map(Bytes::copy_from_slice));
    Some(MetaChange { key: reader.text()?.to_owned(), value: value(reader)?, expect: reader.optional(value)? })
}
