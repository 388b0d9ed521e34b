//! A cursor into a thread. It has no queue, so a slow reader delays nobody and loses nothing.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use fascicle_wire::journal::Read;
use fascicle_wire::{Entry, Fault, Filter, json};
use futures_util::Stream;
use tokio_util::sync::CancellationToken;

use crate::{Agent, BoxError, Journal};

const PAGE_ENTRIES: u32 = 256;
const PAGE_BYTES: u32 = 256 << 10;

/// Committed entries, in order, with typed payloads.
pub struct Entries {
    pub(super) journal: Arc<dyn Journal>,
    pub(super) thread: String,
    /// Everything up to this has been read from the journal.
    pub(super) cursor: u64,
    filter: Filter,
    pub(super) unread: VecDeque<Entry>,
    pub(super) is_over: bool,
    agent_dropped: CancellationToken,
    /// An invocation's entries keep it running.
    _agent: Option<Agent>,
}

impl Entries {
    pub(super) fn new(
        journal: Arc<dyn Journal>,
        thread: String,
        cursor: u64,
        agent_dropped: CancellationToken,
    ) -> Self {
        let (filter, unread) = Default::default();
        Self { journal, thread, cursor, filter, unread, is_over: false, agent_dropped, _agent: None }
    }

    pub(super) fn of_invocation(self, filter: Filter, agent: Agent) -> Self {
        Self { filter, _agent: Some(agent), ..self }
    }

    /// The next entry. It is cancel-safe, and an error does not move the cursor.
    pub async fn recv(&mut self) -> Option<Result<Entry, Fault>> {
        while self.unread.is_empty() && !self.is_over {
            if let Err(fault) = self.fetch().await {
                self.is_over = !fault.code.is_transient();
                return Some(Err(fault));
            }
        }
        self.unread.pop_front().map(Ok)
    }

    /// Waits for entries past the cursor, and reads a page of them.
    pub(super) async fn fetch(&mut self) -> Result<(), Fault> {
        let waited = self.agent_dropped.run_until_cancelled(self.journal.wait_past(&self.thread, self.cursor)).await;
        let is_orphaned = waited.transpose()?.is_none();
        let (thread, after, filter) = (self.thread.clone(), self.cursor, self.filter.clone());
        let slice =
            self.journal.read(Read { thread, after, filter, max_entries: PAGE_ENTRIES, max_bytes: PAGE_BYTES }).await?;
        let entries: Vec<_> = slice.runs.iter().flat_map(|run| run.entries(&self.thread)).collect::<Result<_, _>>()?;
        let has_ended = self.filter.invocation.is_some() && entries.last().is_some_and(|last| last.kind().is_ending());
        self.is_over = has_ended || ((slice.closed || is_orphaned) && slice.through == slice.head);
        self.cursor = slice.through;
        self.unread.extend(entries);
        Ok(())
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Entry, Fault>> + Send {
        futures_util::stream::unfold(self, async |mut entries| Some((entries.recv().await?, entries)))
    }

    /// Writes each entry as one line of JSON, until they end.
    pub async fn write_jsonl(&mut self, out: impl Write) -> Result<(), BoxError> {
        self.write_lines(out, false).await
    }

    /// As [`write_jsonl`](Self::write_jsonl), up to the next ending of an invocation that is not nested.
    pub async fn write_invocation_jsonl(&mut self, out: impl Write) -> Result<(), BoxError> {
        self.write_lines(out, true).await
    }

    async fn write_lines(&mut self, mut out: impl Write, stops_at_ending: bool) -> Result<(), BoxError> {
        let mut nested = Vec::new();
        while let Some(entry) = self.recv().await.transpose()? {
            writeln!(out, "{}", json::to_line(&entry)?)?;
            out.flush()?;
            match &entry.payload {
                fascicle_wire::Payload::PathwayStart(start) if stops_at_ending && start.parent.is_some() => {
                    nested.push(entry.invocation_id);
                }
                payload if stops_at_ending && payload.kind().is_ending() && !nested.contains(&entry.invocation_id) => {
                    break;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
