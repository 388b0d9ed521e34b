//! Entries as text in a view: server-sent events, JSON Lines, and pages.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::sync::{Arc, LazyLock};

use bytes::{Buf, Bytes};
use fascicle_log::Log;
use fascicle_log::tail::{Segment, Tail};
use fascicle_wire::journal::Read;
use fascicle_wire::view::{Named, agent, events};
use fascicle_wire::{Entry, Fault, Filter, Projection, Run, View, json};
use serde::Serialize;

/// A small entry can name large ones, so a view's text stops at the first entry that takes it past this.
const VIEW_TEXT_BYTES: usize = 4 << 20;
/// The most that one entry repeats of earlier ones. Further messages are shown as omitted.
const NAMED_BYTES: usize = 16 << 20;
const NAMED_ENTRIES: usize = 10_000;

/// What stands around each JSON value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Framing {
    Sse,
    Lines,
    /// A comma after each, for a JSON array.
    Items,
}

impl Framing {
    /// An entry's last value has no `index`, so that its id is a whole cursor.
    fn write(
        self,
        out: &mut Vec<u8>,
        (seq, index): (u64, Option<usize>),
        value: impl FnOnce(&mut Vec<u8>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        if self == Self::Sse {
            let mut digits = itoa::Buffer::new();
            out.extend_from_slice(b"id: ");
            out.extend_from_slice(digits.format(seq).as_bytes());
            if let Some(index) = index {
                out.push(b'.');
                out.extend_from_slice(digits.format(index).as_bytes());
            }
            out.extend_from_slice(b"\ndata: ");
        }
        value(out)?;
        out.extend_from_slice(match self {
            Self::Sse => b"\n\n",
            Self::Lines => b"\n",
            Self::Items => b",",
        });
        Ok(())
    }

    fn write_all(self, out: &mut Vec<u8>, seq: u64, events: impl Iterator<Item = impl Serialize>) -> Result<(), Fault> {
        let mut events = events.enumerate().peekable();
        while let Some((index, event)) = events.next() {
            self.write(out, (seq, events.peek().map(|_| index)), |out| json::write_line(out, &event))?;
        }
        Ok(())
    }
}

/// Drops the SSE events from `seq.0` to `seq.index` at the start of `text`.
pub(super) fn without_events_through(mut text: Bytes, seq: u64, index: usize) -> Bytes {
    for seen in 0..=index {
        if !text.starts_with(format!("id: {seq}.{seen}\n").as_bytes()) {
            break;
        }
        text.advance(text.windows(2).position(|end| end == b"\n\n").expect("events are whole") + 2);
    }
    text
}

pub(super) struct Renderer<'a> {
    pub log: &'a Log,
    pub thread: &'a str,
    /// Named entries are nearly always recent, and so here.
    pub tail: Option<&'a Tail>,
    pub projection: &'a Projection,
    pub framing: Framing,
}

