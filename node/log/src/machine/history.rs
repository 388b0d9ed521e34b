//! History is chunks of many entries, since a busy node commits one entry at a time to each of thousands of threads.
//!
//! A chunk is indexed when it is sealed, so an append is only a copy.

use std::collections::BTreeSet;
use std::io;

use bytes::Bytes;
use fascicle_wire::{Batch, Filter, Records, Run};

use super::parse;
use crate::codec::Put;
use crate::store::Rows;
use crate::store::keys::{self, Span};

/// A chunk is sealed by the entry that takes it to this size, or by a checkpoint.
pub const CHUNK_BYTES: usize = 64 << 10;

/// A thread's newest entries, which end at its head.
#[derive(Default)]
pub struct OpenChunk {
    records: Vec<u8>,
    count: u32,
}

impl OpenChunk {
    /// Adds the `count` records that follow `head`.
    #[inline]
    pub fn append(&mut self, id: &[u8], head: u64, records: &[u8], count: u32, rows: &mut Rows) {
        let needed = self.records.len() + records.len();
        if needed < CHUNK_BYTES {
            if needed > self.records.capacity() {
                // By a random step. Threads that stream at one rate would all double at once, and stall the node.
                let room = (needed + fastrand::usize(needed / 4..=needed)).min(CHUNK_BYTES + records.len());
                self.records.reserve_exact(room - self.records.len());
            }
            self.records.extend_from_slice(records);
            self.count += count;
            return;
        }
        for (seq, record) in (head + 1..).zip(Records(records)) {
            let record = record.as_bytes();
            if self.records.len() + record.len() >= CHUNK_BYTES {
                // Doubling here would leave half of every full chunk unused.
                self.records.reserve_exact(record.len());
            }
            self.records.extend_from_slice(record);
            self.count += 1;
            if self.records.len() >= CHUNK_BYTES {
                self.seal(id, seq, rows);
            }
        }
    }

    /// A copy of the entries.
    pub fn run(&self, head: u64) -> Run {
        let batch = Batch::from_parts(Bytes::copy_from_slice(&self.records), self.count);
        Run { first: head + 1 - u64::from(self.count), batch }
    }

    pub fn seal(&mut self, id: &[u8], head: u64, rows: &mut Rows) {
        if self.count == 0 {
            return;
        }
        let Self { records, count } = std::mem::take(self);
        let (span, records) = (Span { last: head, count }, Bytes::from(records));
        let (mut invocations, mut last, mut outline_bytes) = (BTreeSet::new(), &[][..], 0);
        for record in Records(&records) {
            let invocation = record.invocation_bytes();
            if !invocation.is_empty() && invocation != last {
                invocations.insert(invocation);
                last = invocation;
            }
            outline_bytes += if record.is_delta() { 0 } else { record.as_bytes().len() };
        }
        for invocation in invocations {
            rows.put(span.key(&keys::invocation(id, invocation)), Vec::new());
        }
        if outline_bytes > 0 {
            // An empty outline stands for the chunk itself, where a copy would be most of it.
            let outline =
                if outline_bytes < records.len() / 2 { outline(&chunk(span, records.clone())) } else { vec![] };
            rows.put(span.key(&keys::outlines(id)), outline);
        }
        // The records were counted with their proposals.
        let length = records.len();
        rows.set(span.key(&keys::chunks(id)), Some(records));
        rows.unsaved_bytes -= length;
    }
}

pub fn chunk(span: Span, records: Bytes) -> Run {
    Run { first: span.first(), batch: Batch::from_parts(records, span.count) }
}

fn outline(chunk: &Run) -> Vec<u8> {
    let mut out = Vec::new();
    for run in (Filter { without_deltas: true, ..Filter::default() }).apply(chunk) {
        out.put_number(run.first);
        out.put_number(run.batch.count().into());
        out.put_bytes(run.batch.bytes());
    }
    out
}

pub fn parse_outline(row: &Bytes) -> io::Result<Vec<Run>> {
    parse("outline", row, |reader| {
        let mut runs = Vec::new();
        while !reader.is_empty() {
            let (first, count) = (reader.number()?, reader.narrow()?);
            runs.push(Run { first, batch: Batch::from_parts(row.slice_ref(reader.bytes()?), count) });
        }
        Some(runs)
    })
}
