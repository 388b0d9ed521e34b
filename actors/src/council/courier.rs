//! Reaching a group or a member on whichever node owns it.

use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::payload::{CouncilEntry, ReplyState};
use fascicle_wire::{Code, Fault};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};

use super::draft::{Author, Draft};
use super::group::{self, Group};
use super::improve::{Amendment, Settings};
use super::inbox::Ping;
use super::member::Member;
use crate::Actors;
use crate::reply::{Reply, stopped};

const FIRST_RETRY: Duration = Duration::from_millis(5);
const MAX_RETRY: Duration = Duration::from_millis(250);
/// An owner that has frozen answers nothing, while its successor would.
const ATTEMPT: Duration = Duration::from_secs(5);

/// What an outbox holds. Each may arrive more than once.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Letter {
    /// To a member. `seq` is the entry of the group's log that caused it, and rises from one to the next.
    Ping {
        seq: u64,
        ping: Ping,
    },
    Join,
    Leave,
    /// The member's model has been shown this request.
    Seen {
        entry_id: u64,
    },
    GaveUp {
        entry_id: u64,
        state: ReplyState,
        reason: String,
    },
    Complaint(Box<Submission>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Submission {
    pub author: Author,
    /// It has been [`checked`](Draft::checked).
    pub draft: Draft,
    pub amendment: Option<Amendment>,
}

/// Each is safe to repeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Errand {
    Mail { from: String, letters: Vec<Letter> },
    Publish(Box<Submission>),
    Configure(Settings),
}

/// A publication's entry. Other errands have none.
pub(super) type Receipt = Option<CouncilEntry>;

/// Keeps trying through a failover, for as long as `patience`.
pub(super) async fn send(actors: &Actors, to: &str, errand: &Errand, patience: Duration) -> Result<Receipt, Fault> {
    let (deadline, mut pause) = (Instant::now() + patience, FIRST_RETRY);
    loop {
        let attempt = timeout_at(deadline.min(Instant::now() + ATTEMPT), attempt(actors, to, errand)).await;
        match attempt.unwrap_or_else(|_| Err(Fault::unavailable("its owner did not answer"))) {
            Err(fault) if !matches!(fault.code, Code::Unavailable | Code::NotOwner) => return Err(fault),
            Err(fault) if Instant::now() + pause >= deadline => {
                return Err(Fault::unavailable(format_args!("{to} cannot be reached: {fault}")));
            }
            Err(_) => sleep(pause).await,
            Ok(receipt) => return Ok(receipt),
        }
        pause = (pause * 2).min(MAX_RETRY);
    }
}

async fn attempt(actors: &Actors, to: &str, errand: &Errand) -> Result<Receipt, Fault> {
    let journal = actors.journal();
    let shard = journal.shard_of(to);
    if actors.owns(shard) {
        return deliver(actors, to, errand.clone()).await;
    }
    let request = serde_json::to_vec(&(to, errand)).map_err(Fault::internal)?;
    serde_json::from_slice(&journal.ask_owner(shard, request.into()).await?).map_err(Fault::internal)
}

impl Actors {
    /// The other end of [`Journal::ask_owner`](crate::Journal::ask_owner).
    pub async fn answer_peer(&self, request: &[u8]) -> Result<Bytes, Fault> {
        let (to, errand): (String, _) = serde_json::from_slice(request).map_err(Fault::internal)?;
        serde_json::to_vec(&deliver(self, &to, errand).await?).map(Bytes::from).map_err(Fault::internal)
    }
}

async fn deliver(actors: &Actors, to: &str, errand: Errand) -> Result<Receipt, Fault> {
    let awake = match actors.wake(to).await {
        Err(fault) if fault.code == Code::NotFound && super::is_log(to) => {
            group::create_log(&**actors.journal(), to).await?;
            actors.wake(to).await?
        }
        awake => awake?,
    };
    let ((reply, receipt), thread) = (Reply::channel(), crate::Thread::clone(&awake));
    // A task of its own, so that a caller who leaves stops nothing half-way.
    thread.spawn_task(async move {
        let receipt = match (awake.extension::<Group>(), awake.extension::<Member>(), errand) {
            (Some(group), _, errand) => group.handle(errand).await,
            (_, Some(member), Errand::Mail { letters, .. }) => member.receive(letters).await.map(|()| None),
            _ => Err(stopped()),
        };
        reply.send(receipt);
    });
    receipt.await
}