/// The JSON body of a page.
pub async fn page(log: &Log, read: Read, view: View) -> Result<Vec<u8>, Fault> {
    let (thread, projection) = (read.thread.clone(), Projection { view, filter: read.filter.clone() });
    let slice = log.read(read).await?;
    let mut out = br#"{"entries":["#.to_vec();
    let renderer = Renderer { log, thread: &thread, tail: None, projection: &projection, framing: Framing::Items };
    let through = renderer.render(&slice.runs, &mut out).await?.unwrap_or(slice.through);
    out.pop_if(|last| *last == b',');
    write!(out, r#"],"nextCursor":{through},"hasMore":{}}}"#, through < slice.head).map_err(Fault::internal)?;
    Ok(out)
}

impl Renderer<'_> {
    /// Renders each segment once, however many readers want it in this form. It gives the last `seq` that the text
    /// covers, which may be short of the end.
    pub async fn shared(&self, segments: &[Arc<Segment>]) -> Result<(Bytes, u64), Fault> {
        // Keyed at random, so that no reader can choose a projection that collides with another's.
        static FORMS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let form = FORMS.hash_one((self.projection, self.framing));
        let (mut joined, mut through) = (Vec::new(), 0);
        for segment in segments {
            let (text, cut) = match segment.rendering(form) {
                Some(text) => (text, None),
                None => self.render_and_keep(segment, form).await?,
            };
            through = cut.unwrap_or(segment.run.last());
            if segments.len() == 1 {
                return Ok((text, through));
            }
            joined.extend_from_slice(&text);
            if joined.len() > VIEW_TEXT_BYTES {
                break;
            }
        }
        Ok((joined.into(), through))
    }

    async fn render_and_keep(&self, segment: &Segment, form: u64) -> Result<(Bytes, Option<u64>), Fault> {
        let source_bytes = segment.run.batch.bytes().len();
        let mut text = Vec::with_capacity(5 * source_bytes.min(68 << 10));
        let cut = self.render(std::slice::from_ref(&segment.run), &mut text).await?;
        let text = Bytes::from(text);
        // The tail's budget counts records, so it keeps no text that is out of proportion to them.
        if cut.is_none() && text.len() <= 16 * source_bytes + 1024 {
            segment.keep_rendering(form, text.clone());
        }
        Ok((text, cut))
    }

    /// Gives the last `seq` written, if it stopped there for the size of the text.
    async fn render(&self, runs: &[Run], out: &mut Vec<u8>) -> Result<Option<u64>, Fault> {
        let Self { thread, framing, projection: Projection { view, filter }, .. } = *self;
        for run in runs.iter().flat_map(|run| filter.apply(run)).collect::<Vec<_>>() {
            for (seq, record) in run.iter() {
                match view {
                    View::Entries => framing.write(out, (seq, None), |out| record.write_json(out, thread, seq))?,
                    View::Events => framing.write_all(out, seq, events::of(record.to_entry(thread, seq)?))?,
                    View::Agent => {
                        let entry = record.to_entry(thread, seq)?;
                        let named = self.named_by(&entry, runs).await?;
                        framing.write_all(out, seq, agent::of(entry, named))?;
                    }
                }
                if *view != View::Entries && out.len() > VIEW_TEXT_BYTES {
                    return Ok(Some(seq));
                }
            }
        }
        Ok(None)
    }

    async fn named_by(&self, entry: &Entry, at_hand: &[Run]) -> Result<Named, Fault> {
        let (mut named, mut bytes, mut count) = (Named::by(entry), 0, 0);
        while bytes < NAMED_BYTES
            && count < NAMED_ENTRIES
            && let Some(seq) = named.wanted()
        {
            let run = self.run_with(seq, at_hand).await?;
            let (_, record) =
                run.iter().find(|(at, _)| *at == seq).ok_or_else(|| Fault::internal("an entry is missing"))?;
            (bytes, count) = (bytes + record.as_bytes().len(), count + 1);
            let found = record.to_entry(self.thread, seq)?;
            let shown = if self.projection.filter.conversation_only { found.into_conversation() } else { Some(found) };
            shown.into_iter().for_each(|found| named.supply(found));
        }
        Ok(named)
    }

    /// From memory, or else by one read of one entry, however long the thread is.
    async fn run_with(&self, seq: u64, at_hand: &[Run]) -> Result<Run, Fault> {
        let near = at_hand.get(at_hand.partition_point(|run| run.last() < seq)).filter(|run| run.first <= seq);
        if let Some(run) = near.cloned().or_else(|| Some(self.tail?.segment_with(seq)?.run.clone())) {
            return Ok(run);
        }
        let (thread, filter) = (self.thread.to_owned(), Filter::default());
        let read = Read { thread, after: seq - 1, filter, max_entries: 1, max_bytes: 1 };
        Ok(self.log.read(read).await?.runs.pop().unwrap_or_default())
    }
}
