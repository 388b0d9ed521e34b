//! What each request from outside does to a thread.

use bytes::Bytes;
use fascicle_wire::api::{Accepted, ThreadInfo};
use fascicle_wire::journal::{Action, Receipt, RequestId, Write, Written};
use fascicle_wire::payload::{ContextReset, EndReason, Mode, ThreadEnd, ThreadSettings};
use fascicle_wire::{Batch, Code, Fault, Payload};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::{Core, Phase, Queued, RequestKey, Thread, busy_note};
use crate::definition::thinking_level;
use crate::journal::now_ms;
use crate::reply::Reply;
use crate::{Cancel, Control, Definition, Ending, Outcome, QueuedInput, ThreadState, council, random_id};

/// How a request is answered.
enum Step {
    /// When what it staged commits.
    Done,
    Answer(Outcome),
    /// Likewise, once an invocation has ended. The actor goes on meanwhile.
    After(BoxFuture<'static, Result<(), Fault>>),
    Finish(Finish),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Finish {
    Close(EndReason),
    Delete,
}

impl Thread {
    /// Such a thread's appends go straight to the log, so its actor cannot know its last `seq`.
    pub(super) fn is_plain(&self) -> bool {
        self.info().agent.is_none() && self.info().coalesce_ms == 0
    }

    pub(super) async fn append(&self, batch: Batch, request: Option<RequestId>, reply: Reply<u64>) {
        if self.info().agent.is_some() {
            return reply.send(Err(Fault::new(Code::Conflict, "the thread has an agent; send it a message instead")));
        }
        if council::is_log(self.id()) {
            return reply.send(Err(council::only_by_publishing()));
        }
        if self.is_plain() {
            let write = self.unfenced(Action::Append, batch, request);
            return self.journal().submit(write, Box::new(|written| reply.send(written.map(|written| written.seq))));
        }
        if let Some(earlier) = self.recall(request.as_ref()).await.transpose() {
            return reply.send(earlier.map(|earlier| earlier.seq));
        }
        let mut core = self.lock();
        if let Err(fault) = core.refuse_from(Phase::Closing) {
            return reply.send(Err(fault));
        }
        core.writer.push_batch(&batch);
        if let Some(request) = request {
            core.writer.push_receipt(request, Bytes::new());
        }
        core.writer.on_commit(reply);
        self.settle(&mut core);
    }

    fn unfenced(&self, action: Action, batch: Batch, request: Option<RequestId>) -> Write {
        let receipts = request.map(|request| Receipt { request, entries: batch.count(), answer: Bytes::new() });
        Write { thread: self.id().into(), action, batch, receipts: receipts.into_iter().collect(), ..Write::default() }
    }

    /// The answer that a request had before, whether or not that has committed yet.
    async fn recall(&self, request: Option<&RequestId>) -> Result<Option<Written>, Fault> {
        let Some(request) = request else { return Ok(None) };
        let flight = self.lock().writer.flight.clone();
        if flight.is_claimed(&RequestKey::of(request)) {
            self.committed().await?;
        } else if let RequestId::Producer { producer, follows, .. } = request
            && flight.is_claimed(&RequestKey::Producer(*producer, *follows))
        {
            // It cannot have been stored before the append that it follows.
            return Ok(None);
        }
        self.journal().recall(self.id(), request).await
    }

    pub(super) async fn control(&self, control: Control, request: Option<RequestId>, reply: Reply<Outcome>) {
        if let Some(earlier) = self.recall(request.as_ref()).await.transpose() {
            return reply.send(earlier.map(|Written { seq, repeated, .. }| {
                repeated.and_then(|answer| serde_json::from_slice(&answer).ok()).unwrap_or(Outcome::Done { seq })
            }));
        }
        if let Err(fault) = self.check_names(&control).await {
            return reply.send(Err(fault));
        }
        if self.is_plain() && matches!(control, Control::State | Control::Cancel(_) | Control::ClearQueues(_)) {
            let info = self.journal().thread(self.id()).await;
            return reply.send(info.map(|ThreadInfo { seq, closed, .. }| match control {
                Control::State => Outcome::State(Box::new(ThreadState { seq, closed, ..ThreadState::default() })),
                _ => Outcome::Done { seq },
            }));
        }
        // One hold of the lock, so that the receipt commits with what it answers for.
        let mut core = self.lock();
        match self.decide(&mut core, control) {
            Err(fault) => reply.send(Err(fault)),
            Ok(Step::Done) => core.answer(None, request.filter(|_| !self.is_plain()), reply),
            Ok(Step::Answer(outcome)) => core.answer(Some(outcome), request, reply),
            Ok(Step::After(ended)) => {
                let thread = self.clone();
                tokio::spawn(async move {
                    if let Err(fault) = ended.await {
                        return reply.send(Err(fault));
                    }
                    let mut core = thread.lock();
                    core.answer(None, request, reply);
                    core.flush();
                });
            }
            Ok(Step::Finish(finish)) => {
                let finished = self.finish(&mut core, finish, request);
                tokio::spawn(finished.map(|seq| reply.send(seq.map(|seq| Outcome::Done { seq }))));
            }
        }
        // A pathway that has just started writes all this with its first entries, which saves its caller a commit.
        if !self.advance(&mut core) {
            core.flush();
        }
    }

    fn decide(&self, core: &mut Core, control: Control) -> Result<Step, Fault> {
        let is_ephemeral = core.lifetime.is_some_and(|lifetime| lifetime.ephemeral);
        Ok(match control {
            Control::Send(message) => Step::Answer(Outcome::Accepted(self.accept(core, message)?)),
            Control::Enqueue(message) => self.enqueue(core, message).map(|()| Step::Done)?,
            Control::Cancel(cancel) => self.cancel(core, cancel),
            Control::Hold => self.change(core, ThreadSettings { held: Some(true), ..ThreadSettings::default() })?,
            Control::Release => self.change(core, ThreadSettings { held: Some(false), ..ThreadSettings::default() })?,
            Control::Settings(settings) => self.change(core, settings)?,
            Control::Close | Control::Abandon if council::is_log(self.id()) => {
                return Err(council::only_by_publishing());
            }
            Control::Close => Step::Finish(Finish::Close(EndReason::Shutdown)),
            Control::Abandon => Step::Finish(Finish::Close(EndReason::Error)),
            Control::Disconnect if is_ephemeral => Step::Finish(Finish::Close(EndReason::ClientDisconnect)),
            Control::Disconnect | Control::WaitIdle => Step::Done,
            Control::Delete => Step::Finish(Finish::Delete),
            Control::Continue => Step::Answer(Outcome::Accepted(self.go_on(core)?)),
            Control::Reset => {
                self.between_runs(core, "reset")?;
                core.withdraw(|queued| queued.joins(), None);
                core.log(None, Payload::ContextReset(ContextReset { through: core.writer.head(), from: None }));
                core.checkpoint();
                Step::Done
            }
            Control::ClearQueues(clear) => {
                core.refuse_from(Phase::Closed)?;
                let queue_of = |joins, mode| if joins { mode } else { Mode::Queue };
                let is_cleared = |queue| clear.mode.is_none_or(|mode| mode == queue);
                core.withdraw(|queued| is_cleared(queue_of(queued.joins(), queued.input.mode)), Some("withdrawn"));
                Step::Done
            }
            Control::Import(messages) => {
                self.between_runs(core, "import messages")?;
                self.import(core, messages).map(|()| Step::Done)?
            }
            Control::Messages => Step::Answer(Outcome::Messages {
                seq: core.writer.head(),
                messages: core.state.conversation.messages(),
            }),
            Control::Revise(revision) => Step::Answer(Outcome::Accepted(self.revise(core, *revision)?)),
            Control::State => Step::Answer(Outcome::State(Box::new(self.state(core)))),
        })
    }

    pub(super) fn between_runs(&self, core: &Core, action: &str) -> Result<(), Fault> {
        core.refuse_from(Phase::Closing)?;
        self.agent()?;
        if !core.state.open.is_empty() {
            let message = format_args!("cannot {action} while an invocation runs; cancel it or wait for it");
            return Err(Fault::new(Code::Conflict, message));
        }
        Ok(())
    }

    /// Cancelling what has already ended does nothing, since a caller cannot avoid that race.
    fn cancel(&self, core: &mut Core, cancel: Cancel) -> Step {
        let Cancel { invocation_id, reason } = cancel;
        let reason = reason.map(|reason| crate::clip(reason, 1024));
        let running = core.state.open.first().map(|open| open.start.invocation_id.clone());
        let mut waits = Vec::new();
        if invocation_id.is_none() || invocation_id == running {
            waits.extend(self.extensions().iter().filter_map(|extension| extension.on_cancel()));
        }
        if let Some(id) = invocation_id.or(running) {
            let is_its = |queued: &Queued| queued.invocation.as_ref() == Some(&id);
            match core.stop(&id, Ending::Abort { reason: reason.clone() }) {
                Some(ended) => waits.insert(0, ended.map(|ended| ended.map(drop)).boxed()),
                None if core.state.queue.iter().any(is_its) => core.withdraw(is_its, reason.as_deref()),
                None => {
                    let thread = self.keep_awake();
                    waits.push(Box::pin(async move { thread.check_invocation(&id).await }));
                }
            }
        }
        if waits.is_empty() {
            return Step::Done;
        }
        Step::After(Box::pin(async {
            for wait in waits {
                wait.await?;
            }
            Ok(())
        }))
    }

    fn change(&self, core: &mut Core, mut settings: ThreadSettings) -> Result<Step, Fault> {
        core.refuse_from(Phase::Closing)?;
        if self.info().agent.is_none() {
            return Err(Fault::new(Code::Conflict, "the thread has no agent, and so no settings"));
        }
        settings.held.take_if(|held| *held == core.state.is_held());
        if (ThreadSettings { held: None, ..settings.clone() }) != ThreadSettings::default() {
            self.between_runs(core, "change settings")?;
            check_settings(&settings, &*self.agent()?)?;
            self.check_size("the settings", serde_json::to_vec(&settings).map_err(Fault::internal)?.len())?;
        }
        if let Some(is_held) = settings.held {
            core.writer.push_note(super::wake::held_note(is_held));
        }
        if settings != ThreadSettings::default() {
            core.log(None, Payload::ThreadSettings(settings));
        }
        Ok(Step::Done)
    }

    fn go_on(&self, core: &mut Core) -> Result<Accepted, Fault> {
        self.between_runs(core, "continue")?;
        let state = &core.state;
        let refusal = if state.is_held() {
            Some("the thread is held; release it first")
        } else if state.conversation.items.is_empty() {
            Some("the conversation is empty; send a message")
        } else if !state.conversation.awaits_answer() && !state.queue.iter().any(|queued| queued.joins()) {
            Some("the model had the last word, and no steering or follow-up is queued; send a message")
        } else {
            None
        };
        if let Some(refusal) = refusal {
            return Err(Fault::new(Code::Conflict, format_args!("cannot continue: {refusal}")));
        }
        let invocation_id = random_id();
        let seq = self.start(core, invocation_id.clone(), None, None);
        Ok(Accepted { invocation_id, seq })
    }

    fn state(&self, core: &Core) -> ThreadState {
        let state = &core.state;
        let settings = self.agent().map_or_else(
            |_| state.settings.clone(),
            |agent| {
                let mut agent = Definition::clone(&agent);
                agent.apply(&state.settings);
                agent.settings()
            },
        );
        let turns = || state.open.iter().map(|open| &open.turn);
        let answering =
            turns().filter_map(|turn| turn.attempt.as_ref()).find(|attempt| attempt.start.compaction.is_none());
        let pending = turns().flat_map(|turn| &turn.calls).filter(|call| call.result.is_none());
        let queued = state.queue.iter();
        ThreadState {
            seq: core.writer.head(),
            closed: core.phase >= Phase::Closed,
            settings: ThreadSettings { held: Some(state.is_held()), ..settings },
            invocation_id: state.open.first().map(|open| open.start.invocation_id.clone()),
            streaming_message: answering.map(|attempt| attempt.text.clone()),
            pending_tool_calls: pending.map(|call| call.asked.call_id.clone()).collect(),
            queued: queued
                .map(|queued| QueuedInput {
                    seq: queued.seq,
                    mode: queued.input.mode,
                    invocation_id: queued.invocation.clone(),
                })
                .collect(),
            error_message: state.last_error.clone(),
            context_messages: state.conversation.items.len(),
            context_tokens: state.conversation.tokens,
            billing: state.billing.total(),
        }
    }

    /// Stops taking input and cancels all work. The future does the rest.
    pub(super) fn finish(
        &self,
        core: &mut Core,
        finish: Finish,
        request: Option<RequestId>,
    ) -> impl Future<Output = Result<u64, Fault>> + Send + use<> {
        core.phase = core.phase.max(Phase::Closing);
        let reason = if finish == Finish::Delete { "the thread was deleted" } else { "the thread was closed" };
        core.withdraw(|_| true, Some(reason));
        let running = core.state.open.first().map(|open| open.start.invocation_id.clone());
        let ended = running.and_then(|id| core.stop(&id, Ending::Abort { reason: Some(reason.into()) }));
        let thread = self.keep_awake();
        async move {
            if let Some(ended) = ended {
                ended.await?;
            }
            let _alone = thread.0.finishing.lock().await;
            let phase = thread.lock().phase;
            match (phase, finish) {
                (Phase::Deleted, _) => return Err(super::deleted()),
                (Phase::Closed, Finish::Close(_)) => return thread.committed().await,
                _ => {}
            }
            for extension in thread.extensions() {
                extension.close(finish == Finish::Delete).await;
            }
            thread.write_last(finish, request).await
        }
    }

    async fn write_last(&self, finish: Finish, request: Option<RequestId>) -> Result<u64, Fault> {
        let (action, phase, end) = match finish {
            Finish::Delete => (Action::Delete, Phase::Deleted, None),
            Finish::Close(reason) => (Action::Close, Phase::Closed, Some(reason)),
        };
        let end =
            |core: &Core| Some(Payload::ThreadEnd(ThreadEnd { reason: end?, billing: core.state.billing.total() }));
        let (reply, written) = Reply::channel();
        if self.is_plain() {
            let batch = Batch::encode(&end(&self.lock()).map(Into::into), now_ms())?;
            let write = Write { notes: vec![busy_note(false)], ..self.unfenced(action, batch, request) };
            let written = self.journal().write(write).await;
            let mut core = self.lock();
            (core.phase, core.is_noted_busy) =
                if written.is_ok() { (phase, false) } else { (Phase::Open, core.is_noted_busy) };
            return written.map(|written| written.seq);
        } else {
            let mut core = self.lock();
            core.flush();
            if let Some(end) = end(&core) {
                core.log(None, end);
                core.writer.push_note(busy_note(false));
                if let Some(request) = request {
                    core.writer.push_receipt(request, Bytes::new());
                }
            }
            (core.phase, core.is_noted_busy) = (phase, false);
            core.writer.finish(action, reply);
        }
        written.await
    }
}

impl Core {
    /// Answers a request once all that is staged has committed, and keeps the answer for a repeat of it.
    fn answer(&mut self, outcome: Option<Outcome>, request: Option<RequestId>, reply: Reply<Outcome>) {
        let outcome = outcome.unwrap_or(Outcome::Done { seq: self.writer.head() });
        let is_kept = self.phase < Phase::Closed && !matches!(outcome, Outcome::State(_) | Outcome::Messages { .. });
        if let Some(request) = request.filter(|_| is_kept) {
            self.writer.push_receipt(request, serde_json::to_vec(&outcome).expect("it is plain data").into());
        }
        self.writer.on_commit(reply.map(|_| outcome));
    }
}

fn check_settings(settings: &ThreadSettings, agent: &Definition) -> Result<(), Fault> {
    settings.thinking_level.as_deref().map(thinking_level).transpose()?;
    let engine = settings.engine.as_deref().map(|name| agent.named_engine(name)).transpose();
    engine.map(drop).map_err(|error| Fault::bad_request(error.message()))
}
