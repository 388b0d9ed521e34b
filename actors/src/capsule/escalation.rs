//! Questions that wait for a person. Each is a note until it is answered, so a scan of that table lists them all.

use std::collections::HashMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use fascicle_wire::journal::Table;
use fascicle_wire::payload::{CapsuleEscalating, EscalationResolved};
use fascicle_wire::{Code, Fault, Json, Payload};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, oneshot};

use super::session::{no_note, note};
use super::{Session, is_plain};
use crate::journal::now_ms;
use crate::{Change, Invocation};

/// A pending escalation: the value of its note, and an item of `GET /v1/escalations`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Escalation {
    pub escalation_id: String,
    pub thread_id: String,
    pub agent: String,
    pub invocation_id: String,
    pub command_id: String,
    pub module: String,
    pub r#fn: String,
    pub args: Vec<Json>,
    pub rule: String,
    pub created_ms: u64,
    pub expires_ms: u64,
    /// It was raised before its command started, so it outlives a restart.
    pub durable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    pub allow: bool,
    /// The name of the person's token, or `expiry` or `cancel`.
    pub by: String,
    pub reason: Option<String>,
}

/// An escalation's id starts with its thread's, so that any node can find the owner.
pub(super) fn escalation_id(thread: &str, key: &str) -> String {
    // A leading dash would read as a flag on a command line.
    if is_plain(thread) && !thread.starts_with('-') {
        format!("{thread}.{key}")
    } else {
        format!("~{}.{key}", BASE64.encode(thread))
    }
}

pub fn thread_of_escalation(id: &str) -> Option<String> {
    let (thread, _) = id.split_once('.')?;
    match thread.strip_prefix('~') {
        Some(encoded) => String::from_utf8(BASE64.decode(encoded).ok()?).ok(),
        None => Some(thread.to_owned()),
    }
}

fn decision_key(id: &str) -> String {
    format!("decision/{id}")
}

type Waiting = HashMap<String, (Escalation, Option<oneshot::Sender<Decision>>)>;

/// The thread's pending escalations, each with whoever waits for its answer. Its lock orders all that changes them.
#[derive(Default)]
pub(super) struct Escalations(Mutex<Waiting>);

impl Session {
    /// Waits for the answer. Asking the same again, as after a restart, finds the first question or its answer.
    pub(super) async fn escalate(&self, invocation: &Invocation, mut asked: Escalation) -> Result<Decision, Fault> {
        let (id, (sender, mut answer)) = (asked.escalation_id.clone(), oneshot::channel());
        {
            let mut waiting = self.escalations.0.lock().await;
            if let Some((first, _)) = waiting.remove(&id) {
                asked = first;
            } else if let Some(decision) = self.decision(&id).await? {
                return Ok(decision);
            } else {
                let Escalation { command_id, module, r#fn, args, rule, .. } = asked.clone();
                let entry = CapsuleEscalating { command_id, escalation_id: id.clone(), module, r#fn, args, rule };
                let notes = vec![note(Table::Escalation, &id, &asked)];
                invocation.write(Change { entries: vec![Payload::CapsuleEscalating(entry).into()], notes }).await?;
            }
            waiting.insert(id.clone(), (asked.clone(), Some(sender)));
        }
        let patience = Duration::from_millis(asked.expires_ms.saturating_sub(now_ms()));
        let answered = match tokio::time::timeout(patience, &mut answer).await {
            Ok(answered) => answered,
            Err(_) => {
                let expired =
                    Decision { allow: false, by: "expiry".into(), reason: Some("nobody answered in time".into()) };
                self.settle(&mut *self.escalations.0.lock().await, &id, expired).await?;
                answer.await
            }
        };
        answered.map_err(|_| Fault::unavailable("the thread stopped"))
    }

    /// Answers an escalation, and returns the decision that stands. Giving the same answer again changes nothing.
    pub async fn decide(&self, id: &str, decision: Decision) -> Result<Decision, Fault> {
        let mut waiting = self.escalations.0.lock().await;
        self.settle(&mut waiting, id, decision.clone()).await?;
        match self.decision(id).await? {
            Some(settled) if settled.allow == decision.allow => Ok(settled),
            Some(Decision { allow, by, .. }) => {
                let answer = if allow { "approved" } else { "denied" };
                Err(Fault::new(Code::Conflict, format_args!("the escalation was already {answer}, by {by}")))
            }
            None => Err(Fault::new(Code::NotFound, format_args!("there is no escalation {id:?}"))),
        }
    }

    async fn decision(&self, id: &str) -> Result<Option<Decision>, Fault> {
        self.read_note(Table::State, &decision_key(id)).await
    }

    /// Does nothing to an escalation that is not pending.
    async fn settle(&self, waiting: &mut Waiting, id: &str, decision: Decision) -> Result<(), Fault> {
        let Some((asked, _)) = waiting.get(id) else { return Ok(()) };
        let Decision { allow, by, reason } = decision.clone();
        let entry = Payload::EscalationResolved(EscalationResolved { escalation_id: id.to_owned(), allow, by, reason });
        let notes = vec![no_note(Table::Escalation, id), note(Table::State, decision_key(id), &decision)];
        let (change, invocation) = (Change { entries: vec![entry.into()], notes }, asked.invocation_id.as_str());
        // An invocation's ending must stay its last entry.
        let within = self.thread.write_if(change.clone(), Some(invocation), |state| {
            state.find(invocation).map(drop).ok_or_else(crate::invocation::has_ended)
        });
        if within.await.is_err() {
            self.thread.write(change).await?;
        }
        // Told at once, since the caller may go away: whatever follows from it waits for the commit by itself.
        if let Some((_, Some(waiter))) = waiting.remove(id) {
            let _ = waiter.send(decision);
        }
        self.thread.committed().await.map(drop)
    }

    pub(super) async fn cancel_escalations(&self, which: impl Fn(&Escalation) -> bool, reason: &str) {
        let mut waiting = self.escalations.0.lock().await;
        let ids: Vec<_> = waiting.iter().filter(|(_, (asked, _))| which(asked)).map(|(id, _)| id.clone()).collect();
        for id in ids {
            let cancelled = Decision { allow: false, by: "cancel".into(), reason: Some(reason.to_owned()) };
            // It fails only if the thread has lost its log, and then the next owner finds the note.
            let _ = self.settle(&mut waiting, &id, cancelled).await;
        }
    }

    pub(super) async fn recover_escalations(&self) -> Result<(), Fault> {
        let pending: Vec<Escalation> = self.read_notes(Table::Escalation, "").await?;
        self.escalations
            .0
            .lock()
            .await
            .extend(pending.into_iter().map(|asked| (asked.escalation_id.clone(), (asked, None))));
        self.cancel_escalations(|asked| !asked.durable, "its command died with its node").await;
        Ok(())
    }
}
