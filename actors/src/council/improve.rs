//! The Improve register: the complaints of a group that has it on.

use std::time::Duration;

use fascicle_wire::journal::{Note, Table};
use fascicle_wire::payload::{AuthorKind, ComplaintStatus, CouncilEntry, CouncilKind};
use fascicle_wire::{Code, Fault};
use serde::{Deserialize, Serialize};

use super::pages::{Filling, Reader, check_own_group, or_empty};
use super::{Draft, Page, index};
use crate::notes;

/// A group's settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Complaints enter the register, and a failed command files one.
    pub improve: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Complaint {
    pub entry_id: u64,
    /// The Council thread that holds it and its annotations.
    pub thread_id: u64,
    pub title: String,
    pub author: String,
    pub automatic: bool,
    pub status: ComplaintStatus,
    pub annotations: u64,
    pub created_at: u64,
    pub updated_at: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ComplaintQuery {
    pub group_id: Option<String>,
    pub status: ComplaintStatus,
    pub after: Option<u64>,
    pub limit: Option<u32>,
}

/// A note on a complaint, a new status for it, or both. It becomes an entry of the complaint's Council thread.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Annotation {
    pub content: Option<String>,
    pub status: Option<ComplaintStatus>,
    pub idempotency_key: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Amendment {
    pub entry_id: u64,
    pub status: Option<ComplaintStatus>,
}

/// A command that went wrong. It has no place for the command's code or output, which may hold secrets.
#[derive(Clone, Debug)]
pub struct Failure {
    pub timed_out: bool,
    pub duration: Duration,
    /// The member's log holds the evidence after this `seq`.
    pub after: u64,
}

fn prefix(status: ComplaintStatus) -> &'static str {
    match status {
        ComplaintStatus::Open => "complaint/open/",
        ComplaintStatus::Closed => "complaint/closed/",
    }
}

impl Complaint {
    pub(super) fn filing(entry: &CouncilEntry) -> Note {
        let CouncilEntry { entry_id, thread_id, created_at, .. } = *entry;
        let (title, author, automatic) =
            (entry.title.clone(), entry.author.clone(), entry.author_kind == AuthorKind::Runtime);
        let (status, updated_at) = (ComplaintStatus::Open, created_at);
        Self { entry_id, thread_id, title, author, automatic, status, annotations: 0, created_at, updated_at }.to_note()
    }

    pub(super) fn amended_by(self, entry: &CouncilEntry) -> Vec<Note> {
        let status = entry.status.unwrap_or(self.status);
        let moved = (status != self.status).then(|| notes::remove(Table::Council, self.key()));
        let amended = Self { status, annotations: self.annotations + 1, updated_at: entry.created_at, ..self };
        moved.into_iter().chain([amended.to_note()]).collect()
    }

    fn key(&self) -> String {
        index::key(prefix(self.status), self.entry_id)
    }

    fn to_note(&self) -> Note {
        notes::put(Table::Council, self.key(), self)
    }
}

impl Annotation {
    pub(super) fn split(self, entry_id: u64) -> Result<(Draft, Amendment), Fault> {
        let Self { content, status, idempotency_key } = self;
        let stated = status.map(|status| if status == ComplaintStatus::Open { "Reopened." } else { "Closed." }.into());
        let content =
            content.or(stated).ok_or_else(|| Fault::bad_request("an annotation needs content or a status"))?;
        Ok((
            Draft { idempotency_key, ..Draft::new(content, CouncilKind::Informational) },
            Amendment { entry_id, status },
        ))
    }
}

impl Failure {
    pub(super) fn to_draft(&self, session_id: &str, invocation_id: &str, turn: u32, command_id: &str) -> Draft {
        let Self { timed_out, duration, after } = self;
        let (outcome, ms) = (if *timed_out { "timed out" } else { "failed" }, duration.as_millis());
        let content = format!(
            "A command {outcome} in session {session_id}\n\nIt ran for {ms} ms, as command {command_id} in turn {turn} of \
             invocation {invocation_id}.\nThe evidence: read_session({session_id:?}, {{ after: {after} }})"
        );
        Draft {
            idempotency_key: Some(format!("{invocation_id}/{command_id}")),
            ..Draft::new(content, CouncilKind::Complain)
        }
    }
}

impl Reader<'_> {
    pub async fn settings(self) -> Result<Settings, Fault> {
        Ok(or_empty(self.notes.get(index::SETTINGS).await)?.unwrap_or_default())
    }

    pub async fn complaints(self, query: ComplaintQuery) -> Result<Page<Complaint>, Fault> {
        check_own_group(query.group_id.as_deref(), self.group)?;
        Filling::new(query.after, query.limit)?.list(self.notes, prefix(query.status)).await
    }

    pub async fn complaint(self, entry_id: u64) -> Result<Complaint, Fault> {
        for status in [ComplaintStatus::Open, ComplaintStatus::Closed] {
            if let Some(complaint) = self.notes.get(&index::key(prefix(status), entry_id)).await? {
                return Ok(complaint);
            }
        }
        Err(Fault::new(Code::NotFound, format_args!("entry {entry_id} is not in the Improve register")))
    }
}
