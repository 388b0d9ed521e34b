//! Who is in a group, and what each is doing.

use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::{Note, Table};
use fascicle_wire::{Code, Fault};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::index;
use super::pages::{CONCURRENT_READS, Reader, check_own_group, or_empty};
use crate::notes::{self, Notes};

const PRESENCE_KEY: &str = "presence";

/// Kept beside the member's own log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Presence {
    pub running: bool,
    pub queued: bool,
    pub held: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberState {
    Running,
    Queued,
    Held,
    #[default]
    Idle,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Participant {
    pub session_id: String,
    /// The thread's name, or else its agent's.
    pub title: String,
    pub state: MemberState,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MembersQuery {
    pub group_id: Option<String>,
    /// List the idle members too.
    pub idle: bool,
}

impl Presence {
    pub fn to_note(self) -> Note {
        if self == Self::default() {
            return notes::remove(Table::State, PRESENCE_KEY);
        }
        notes::put(Table::State, PRESENCE_KEY, &self)
    }

    fn state(self) -> MemberState {
        match self {
            Self { held: true, .. } => MemberState::Held,
            Self { running: true, .. } => MemberState::Running,
            Self { queued: true, .. } => MemberState::Queued,
            _ => MemberState::Idle,
        }
    }
}

impl Participant {
    pub(super) fn of(info: ThreadInfo) -> Self {
        Self { session_id: info.id, title: info.name.or(info.agent).unwrap_or_default(), state: MemberState::Idle }
    }
}

impl Reader<'_> {
    async fn roll_call(self) -> Result<Vec<(Participant, Presence)>, Fault> {
        let ask = |(id, member): (String, Participant)| async move {
            match (Notes { table: Table::State, thread: &id, ..self.notes }).get::<Presence>(PRESENCE_KEY).await {
                Err(fault) if fault.code == Code::Gone => Ok(None),
                presence => Ok(Some((member, or_empty(presence)?.unwrap_or_default()))),
            }
        };
        let roster = or_empty(self.notes.all(index::MEMBERS).await)?;
        let answers: Result<Vec<_>, Fault> =
            stream::iter(roster).map(ask).buffered(CONCURRENT_READS).try_collect().await;
        Ok(answers?.into_iter().flatten().collect())
    }

    pub async fn members(self, query: MembersQuery) -> Result<Vec<Participant>, Fault> {
        check_own_group(query.group_id.as_deref(), self.group)?;
        let all = self.roll_call().await?.into_iter();
        let all = all.map(|(member, presence)| Participant { state: presence.state(), ..member });
        Ok(all.filter(|member| query.idle || member.state != MemberState::Idle).collect())
    }

    /// Those whom `ping: "all"` takes.
    pub async fn working(self) -> Result<Vec<String>, Fault> {
        let all = self.roll_call().await?.into_iter();
        Ok(all
            .filter(|(_, presence)| presence.running || presence.queued)
            .map(|(member, _)| member.session_id)
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn held_shows_before_running_and_running_before_queued() {
        let state = |held, running, queued| Presence { running, queued, held }.state();
        assert_eq!(state(true, true, true), MemberState::Held);
        assert_eq!(state(false, true, true), MemberState::Running);
        assert_eq!(state(false, false, true), MemberState::Queued);
    }
}
