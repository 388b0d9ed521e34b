//! Counts how often an invocation has been resumed, so that one which takes its node down is not resumed for ever.
//!
//! Nothing tells which invocation was to blame, or a crash from a failover. So the count starts again whenever an
//! invocation shows that it can run, and leaves out one that only waits for a person.

use std::time::Duration;

use fascicle_wire::Fault;
use fascicle_wire::journal::Table;
use serde::{Deserialize, Serialize};

use super::Thread;
use crate::{Ending, Invocation, notes};

const NOTE_KEY: &str = "resumes";
const MAX_RESUMES: u32 = 8;
/// An invocation that has run for this long since it was resumed is in no loop of crashes.
const PROVEN_AFTER: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
struct Resumes {
    invocation: String,
    /// Its turn when it was last resumed.
    turn: u32,
    count: u32,
}

impl Thread {
    /// Commits the count before the open invocation runs again. Gives its ending instead, once the tries are used up.
    pub(super) async fn count_resume(&self) -> Result<Option<Ending>, Fault> {
        let open = self.lock().state.open.first().map(|open| (open.start.invocation_id.clone(), open.turn.number));
        let Some((invocation, turn)) = open else { return Ok(None) };
        // Recovery has cancelled the escalations that died with their commands.
        self.committed().await?;
        let (last, escalations) = tokio::try_join!(
            self.notes(Table::State).get::<Resumes>(NOTE_KEY),
            self.journal().notes(Table::Escalation, self.id(), None, 1)
        )?;
        if !escalations.is_empty() {
            return Ok(None);
        }
        // A tool that takes the node down is given up, and asked for again in the very next turn. So only a turn that
        // both began and ended in between is progress.
        let is_stuck = |last: &Resumes| last.invocation == invocation && turn <= last.turn + 1;
        let count = last.filter(is_stuck).map_or(0, |last| last.count);
        if count >= MAX_RESUMES {
            return Ok(Some(Ending::failed(format_args!(
                "the invocation was resumed {MAX_RESUMES} times in a row and its node stopped each time, so it is given up: \
                 it may be what stops the node. See the node's log"
            ))));
        }
        self.write(notes::put(Table::State, NOTE_KEY, &Resumes { invocation, turn, count: count + 1 })).await?;
        self.committed().await.map(|_| None)
    }

    /// Drops the count once the resumed invocation has ended, or has run for a good while.
    pub(super) fn forget_resumes_of(&self, invocation: Invocation) {
        let thread = self.clone();
        self.spawn_task(async move {
            let _ = tokio::time::timeout(PROVEN_AFTER, invocation.cancelled()).await;
            // It fails only if the thread has lost its log.
            let _ = thread.write(notes::remove(Table::State, NOTE_KEY)).await;
        });
    }
}
