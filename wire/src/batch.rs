//! Records, back to back. Two batches joined are a batch, and so is any cut between records.

use bytes::Bytes;

use crate::{Code, Entry, Fault, Kind, NewEntry, Record, record};

/// Whole records, in order. Cloning and cutting share the bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Batch {
    bytes: Bytes,
    count: u32,
}

impl Batch {
    /// Encodes entries, all with the time `ms`.
    pub fn encode<'a>(entries: impl IntoIterator<Item = &'a NewEntry>, ms: u64) -> Result<Self, Fault> {
        let mut builder = BatchBuilder::default();
        for (index, entry) in entries.into_iter().enumerate() {
            builder.push(entry, ms).map_err(|fault| fault.within(format_args!("entry {index}")))?;
        }
        Ok(builder.finish())
    }

    /// Counts the records. What is inside them is checked when they are read.
    pub fn parse(bytes: Bytes) -> Result<Self, Fault> {
        let mut records = Records(&bytes);
        let count = records.by_ref().count() as u32;
        if !records.0.is_empty() {
            return Err(cut_short(count));
        }
        Ok(Self { bytes, count })
    }

    /// For bytes whose count came with them. A wrong count miscounts, but reading stays checked.
    pub fn from_parts(bytes: Bytes, count: u32) -> Self {
        Self { bytes, count }
    }

    /// Verifies records from an outside producer, and copies them with the time `ms`.
    pub fn admit(bytes: &[u8], ms: u64, max_entry_bytes: usize) -> Result<Self, Fault> {
        let mut builder = BatchBuilder::with_capacity(bytes.len());
        let mut records = Records(bytes);
        for (index, record) in records.by_ref().enumerate() {
            admit(&record, max_entry_bytes).map_err(|fault| fault.within(format_args!("entry {index}")))?;
            record.append_stamped(&mut builder.bytes, ms);
            builder.count += 1;
        }
        if !records.0.is_empty() {
            return Err(cut_short(builder.count));
        }
        if builder.is_empty() {
            return Err(Fault::bad_request("an append needs at least one entry"));
        }
        Ok(builder.finish())
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    pub fn iter(&self) -> Records<'_> {
        Records(&self.bytes)
    }

    /// The first `count` records, and the rest.
    pub fn split_at(&self, count: u32) -> (Self, Self) {
        let count = count.min(self.count);
        let at: usize = self.iter().take(count as usize).map(|record| record.as_bytes().len()).sum();
        (Self::from_parts(self.bytes.slice(..at), count), Self::from_parts(self.bytes.slice(at..), self.count - count))
    }
}

fn admit(record: &Record<'_>, max_entry_bytes: usize) -> Result<(), Fault> {
    let size = record.as_bytes().len();
    if size > max_entry_bytes {
        return Err(Fault::new(
            Code::TooLarge,
            format_args!("{size} bytes is past the entry limit of {max_entry_bytes}"),
        ));
    }
    match record.verify()? {
        kind @ (Kind::ThreadStart | Kind::ThreadEnd) => Err(Fault::bad_request(format_args!(
            "only the node writes {}, when a thread is created or closed",
            kind.name()
        ))),
        _ => Ok(()),
    }
}

fn cut_short(index: u32) -> Fault {
    Fault::bad_request(format_args!("entry {index} is malformed or cut short"))
}

/// The records in some bytes. It stops before one that is not whole.
#[derive(Clone, Debug)]
pub struct Records<'a>(pub &'a [u8]);

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let (record, rest) = Record::split(self.0)?;
        self.0 = rest;
        Some(record)
    }
}

/// A batch that is still growing.
#[derive(Clone, Debug, Default)]
pub struct BatchBuilder {
    bytes: Vec<u8>,
    count: u32,
}

impl BatchBuilder {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), count: 0 }
    }

    /// Encodes an entry with the time `ms`. It fails only for an id past [`MAX_LABEL_BYTES`](crate::MAX_LABEL_BYTES).
    pub fn push(&mut self, entry: &NewEntry, ms: u64) -> Result<(), Fault> {
        record::append(&mut self.bytes, entry, ms)?;
        self.count += 1;
        Ok(())
    }

    pub fn push_record(&mut self, record: &Record<'_>) {
        self.bytes.extend_from_slice(record.as_bytes());
        self.count += 1;
    }

    pub fn push_batch(&mut self, batch: &Batch) {
        self.bytes.extend_from_slice(&batch.bytes);
        self.count += batch.count;
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Keeps the room.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.count = 0;
    }

    pub fn finish(self) -> Batch {
        Batch::from_parts(self.bytes.into(), self.count)
    }
}

/// Consecutive entries of one thread.
#[derive(Clone, Debug, Default, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Run {
    /// The `seq` of the first record.
    pub first: u64,
    pub batch: Batch,
}

impl Run {
    /// The `seq` of the last record.
    pub fn last(&self) -> u64 {
        (self.first + u64::from(self.batch.count)).saturating_sub(1)
    }

    /// Each record with its `seq`.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (u64, Record<'_>)> {
        (self.first..).zip(self.batch.iter())
    }

    pub fn entries(&self, thread_id: &str) -> impl Iterator<Item = Result<Entry, Fault>> {
        self.iter().map(move |(seq, record)| record.to_entry(thread_id, seq))
    }

    /// The part that follows `cursor`.
    pub fn after(&self, cursor: u64) -> Self {
        let skipped = cursor.saturating_add(1).saturating_sub(self.first).min(self.batch.count.into());
        Self { first: self.first + skipped, batch: self.batch.split_at(skipped as u32).1 }
    }
}
