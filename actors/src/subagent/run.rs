//! One child of `subagent.request` or `subagent.stream`, from its start to its ending in the parent's log.

use std::sync::Arc;
use std::time::Instant;

use fascicle_wire::journal::Table;
use fascicle_wire::payload::{Custom, SubagentComplete, SubagentEntry, SubagentError, SubagentMode, SubagentStart};
use fascicle_wire::{Code, Entry, Fault, Json, Kind, Payload};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::follow::{Follower, is_escalation};
use super::{Birth, Delegation, Family, Subagent, close_child};
use crate::thread::to_input;
use crate::{Change, Control, Invocation, Thread, notes};

const STREAMED_ENTRIES: usize = 16;
const NOTE_PREFIX: &str = "child/";

/// Noted with `subagent:start` and removed with its ending, so that a new owner finds the children that were left.
#[derive(Serialize, Deserialize)]
struct Unfinished {
    invocation: String,
    command_id: String,
}

struct Run {
    family: Arc<Family>,
    parent: Invocation,
    id: String,
    delegation: Delegation,
    stream: mpsc::Sender<Entry>,
}

pub(super) fn start(family: Arc<Family>, parent: Invocation, delegation: Delegation) -> Subagent {
    let (id, cancel, running) = family.enlist(&parent, &delegation.command_id);
    let ((stream, entries), (answered, answer)) = (mpsc::channel(STREAMED_ENTRIES), oneshot::channel());
    let thread = parent.thread().clone();
    let run = Run { family, parent, id, delegation, stream };
    let _cancel = cancel.clone().drop_guard();
    // A task of its own, so that the child is closed and billed even if its caller is dropped.
    thread.spawn_task(async move {
        drop(answered.send(run.run(&cancel).await));
        drop(running);
    });
    Subagent { entries, answer, _cancel }
}

impl Run {
    async fn run(self, cancel: &CancellationToken) -> Result<String, Fault> {
        let (Self { parent, id, .. }, started) = (&self, Instant::now());
        let Delegation { command_id, prompt, agent, mode, narrowing } = self.delegation.clone();
        to_input(parent.thread(), prompt.as_str().into()).map_err(|fault| fault.within("the prompt"))?;
        // The child exists before it is announced, so that whoever reads of it can follow it.
        let tree = self.family.bear(parent, Birth { id: id.clone(), agent, narrowing, membership: None }).await;
        let start = SubagentStart { id: id.clone(), command_id: command_id.clone(), prompt, mode };
        let unfinished = Unfinished { invocation: parent.id().to_owned(), command_id: command_id.clone() };
        let (key, is_born) = (format!("{NOTE_PREFIX}{id}"), tree.is_ok());
        let work = async {
            let _awaited = tree?.wait_for(id, parent.agent().budgets.clone());
            let stopped = || Fault::new(Code::Conflict, "the subagent was cancelled");
            let work = cancel.run_until_cancelled(parent.unless_cancelled(self.work())).await;
            work.and_then(Result::ok).unwrap_or_else(|| Err(stopped()))
        };
        let entries = vec![Payload::SubagentStart(start).into()];
        let notes = Vec::from_iter(is_born.then(|| notes::put(Table::State, &key, &unfinished)));
        let answer = match parent.write(Change { entries, notes }).await {
            Ok(_) => work.await,
            Err(fault) => Err(fault),
        };
        let has_failed = answer.is_err() && !cancel.is_cancelled() && !parent.is_cancelled();
        let closing = if has_failed { Control::Abandon } else { Control::Close };
        let billing = if is_born { close_child(parent.thread(), id, closing).await? } else { None };
        let (id, duration_ms) = (id.clone(), started.elapsed().as_millis() as u64);
        let ending = match &answer {
            Ok(text) => {
                let text = (mode == SubagentMode::Request).then(|| text.clone());
                Payload::SubagentComplete(SubagentComplete { id, command_id, duration_ms, text, billing })
            }
            Err(fault) => Payload::SubagentError(SubagentError { id, command_id, error: fault.to_string(), billing }),
        };
        parent.write(Change { entries: vec![ending.into()], notes: vec![notes::remove(Table::State, key)] }).await?;
        answer
    }

