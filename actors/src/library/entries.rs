//! A cursor into a thread. It has no queue, so a slow reader delays nobody and loses nothing.

use std::collections::{HashSet, VecDeque};
use std::io::Write;
use std::sync::Arc;

use async_trait::async_trait;
use fascicle_wire::journal::Read;
use fascicle_wire::view::{Named, agent, events};
use fascicle_wire::{Entry, Fault, Filter, Payload, json};
use futures_util::Stream;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::{Agent, BoxError, Journal};

const PAGE_ENTRIES: u32 = 256;
const PAGE_BYTES: u32 = 256 << 10;

/// A shape in which entries are read: [`Entry`] itself, or the event of one of the views.
#[async_trait]
pub trait Shape: Serialize + Send + Sized + 'static {
    async fn of(entry: Entry, journal: &dyn Journal) -> Result<Vec<Self>, Fault>;
}

#[async_trait]
impl Shape for Entry {
    async fn of(entry: Entry, _: &dyn Journal) -> Result<Vec<Self>, Fault> {
        Ok(vec![entry])
    }
}

#[async_trait]
impl Shape for events::LoggedEvent {
    async fn of(entry: Entry, _: &dyn Journal) -> Result<Vec<Self>, Fault> {
        Ok(events::of(entry).collect())
    }
}

#[async_trait]
impl Shape for agent::Placed {
    async fn of(entry: Entry, journal: &dyn Journal) -> Result<Vec<Self>, Fault> {
        let mut named = Named::by(&entry);
        while let Some(seq) = named.wanted() {
            let (thread, after) = (entry.thread_id.clone(), seq - 1);
            let slice =
                journal.read(Read { thread, after, filter: Filter::default(), max_entries: 1, max_bytes: 1 }).await?;
            if let Some(found) = slice.runs.iter().flat_map(|run| run.entries(&entry.thread_id)).next().transpose()? {
                named.supply(found);
            }
        }
        Ok(agent::of(entry, named).collect())
    }
}

/// Committed entries in order, with typed payloads, or the events that a view makes of them.
pub struct Entries<E = Entry> {
    pub(super) source: Source,
    pub(super) unread: VecDeque<Unread<E>>,
    pub(super) is_over: bool,
}

pub(super) struct Source {
    pub journal: Arc<dyn Journal>,
    pub thread: String,
    /// Everything up to this has been read from the journal.
    pub cursor: u64,
    filter: Filter,
    /// The nested invocations that were seen to start and have not ended.
    nested: HashSet<String>,
    agent_dropped: CancellationToken,
    /// An invocation's entries keep it running.
    _agent: Option<Agent>,
}

pub(super) struct Unread<E> {
    pub value: E,
    seq: u64,
    pub is_delta: bool,
    /// It is the last word of an invocation that is not nested.
    is_ending: bool,
}

impl Entries {
    pub(super) fn new(
        journal: Arc<dyn Journal>,
        thread: String,
        cursor: u64,
        agent_dropped: CancellationToken,
    ) -> Self {
        let (filter, nested) = Default::default();
        Self::from_source(Source { journal, thread, cursor, filter, nested, agent_dropped, _agent: None })
    }

    pub(super) fn of_invocation(self, filter: Filter, agent: Agent) -> Self {
        Self::from_source(Source { filter, _agent: Some(agent), ..self.source })
    }

    /// The rest, in the `events` view: dotted types such as `assistant.delta`.
    pub fn events(self) -> Entries<events::LoggedEvent> {
        self.reshaped()
    }

    /// The rest, in the `agent` view: the loop's ten events, from `agent_start` to `agent_end`.
    pub fn agent_events(self) -> Entries<agent::Placed> {
        self.reshaped()
    }

    fn reshaped<E: Shape>(self) -> Entries<E> {
        let cursor = self.unread.front().map_or(self.source.cursor, |next| next.seq - 1);
        Entries {
            is_over: self.is_over && self.unread.is_empty(),
            ..Entries::from_source(Source { cursor, ..self.source })
        }
    }
}

impl<E: Shape> Entries<E> {
    fn from_source(source: Source) -> Self {
        Self { source, unread: VecDeque::new(), is_over: false }
    }

    /// It is cancel-safe, and an error does not move the cursor.
    pub async fn recv(&mut self) -> Option<Result<E, Fault>> {
        Some(self.next().await?.map(|unread| unread.value))
    }

    async fn next(&mut self) -> Option<Result<Unread<E>, Fault>> {
        while self.unread.is_empty() && !self.is_over {
            if let Err(fault) = self.fetch().await {
                self.is_over = !fault.code.is_transient();
                return Some(Err(fault));
            }
        }
        self.unread.pop_front().map(Ok)
    }

    /// Waits for entries past the cursor, and reads a page of them. It changes nothing until it has them all.
    pub(super) async fn fetch(&mut self) -> Result<(), Fault> {
        let Source { journal, thread, cursor, filter, nested, agent_dropped, .. } = &mut self.source;
        let is_orphaned =
            agent_dropped.run_until_cancelled(journal.wait_past(thread, *cursor)).await.transpose()?.is_none();
        let read = Read {
            thread: thread.clone(),
            after: *cursor,
            filter: filter.clone(),
            max_entries: PAGE_ENTRIES,
            max_bytes: PAGE_BYTES,
        };
        let slice = journal.read(read).await?;
        let entries: Vec<_> = slice.runs.iter().flat_map(|run| run.entries(thread)).collect::<Result<_, _>>()?;
        let has_ended = filter.invocation.is_some() && entries.last().is_some_and(|last| last.kind().is_ending());
        let (mut page, mut still_nested) = (Vec::new(), nested.clone());
        for entry in entries {
            let (seq, kind) = (entry.time.seq, entry.kind());
            if let Payload::PathwayStart(start) = &entry.payload
                && start.parent.is_some()
            {
                still_nested.insert(start.invocation_id.clone());
            }
            let ends = kind.is_ending() && !entry.invocation_id.as_ref().is_some_and(|id| still_nested.remove(id));
            let values = E::of(entry, &**journal).await?;
            let unread = (1..=values.len()).rev().zip(values);
            page.extend(unread.map(|(left, value)| Unread {
                value,
                seq,
                is_delta: kind.is_delta(),
                is_ending: ends && left == 1,
            }));
        }
        self.is_over = has_ended || ((slice.closed || is_orphaned) && slice.through == slice.head);
        (*cursor, *nested) = (slice.through, still_nested);
        self.unread.extend(page);
        Ok(())
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<E, Fault>> + Send {
        futures_util::stream::unfold(self, |mut entries| async { Some((entries.recv().await?, entries)) })
    }

    /// Writes one line of JSON for each, until they end.
    pub async fn write_jsonl(&mut self, out: impl Write) -> Result<(), BoxError> {
        self.write_lines(out, false).await
    }

    /// As [`write_jsonl`](Self::write_jsonl), up to the next ending of an invocation that is not nested.
    pub async fn write_invocation_jsonl(&mut self, out: impl Write) -> Result<(), BoxError> {
        self.write_lines(out, true).await
    }

    async fn write_lines(&mut self, mut out: impl Write, stops_at_ending: bool) -> Result<(), BoxError> {
        while let Some(unread) = self.next().await.transpose()? {
            writeln!(out, "{}", json::to_line(&unread.value)?)?;
            out.flush()?;
            if stops_at_ending && unread.is_ending {
                break;
            }
        }
        Ok(())
    }
}
