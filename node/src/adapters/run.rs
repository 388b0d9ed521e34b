//! Follows one invocation from its start, and tells a protocol its steps.

use std::collections::HashSet;

use axum::response::Response;
use bytes::Bytes;
use fascicle_wire::api::Accepted;
use fascicle_wire::{Code, Fault, Filter, Kind, Payload, PayloadRef, Projection, Record, Run};
use futures_util::stream;
use serde::Deserialize;

use super::exchange::Exchange;
use super::protocol::{Ending, Events, Part, Protocol, Step};
use crate::feed::Reader;
use crate::http::event_stream;

/// What becomes of the invocation when its client hangs up.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OnDisconnect {
    #[default]
    Continue,
    Cancel,
}

/// The query of a request that starts a run.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Options {
    pub on_disconnect: Option<OnDisconnect>,
}

struct Follower<P> {
    protocol: P,
    source: Source,
    reader: Reader,
    state: State,
    out: Events,
}

/// The invocation. Dropping this before it has ended is the client's hanging up.
pub struct Source {
    exchange: Exchange,
    accepted: Accepted,
    on_disconnect: OnDisconnect,
    /// Only final entries are read.
    without_deltas: bool,
}

#[derive(Default)]
struct State {
    /// The ids of deltas that a retry is known to discard.
    discarded: HashSet<Vec<u8>>,
    /// The open part, with its entries' id and the id that the client sees.
    open: Option<(Part, Vec<u8>, String)>,
    /// The parts that have been sent as deltas, until their final entry.
    streamed: Vec<(Part, Vec<u8>)>,
    stop_reason: String,
    error_kind: Option<&'static str>,
    has_ended: bool,
}

impl Source {
    pub fn new(exchange: Exchange, accepted: Accepted, on_disconnect: OnDisconnect) -> Self {
        Self { exchange, accepted, on_disconnect, without_deltas: false }
    }

    /// Answers with the whole run so far, and then each new step.
    pub async fn stream<P: Protocol>(self, protocol: P) -> Result<Response, Fault> {
        let Exchange { service, caller, .. } = self.exchange.clone();
        let events = stream::unfold(self.follow(protocol).await?, |mut follower| async {
            Some((follower.next().await.transpose()?, follower))
        });
        Ok(event_stream(&service, &caller, events, |fault| {
            let mut out = Events::default();
            out.push(&P::failure(&fault)).map(|()| out.take()).unwrap_or_default()
        }))
    }

    /// Gives the protocol the whole run, with each part in one piece.
    pub async fn gather<P: Protocol>(mut self, protocol: P) -> Result<P, Fault> {
        self.without_deltas = true;
        let Exchange { service, caller, .. } = self.exchange.clone();
        let mut follower = self.follow(protocol).await?;
        loop {
            tokio::select! {
                next = follower.next() => if next?.is_none() { return Ok(follower.protocol) },
                fault = caller.ended() => return Err(fault),
                () = service.stopping() => return Err(Fault::unavailable("the node is stopping")),
            }
        }
    }

    async fn follow<P: Protocol>(self, mut protocol: P) -> Result<Follower<P>, Fault> {
        let ((reader, state), mut out) = (self.open().await?, Events::default());
        protocol.write(Step::Start { invocation: &self.accepted.invocation_id }, &mut out)?;
        Ok(Follower { protocol, source: self, reader, state, out })
    }

    /// Looks ahead through what is stored, so that no text is sent which is already known to be discarded.
    async fn open(&self) -> Result<(Reader, State), Fault> {
        let (mut stored, mut state) = (self.reader(true, false).await?, State::default());
        'run: while let Some(runs) = stored.next_runs().await {
            for (_, record) in runs?.iter().flat_map(Run::iter) {
                if !self.has(&record) {
                    continue;
                }
                if record.kind().is_some_and(Kind::is_ending) {
                    break 'run;
                }
                if record.kind() == Some(Kind::EngineRetry)
                    && let PayloadRef::EngineRetry(retry) = record.payload()?
                {
                    state
                        .discarded
                        .extend(retry.discards.iter().flat_map(|ids| ids.iter()).map(|id| id.as_bytes().into()));
                }
            }
        }
        Ok((self.reader(self.without_deltas, true).await?, state))
    }

    #[inline]
    fn has(&self, record: &Record<'_>) -> bool {
        record.invocation_bytes() == self.accepted.invocation_id.as_bytes()
    }

    /// It gives other invocations' entries too: a filter would add two passes over every delta to the one that is needed.
    async fn reader(&self, without_deltas: bool, follow: bool) -> Result<Reader, Fault> {
        let filter = Filter { without_deltas, ..Filter::default() };
        let projection = Projection { filter: self.exchange.caller.narrow(filter), ..Projection::default() };
        let Exchange { service, thread, .. } = &self.exchange;
        Reader::open(service.log(), thread, self.accepted.seq, projection, follow).await
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        // A node's restart cancels nothing.
        if self.on_disconnect == OnDisconnect::Cancel && !self.exchange.service.is_stopping() {
            let (exchange, invocation) = (self.exchange.clone(), std::mem::take(&mut self.accepted.invocation_id));
            tokio::spawn(async move {
                if let Err(fault) = exchange.cancel(invocation, "the client left").await {
                    tracing::debug!(exchange.thread, %fault, "cannot cancel for a client that left");
                }
            });
        }
    }
}

