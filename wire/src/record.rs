//! The stored and sent form of one entry.
//!
//! ```text
//! length (LEB128) | tag | ms (6) | id length, id | invocation length, invocation | [billing length (4), billing] | payload
//! ```
//!
//! Billing and payload are rkyv archives. The fields before them are plain bytes, so that the log can count, cut and
//! filter entries without opening an archive, and so that a 20-byte delta takes 40 bytes. `seq` and the thread's id are
//! not stored: they follow from where the record stands.

use rkyv::Archived;

use crate::payload::{Billing, Text};
use crate::{Code, Entry, EventTime, Fault, Kind, NewEntry, Payload, PayloadRef, archive, json};

/// The longest entry id or invocation id.
pub const MAX_LABEL_BYTES: usize = 255;

const HAS_BILLING: u8 = 0x80;
const MS_BYTES: usize = 6;

/// One encoded entry, borrowed from a [`Batch`](crate::Batch).
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    bytes: &'a [u8],
    /// `bytes` without the length.
    body: &'a [u8],
}

/// A record's fields of varying length.
struct Fields<'a> {
    id: &'a [u8],
    invocation: &'a [u8],
    billing: Option<&'a [u8]>,
    payload: &'a [u8],
}

impl<'a> Record<'a> {
    /// Splits off the first record, if `bytes` starts with a whole one.
    #[inline]
    pub(crate) fn split(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (mut length, mut used) = (0, 0);
        loop {
            let byte = *bytes.get(used).filter(|_| used < 5)?;
            length |= usize::from(byte & 0x7f) << (7 * used);
            used += 1;
            if byte < 0x80 {
                break;
            }
        }
        let (whole, rest) = bytes.split_at_checked(used + length).filter(|_| length > MS_BYTES)?;
        Some((Self { bytes: whole, body: &whole[used..] }, rest))
    }

    /// The whole record, with its length.
    #[inline]
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// `None` for a type that a later release added.
    #[inline]
    pub fn kind(&self) -> Option<Kind> {
        Kind::from_tag(self.body[0] & !HAS_BILLING)
    }

    #[inline]
    pub fn is_delta(&self) -> bool {
        self.kind().is_some_and(Kind::is_delta)
    }

    #[inline]
    pub fn has_billing(&self) -> bool {
        self.body[0] & HAS_BILLING != 0
    }

    #[inline]
    pub fn ms(&self) -> u64 {
        let mut ms = [0; 8];
        ms[..MS_BYTES].copy_from_slice(&self.body[1..=MS_BYTES]);
        u64::from_le_bytes(ms)
    }

