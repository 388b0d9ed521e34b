//! Council as one command of a member sees it. Who speaks, and to which group, follows from where the command runs.

use std::sync::Arc;

use fascicle_wire::payload::{AuthorKind, CouncilEntry};
use fascicle_wire::{Code, Fault, Json};
use serde_json::json;

use super::courier::{Letter, Submission};
use super::draft::Author;
use super::improve::Amendment;
use super::member::Member;
use super::{Annotation, Council, Draft, Failure};
use crate::Invocation;

#[derive(Clone)]
pub struct Seat {
    pub(super) member: Arc<Member>,
    pub(super) invocation: Invocation,
    pub(super) command_id: String,
}

impl Invocation {
    /// Fails if the thread is in no group.
    pub fn seat(&self, command_id: &str) -> Result<Seat, Fault> {
        let member = self.thread().extension().ok_or_else(|| {
            Fault::new(Code::Conflict, "this thread is in no Council group; a thread joins one when it is created")
        })?;
        Ok(Seat { member, invocation: self.clone(), command_id: command_id.to_owned() })
    }
}

impl Seat {
    /// For reading the member's own group.
    pub fn council(&self) -> Result<Council, Fault> {
        self.member.thread.actors()?.council(&self.member.group)
    }

    pub async fn publish(&self, draft: Draft) -> Result<CouncilEntry, Fault> {
        let entry = self.submit(draft, None).await?;
        if entry.reply_required {
            self.member.note_asked(&self.invocation, entry.entry_id);
        }
        Ok(entry)
    }

    pub async fn annotate(&self, entry_id: u64, annotation: Annotation) -> Result<CouncilEntry, Fault> {
        let (draft, amendment) = annotation.split(entry_id)?;
        self.submit(draft, Some(amendment)).await
    }

    /// Files the complaint of a failed command, if the group has Improve on.
    pub fn complain(&self, failure: &Failure) -> Result<(), Fault> {
        let (Self { member, invocation, .. }, (author, turn)) = (self, self.author(AuthorKind::Runtime)?);
        let draft =
            failure.to_draft(&author.name, invocation.id(), turn, &self.command_id).checked(&author, &member.group)?;
        member.thread.atomically(|desk| {
            member.outbox.check_room(&super::log_id(&member.group))?;
            member.tell_group(desk, Letter::Complaint(Box::new(Submission { author, draft, amendment: None })));
            Ok(())
        })
    }

    async fn submit(&self, draft: Draft, amendment: Option<Amendment>) -> Result<CouncilEntry, Fault> {
        // The group's log has another fence than this thread's, so an owner that has been replaced must stop here.
        self.invocation.ready_for_effect().await.map_err(|_| crate::invocation::has_ended())?;
        self.council()?.submit(self.author(AuthorKind::Member)?.0, draft, amendment).await
    }

    /// With the turn that it speaks in.
    pub(super) fn author(&self, kind: AuthorKind) -> Result<(Author, u32), Fault> {
        let Self { member, invocation, command_id } = self;
        let (turn, account) = member.thread.atomically(|desk| {
            Ok((desk.open(invocation.id())?.turn.number, desk.outermost().and_then(|open| open.account.clone())))
        })?;
        let name = member.thread.id();
        let source =
            json!({"session_id": name, "invocation_id": invocation.id(), "turn": turn, "command_id": command_id});
        let source_ref = Some(Json::of(&source)?);
        Ok((Author { kind, name: name.to_owned(), hops: member.hops(), account, source_ref }, turn))
    }
}