impl<P: Protocol> Follower<P> {
    /// The next events, or `None` after the ending.
    async fn next(&mut self) -> Result<Option<Bytes>, Fault> {
        while self.out.is_empty() && !self.state.has_ended {
            let runs = self.reader.next_runs().await;
            let runs = runs.ok_or_else(|| Fault::new(Code::Gone, "the thread ended before the answer did"))??;
            for run in &runs {
                if !self.take(run)? {
                    self.protocol.retract(&mut self.out)?;
                    (self.reader, self.state) = self.source.open().await?;
                    break;
                }
            }
        }
        Ok(Some(self.out.take()).filter(|events| !events.is_empty()))
    }

    /// False if an entry discards text that was sent.
    fn take(&mut self, run: &Run) -> Result<bool, Fault> {
        use Kind::*;
        self.out.reserve_for(&run.batch);
        for (seq, record) in run.iter() {
            if !self.source.has(&record) {
                continue;
            }
            let part = match record.kind() {
                Some(MessageDelta) => Part::Text,
                Some(ThinkingDelta) => Part::Reasoning,
                // Output can be most of a run's bytes, so it is not decoded.
                None | Some(CapsuleStdout | CapsuleStderr | ProcStdout | ProcStderr | SubagentEntry | ModelRaw) => {
                    continue;
                }
                Some(_) if self.entry(seq, record)? => continue,
                Some(_) => return Ok(false),
            };
            self.delta(part, record.id_bytes(), record.delta()?.unwrap_or_default())?;
        }
        Ok(true)
    }

    fn entry(&mut self, seq: u64, record: Record<'_>) -> Result<bool, Fault> {
        let entry = record.to_entry("", seq)?;
        let id = self.client_id(entry.id.as_bytes());
        let step = match entry.payload {
            Payload::AgentMessage(said) => return self.whole(Part::Text, &entry.id, &said.content).map(|()| true),
            Payload::Thinking(said) => return self.whole(Part::Reasoning, &entry.id, &said.content).map(|()| true),
            Payload::ModelEnd(end) => {
                self.state.stop_reason = end.stop_reason;
                return self.close().map(|()| true);
            }
            Payload::EngineRetry(_) => return Ok(self.state.streamed.drain(..).all(|(part, _)| part != Part::Text)),
            Payload::AgentError(error) => {
                self.state.error_kind = Some(error.kind());
                return Ok(true);
            }
            Payload::TurnStart(start) => Step::TurnStart(start.turn),
            Payload::TurnEnd(_) => Step::TurnEnd,
            Payload::ToolCall(call) => Step::Call(call),
            Payload::ToolUpdate(update) => Step::Progress(update),
            Payload::ToolResult(result) => Step::Result { id: &id, result },
            Payload::CapsuleEscalating(asked) => Step::Approval(asked),
            Payload::PathwayComplete(end) => {
                let stop_reason = std::mem::take(&mut self.state.stop_reason);
                Step::End(Ending::Complete { stop_reason, billing: end.billing })
            }
            Payload::PathwayAbort(end) => {
                Step::End(Ending::Cancelled(end.reason.unwrap_or_else(|| "cancelled".into())))
            }
            Payload::PathwayError(end) => {
                Step::End(Ending::Failed { kind: self.state.error_kind.unwrap_or("pathway:error"), message: end.error })
            }
            _ => return Ok(true),
        };
        if let Step::End(_) = step {
            self.close()?;
            (self.state.has_ended, self.source.on_disconnect) = (true, OnDisconnect::Continue);
        }
        self.protocol.write(step, &mut self.out).map(|()| true)
    }

    #[inline]
    fn delta(&mut self, part: Part, id: &[u8], text: &str) -> Result<(), Fault> {
        if self.state.open.as_ref().is_none_or(|(_, open, _)| open != id) {
            if text.is_empty() || self.state.discarded.contains(id) {
                return Ok(());
            }
            self.open(part, id)?;
        }
        self.protocol.delta(text, &mut self.out)
    }

    fn open(&mut self, part: Part, id: &[u8]) -> Result<(), Fault> {
        self.close()?;
        let shown = self.client_id(id);
        self.protocol.write(Step::Open(part, &shown), &mut self.out)?;
        self.state.open = Some((part, id.into(), shown));
        self.state.streamed.retain(|(_, streamed)| streamed != id);
        self.state.streamed.push((part, id.into()));
        Ok(())
    }

    /// A final entry adds nothing to its deltas.
    fn whole(&mut self, part: Part, id: &str, text: &str) -> Result<(), Fault> {
        if self.state.streamed.iter().all(|(_, streamed)| streamed != id.as_bytes()) {
            self.delta(part, id.as_bytes(), text)?;
        }
        self.state.streamed.retain(|(_, streamed)| streamed != id.as_bytes());
        self.close()
    }

    fn close(&mut self) -> Result<(), Fault> {
        let Some((part, _, shown)) = self.state.open.take() else { return Ok(()) };
        self.protocol.write(Step::Close(part, &shown), &mut self.out)
    }

    /// An entry's id is unique only in its thread, and a client's history may come from several.
    fn client_id(&self, id: &[u8]) -> String {
        format!("{}-{}", self.source.accepted.invocation_id, String::from_utf8_lossy(id))
    }
}