    async fn work(&self) -> Result<String, Fault> {
        let (thread, is_stream) = (self.parent.thread(), self.delegation.mode == SubagentMode::Stream);
        thread.committed().await?;
        let message = self.delegation.prompt.as_str().into();
        let crate::Outcome::Accepted(accepted) =
            thread.actors()?.control(&self.id, Control::Send(message), None).await?
        else {
            return Err(Fault::internal("the subagent did not take its prompt"));
        };
        let wants: fn(Kind) -> bool = if is_stream {
            |_| true
        } else {
            |kind| kind == Kind::AgentMessage || kind.is_ending() || is_escalation(kind)
        };
        let (mut entries, mut text) = (Follower::new(thread, &self.id, 0, wants), String::new());
        let failed = |why: &str| Err(Fault::new(Code::Conflict, format_args!("the subagent failed: {why}")));
        while let Some(entry) = entries.next().await? {
            if is_stream {
                self.pass_on(&entry).await?;
            }
            let is_own = entry.invocation_id.as_ref() == Some(&accepted.invocation_id);
            match entry.payload {
                Payload::AgentMessage(message) if is_own => text = message.content,
                Payload::PathwayComplete(_) if is_own => return Ok(text),
                Payload::PathwayError(ending) if is_own => return failed(&ending.error),
                Payload::PathwayAbort(ending) if is_own => {
                    return failed(ending.reason.as_deref().unwrap_or("cancelled"));
                }
                payload if is_escalation(payload.kind()) => self.escalate(payload).await?,
                _ => {}
            }
        }
        failed("its thread was closed")
    }

    async fn pass_on(&self, entry: &Entry) -> Result<(), Fault> {
        let wrap = async |entry: &Entry| {
            let (id, command_id) = (self.id.clone(), self.delegation.command_id.clone());
            self.parent.write(Payload::SubagentEntry(SubagentEntry { id, command_id, entry: Json::of(entry)? })).await
        };
        match wrap(entry).await {
            // As JSON inside another entry it can pass a limit that it kept to in the child's own log.
            Err(fault) if fault.code == Code::TooLarge => {
                let omitted =
                    Custom { name: "subagent:omitted".into(), data: Json::of(&entry.kind())?, ..Custom::default() };
                wrap(&Entry { payload: Payload::Custom(omitted), ..entry.clone() }).await?
            }
            written => written?,
        };
        // The caller may want only the answer.
        let _ = self.stream.send(entry.clone()).await;
        Ok(())
    }

    /// Repeats an escalation, or its answer, as one of the parent's command. So it rises to the root.
    async fn escalate(&self, mut payload: Payload) -> Result<(), Fault> {
        if let Payload::CapsuleEscalating(asked) = &mut payload {
            asked.command_id.clone_from(&self.delegation.command_id);
        }
        self.parent.write(payload).await.map(drop)
    }
}

/// Closes the children of commands that a crash ended, and writes their endings.
pub(super) async fn end_orphans(thread: &Thread) -> Result<(), Fault> {
    for (id, Unfinished { invocation, command_id }) in thread.notes(Table::State).all(NOTE_PREFIX).await? {
        let billing = close_child(thread, &id, Control::Abandon).await?;
        thread.atomically(|desk| {
            desk.note(notes::remove(Table::State, format!("{NOTE_PREFIX}{id}")));
            let error = "the node stopped while the subagent ran".into();
            let invocation = desk.open(&invocation).is_ok().then_some(invocation.as_str());
            Ok(desk.log(invocation, Payload::SubagentError(SubagentError { id, command_id, error, billing })))
        })?;
    }
    Ok(())
}
