//! Rebuilding a thread's state from its log, reading no more than its context and its queues need.

use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::{Note, Read, Table};
use fascicle_wire::payload::ThreadSettings;
use fascicle_wire::{Fault, Filter, Kind, Record};
use serde::{Deserialize, Serialize};

use super::state::State;
use crate::Journal;
use crate::billing::Tally;

const NOTE_KEY: &str = "thread";
const PAGE_ENTRIES: u32 = 1000;
const PAGE_BYTES: u32 = 1 << 20;

/// What a replay from `origin` would miss. It is written with each ending, when no invocation is open.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Checkpoint {
    /// The last entry that the other fields cover.
    through: u64,
    origin: u64,
    settings: ThreadSettings,
    billing: Tally,
    last_error: Option<String>,
    lifetime: Option<Lifetime>,
}

/// When a thread closes by itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Lifetime {
    pub ephemeral: bool,
    pub idle_s: u32,
    /// Its creator chose `idle_s`.
    pub is_limit: bool,
}

impl Checkpoint {
    pub fn new(lifetime: Lifetime) -> Self {
        Self { lifetime: Some(lifetime), ..Self::default() }
    }

    pub(super) fn of(state: &State, through: u64, lifetime: Option<Lifetime>) -> Self {
        Self {
            through,
            origin: state.origin().unwrap_or(through + 1),
            settings: state.settings.clone(),
            billing: state.billing,
            last_error: state.last_error.clone(),
            lifetime,
        }
    }

    pub fn to_note(&self) -> Note {
        let value = serde_json::to_vec(self).expect("it is plain data");
        Note { table: Table::State, key: NOTE_KEY.into(), value: Some(value.into()) }
    }
}

/// Tells the shard's next owner to wake this thread, or no longer to.
pub fn busy_note(is_busy: bool) -> Note {
    Note { table: Table::Busy, key: NOTE_KEY.into(), value: is_busy.then(Default::default) }
}

/// The key of the note in [`Table::State`] that is present while a thread is held, so that a list need not wake it.
pub const HELD_NOTE: &str = "held";

pub(super) fn held_note(is_held: bool) -> Note {
    Note { table: Table::State, key: HELD_NOTE.into(), value: is_held.then(Default::default) }
}

pub(super) struct Stored {
    pub info: ThreadInfo,
    pub state: State,
    pub lifetime: Option<Lifetime>,
    pub was_busy: bool,
}

pub(super) async fn load(journal: &dyn Journal, id: &str) -> Result<Stored, Fault> {
    let (info, checkpoint, busy) = tokio::try_join!(
        journal.thread(id),
        journal.note(Table::State, id, NOTE_KEY),
        journal.note(Table::Busy, id, NOTE_KEY)
    )?;
    let checkpoint: Checkpoint = match checkpoint {
        Some(note) => serde_json::from_slice(&note).map_err(|error| Fault::internal(error).within("the checkpoint"))?,
        None => Checkpoint::default(),
    };
    let Checkpoint { through, origin, settings, billing, last_error, lifetime } = checkpoint;
    let mut state = State { settings, billing, last_error, ..State::default() };
    if info.agent.is_some() {
        // `thread:start` tells the state nothing.
        replay(journal, &info, origin.saturating_sub(1).max(1), true, |seq, record| {
            if changes_state(record.kind()) {
                state.apply(seq, record.ms(), record.to_new_entry()?);
            }
            if seq <= through {
                state.billing = billing;
            }
            Ok(())
        })
        .await?;
    }
    for open in &mut state.open {
        open.turn.calls.iter_mut().for_each(|call| call.lost = call.started.is_some());
        let Some(attempt) = &mut open.turn.attempt else { continue };
        // The only deltas that are ever read back: they are billed, discarded, or kept as a cancelled answer.
        replay(journal, &info, attempt.seq, false, |_, record| {
            if let Some(text) = record.delta()?
                && record.invocation_bytes() == open.start.invocation_id.as_bytes()
            {
                let is_thinking = record.kind() == Some(Kind::ThinkingDelta);
                if is_thinking { &mut attempt.thinking } else { &mut attempt.text }.push_str(text);
            }
            Ok(())
        })
        .await?;
    }
    Ok(Stored { info, state, lifetime, was_busy: busy.is_some() })
}

/// Output can be most of a thread's bytes, so it is not decoded.
fn changes_state(kind: Option<Kind>) -> bool {
    use Kind::*;
    kind.is_some_and(|kind| {
        !matches!(kind, CapsuleStdout | CapsuleStderr | ProcStdout | ProcStderr | ModelRaw | ToolUpdate | SubagentEntry)
    })
}

async fn replay(
    journal: &dyn Journal,
    info: &ThreadInfo,
    mut after: u64,
    without_deltas: bool,
    mut each: impl FnMut(u64, Record<'_>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    while after < info.seq {
        let filter = Filter { without_deltas, ..Filter::default() };
        let read = Read { thread: info.id.clone(), after, filter, max_entries: PAGE_ENTRIES, max_bytes: PAGE_BYTES };
        let slice = journal.read(read).await?;
        for (seq, record) in slice.runs.iter().flat_map(|run| run.iter()) {
            each(seq, record).map_err(|fault| Fault::internal(fault).within(format_args!("entry {seq}")))?;
        }
        after = slice.through;
    }
    Ok(())
}
