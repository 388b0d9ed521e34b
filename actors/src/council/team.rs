//! `publish_spawn`: members that another member owns, and that stop when it is stopped.

use std::collections::HashMap;

use fascicle_capsule::policy::Policy;
use fascicle_wire::journal::Table;
use fascicle_wire::payload::{AuthorKind, CouncilEntry, CouncilKind, SubagentSpawn};
use fascicle_wire::{Code, Fault, Payload};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::Serialize;

use super::member::Member;
use super::{Audience, Draft, Seat};
use crate::notes::{self, Notes};
use crate::reply::Reply;
use crate::subagent::{Birth, Membership, close_child};
use crate::{Control, Journal};

/// By child: whether it is still wanted.
const PREFIX: &str = "team/";
const DEFAULT_ITERATIONS: u32 = 50;

/// A task for a new member.
#[derive(Clone, Debug, Default)]
pub struct Spawn {
    pub content: String,
    /// Names both the member and the task's Council thread.
    pub title: Option<String>,
    /// By default, the leader's.
    pub agent: Option<String>,
    /// The model turns that it has for its whole life.
    pub iteration_budget: Option<u32>,
    pub reply_within_s: Option<u32>,
    /// Laid over the member's own policy.
    pub narrowing: Vec<Policy>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Spawned {
    pub session_id: String,
    /// Its task.
    #[serde(flatten)]
    pub entry: CouncilEntry,
}

/// A leader's children, and whether each is still wanted. What a stopped one says wakes its leader no more.
#[derive(Default)]
pub(super) struct Team(Mutex<HashMap<String, bool>>);

/// The children to stop, and those of earlier stops, which can now be forgotten.
pub(super) struct Stopping {
    children: Vec<String>,
    forgotten: Vec<String>,
}

pub(crate) async fn leads(journal: &dyn Journal, leader: &str, child: &str) -> Result<bool, Fault> {
    let notes = Notes { journal, table: Table::Council, thread: leader };
    Ok(notes.get(&format!("{PREFIX}{child}")).await? == Some(true))
}

impl Team {
    pub async fn load(&self, notes: Notes<'_>) -> Result<(), Fault> {
        let children = notes.all(PREFIX).await?;
        self.0.lock().extend(children);
        Ok(())
    }

    pub fn was_stopped(&self, member: &str) -> bool {
        self.0.lock().get(member) == Some(&false)
    }

    /// `None` if there is nobody to stop.
    pub fn begin_stop(&self) -> Option<Stopping> {
        let mut team = self.0.lock();
        team.values().find(|is_wanted| **is_wanted)?;
        let forgotten = team.extract_if(|_, is_wanted| !*is_wanted).map(|(id, _)| id).collect();
        team.values_mut().for_each(|is_wanted| *is_wanted = false);
        Some(Stopping { children: team.keys().cloned().collect(), forgotten })
    }
}

impl Member {
    pub async fn stop_team(&self, stopping: Stopping) -> Result<(), Fault> {
        let Stopping { children, forgotten } = stopping;
        // Noted first: a child that a crash keeps from being closed finds this before it runs again.
        self.thread.atomically(|desk| {
            forgotten.iter().for_each(|id| desk.note(notes::remove(Table::Council, format!("{PREFIX}{id}"))));
            children.iter().for_each(|id| desk.note(notes::put(Table::Council, format!("{PREFIX}{id}"), &false)));
            Ok(())
        })?;
        self.hush()?;
        self.thread.committed().await?;
        try_join_all(children.iter().map(|id| close_child(&self.thread, id, Control::Close))).await.map(drop)
    }
}

impl Seat {
    /// Creates a member that this one owns, and sends it its task as a request that requires a reply.
    pub async fn publish_spawn(&self, spawn: Spawn) -> Result<Spawned, Fault> {
        let Spawn { content, title, agent, iteration_budget, reply_within_s, narrowing } = spawn;
        let iteration_budget = iteration_budget.unwrap_or(DEFAULT_ITERATIONS);
        if iteration_budget == 0 {
            return Err(Fault::bad_request("iteration_budget is at least 1"));
        }
        let family = self.invocation.family()?;
        let (id, cancel, running) = family.enlist(&self.invocation, &self.command_id);
        let task = Draft {
            title: title.map(Into::into),
            ping: Some(Audience::Members(vec![id.clone()])),
            reply_required: Some(true),
            reply_within_s,
            ..Draft::new(content, CouncilKind::Coordination)
        };
        let task = task.checked(&self.author(AuthorKind::Member)?.0, &self.member.group)?;
        let membership = Some(Membership { title: task.new_title(), iteration_budget });
        let agent = agent.or_else(|| self.member.thread.info().agent.clone());
        let (seat, (reply, spawned)) = (self.clone(), Reply::channel());
        // A task of its own, so that a caller who leaves cannot leave a child without an owner.
        self.member.thread.spawn_task(async move {
            let announcement = SubagentSpawn {
                id: id.clone(),
                command_id: seat.command_id.clone(),
                agent: agent.clone().unwrap_or_default(),
                iteration_budget,
            };
            let spawned = async {
                family.bear_member(&seat.invocation, Birth { id: id.clone(), agent, narrowing, membership }).await?;
                let task = cancel.run_until_cancelled(seat.adopt(announcement, task)).await;
                let task = task.unwrap_or_else(|| Err(crate::invocation::has_ended()));
                if task.is_err() {
                    close_child(&seat.member.thread, &id, Control::Close).await?;
                }
                Ok(Spawned { session_id: id, entry: task? })
            };
            reply.send(spawned.await);
            drop(running);
        });
        spawned.await
    }

    async fn adopt(&self, announcement: SubagentSpawn, task: Draft) -> Result<CouncilEntry, Fault> {
        let (Self { member, invocation, .. }, id) = (self, announcement.id.clone());
        member.thread.atomically(|desk| {
            // Under the thread's lock, as a cancel is: either the cancel finds the child, or this finds the cancel.
            if invocation.is_cancelled() {
                return Err(Fault::new(Code::Conflict, "the invocation was cancelled"));
            }
            member.team.0.lock().insert(id.clone(), true);
            desk.note(notes::put(Table::Council, format!("{PREFIX}{id}"), &true));
            Ok(desk.log(Some(invocation.id()), Payload::SubagentSpawn(announcement)))
        })?;
        // Waking it enrols it.
        member.thread.actors()?.wake(&id).await?;
        self.publish(task).await
    }
}