    /// The id that the entry's author gave it, or nothing.
    #[inline]
    pub fn id_bytes(&self) -> &'a [u8] {
        self.fields().map_or(&[], |fields| fields.id)
    }

    /// The id of the entry's invocation, or nothing.
    #[inline]
    pub fn invocation_bytes(&self) -> &'a [u8] {
        self.fields().map_or(&[], |fields| fields.invocation)
    }

    /// The payload, checked and read in place.
    pub fn payload(&self) -> Result<PayloadRef<'a>, Fault> {
        PayloadRef::from_archive(self.known_kind()?, self.fields()?.payload)
    }

    /// The text of a delta, checked and read in place; `None` for any other entry.
    #[inline]
    pub fn delta(&self) -> Result<Option<&'a str>, Fault> {
        if !self.is_delta() {
            return Ok(None);
        }
        Ok(Some(&archive::access::<Archived<Text>>(self.fields()?.payload)?.content))
    }

    /// Copies the entry out, as its author wrote it.
    pub fn to_new_entry(&self) -> Result<NewEntry, Fault> {
        let fields = self.fields()?;
        Ok(NewEntry {
            id: label(fields.id)?.map(str::to_owned),
            invocation_id: label(fields.invocation)?.map(str::to_owned),
            payload: Payload::from_archive(self.known_kind()?, fields.payload)?,
            billing: fields.billing.map(archive::decode::<Billing>).transpose()?.map(Box::new),
        })
    }

    /// Copies the entry out, given where it stands.
    pub fn to_entry(&self, thread_id: &str, seq: u64) -> Result<Entry, Fault> {
        let NewEntry { id, invocation_id, payload, billing } = self.to_new_entry()?;
        let (id, time) = (id.unwrap_or_else(|| default_id(seq)), EventTime { ms: self.ms(), seq });
        Ok(Entry { id, time, thread_id: thread_id.to_owned(), invocation_id, payload, billing })
    }

    /// Appends the entry's JSON, as [`json::write_line`] does. A delta, which most entries are, takes a shorter way.
    pub fn write_json(&self, out: &mut Vec<u8>, thread_id: &str, seq: u64) -> Result<(), Fault> {
        let fields = self.fields()?;
        let (Some(content), None) = (self.delta()?, fields.billing) else {
            return json::write_line(out, &self.to_entry(thread_id, seq)?);
        };
        let mut digits = itoa::Buffer::new();
        out.extend_from_slice(br#"{"id":"#);
        match fields.id {
            [] => [b"\"seq-", digits.format(seq).as_bytes(), b"\""].iter().for_each(|part| out.extend_from_slice(part)),
            id => json::write_text(out, id)?,
        }
        out.extend_from_slice(br#","time":{"ms":"#);
        out.extend_from_slice(digits.format(self.ms()).as_bytes());
        out.extend_from_slice(br#","seq":"#);
        out.extend_from_slice(digits.format(seq).as_bytes());
        out.extend_from_slice(br#"},"threadId":"#);
        json::write_text(out, thread_id.as_bytes())?;
        if !fields.invocation.is_empty() {
            out.extend_from_slice(br#","invocationId":"#);
            json::write_text(out, fields.invocation)?;
        }
        out.extend_from_slice(br#","type":""#);
        out.extend_from_slice(self.known_kind()?.name().as_bytes());
        out.extend_from_slice(br#"","payload":{"content":"#);
        json::write_text(out, content.as_bytes())?;
        out.extend_from_slice(b"}}");
        Ok(())
    }

    /// Checks a record from outside. It passes only if it has a JSON form that means the same.
    pub fn verify(&self) -> Result<Kind, Fault> {
        let (kind, fields) = (self.known_kind()?, self.fields()?);
        if fields.billing.is_none() && kind.is_delta() {
            archive::access::<Archived<Text>>(fields.payload)?;
            if fields.id.is_ascii() && fields.invocation.is_ascii() {
                return Ok(kind);
            }
            return label(fields.id).and(label(fields.invocation)).map(|_| kind);
        }
        // rkyv checks structure alone: not that free-form text is JSON, nor that a number is finite.
        let entry = self.to_new_entry()?;
        let json = serde_json::to_string(&entry).map_err(Fault::bad_request)?;
        if serde_json::from_str::<NewEntry>(&json).map_err(Fault::bad_request)? != entry {
            return Err(Fault::bad_request("free-form JSON must be compact, with no white space between its tokens"));
        }
        Ok(kind)
    }

    fn known_kind(&self) -> Result<Kind, Fault> {
        let tag = self.body[0] & !HAS_BILLING;
        self.kind().ok_or_else(|| Fault::bad_request(format_args!("unknown entry type with tag {tag}")))
    }

    #[inline]
    fn fields(&self) -> Result<Fields<'a>, Fault> {
        fn short(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
            let (&length, rest) = bytes.split_first()?;
            rest.split_at_checked(length.into())
        }
        let split = || {
            let (id, rest) = short(&self.body[1 + MS_BYTES..])?;
            let (invocation, payload) = short(rest)?;
            if self.body[0] & HAS_BILLING == 0 {
                return Some(Fields { id, invocation, billing: None, payload });
            }
            let (length, rest) = payload.split_first_chunk()?;
            let (billing, payload) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            Some(Fields { id, invocation, billing: Some(billing), payload })
        };
        split().ok_or_else(|| Fault::bad_request("malformed entry: a field runs past its end"))
    }

    /// Appends a copy with another time.
    #[inline]
    pub(crate) fn append_stamped(&self, out: &mut Vec<u8>, ms: u64) {
        let at = out.len() + self.bytes.len() - self.body.len() + 1;
        out.extend_from_slice(self.bytes);
        out[at..at + MS_BYTES].copy_from_slice(&ms.to_le_bytes()[..MS_BYTES]);
    }
}

/// Appends the record of `entry`, or nothing if it is refused.
pub(crate) fn append(out: &mut Vec<u8>, entry: &NewEntry, ms: u64) -> Result<(), Fault> {
    let labels = [("id", &entry.id), ("invocationId", &entry.invocation_id)]
        .map(|(name, label)| (name, label.as_deref().unwrap_or_default()));
    if let Some((name, _)) = labels.iter().find(|(_, label)| label.len() > MAX_LABEL_BYTES) {
        return Err(Fault::new(Code::TooLarge, format_args!("{name} is longer than {MAX_LABEL_BYTES} bytes")));
    }
    let start = out.len();
    out.extend_from_slice(&[0, entry.payload.kind() as u8 | if entry.billing.is_some() { HAS_BILLING } else { 0 }]);
    out.extend_from_slice(&ms.to_le_bytes()[..MS_BYTES]);
    for (_, label) in labels {
        out.push(label.len() as u8);
        out.extend_from_slice(label.as_bytes());
    }
    if let Some(billing) = &entry.billing {
        let at = out.len();
        out.extend_from_slice(&[0; 4]);
        archive::append(out, &**billing);
        let length = (out.len() - at - 4) as u32;
        out[at..at + 4].copy_from_slice(&length.to_le_bytes());
    }
    entry.payload.append_archive(out);

    // One byte was reserved for the length, which is enough for nearly every delta.
    let length = out.len() - start - 1;
    if length < 0x80 {
        out[start] = length as u8;
    } else {
        let last = length.ilog2() / 7;
        out.splice(start..=start, (0..=last).map(|i| (length >> (7 * i)) as u8 & 0x7f | u8::from(i < last) << 7));
    }
    Ok(())
}

#[inline]
fn label(bytes: &[u8]) -> Result<Option<&str>, Fault> {
    let text = str::from_utf8(bytes).map_err(|_| Fault::bad_request("malformed entry: an id is not UTF-8"))?;
    Ok(Some(text).filter(|text| !text.is_empty()))
}

fn default_id(seq: u64) -> String {
    format!("seq-{seq}")
}
