//! Moves a replica's rows to new files, so that the old ones can go with all that was deleted from them.

use std::io;

use super::Machine;
use crate::raft::META;
use crate::store::{Draft, keys};
use crate::throttle::Throttle;

/// Checkpoints wait while the last changes are copied: this many at most, unless they outrun the copy every time.
const LAST_ROWS: usize = 1000;
const MAX_ROUNDS: usize = 8;
/// The room that a copy leaves for the node's writes, in checkpoints.
const SPARE_CHECKPOINTS: u64 = 4;

impl Machine {
    /// Does nothing unless a checkpoint holds a deletion that is not yet erased. It blocks.
    pub fn rewrite(&self) -> io::Result<()> {
        let Some(draft) = self.begin_rewrite()? else { return Ok(()) };
        draft.fill(&mut Throttle::new(&self.storage.health), SPARE_CHECKPOINTS * self.storage.checkpoint_bytes)?;
        self.finish_rewrite(draft)
    }

    pub(crate) fn begin_rewrite(&self) -> io::Result<Option<Draft>> {
        let _saving = self.saving.lock();
        let Some(space) = self.space() else { return Ok(None) };
        // The metadata is small, and what it drops are secrets.
        let is_due = self.group == META || space.get(keys::UNERASED)?.is_some();
        is_due.then(|| Draft::begin(space)).transpose()
    }

    pub(crate) fn finish_rewrite(&self, draft: Draft) -> io::Result<()> {
        let mut rounds = 0;
        let (_saving, old) = loop {
            let saving = self.saving.lock();
            // A snapshot or the replica's removal has replaced the files already.
            let Some(old) = self.space().filter(|space| draft.is_of(space)) else { return Ok(()) };
            let changes = draft.take_changes();
            rounds += 1;
            let held = (changes.len() <= LAST_ROWS || rounds == MAX_ROUNDS).then_some(saving);
            draft.catch_up(changes)?;
            if let Some(saving) = held {
                break (saving, old);
            }
        };
        let new = draft.finish()?;
        self.state.lock().rows.space = Some(new);
        old.retire();
        Ok(())
    }
}
