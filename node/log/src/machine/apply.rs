//! Applies committed entries. The result depends on nothing but the log, and a refused write changes nothing.

use std::io;
use std::ops::ControlFlow;

use bytes::Bytes;
use fascicle_wire::journal::{Action, Table, ThreadSpec, Written};
use fascicle_wire::{Batch, Code, Fault};
use openraft::EntryPayload;

use super::receipts::{Key, Producers};
use super::thread::{Thread, gone, name_key, refuse};
use super::{Machine, State, Stop};
use crate::MetaChange;
use crate::health::damage;
use crate::propose::encoding::{Decoder, Operation, Proposal, ReceiptRef, WriteRef};
use crate::raft::{Entry, META, Outcomes, SnapshotMeta, StoredMembership, group_name};
use crate::storage::Storage;
use crate::store::{Rows, Wanted, keys, scan};

/// What a Raft entry costs beside its bytes: its place in memory, and its turn in a replay.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// What the writes of one proposal have in common.
struct Context<'a> {
    storage: &'a Storage,
    proposal: &'a Bytes,
    index: u64,
    epoch: u64,
    /// The leader's clock.
    ms: u64,
    now_ms: u64,
}

impl Machine {
    pub fn apply(&self, Entry { log_id, payload }: Entry) -> io::Result<Outcomes> {
        let mut state = self.state.lock();
        let mut outcomes = Outcomes::default();
        match payload {
            EntryPayload::Blank => {}
            EntryPayload::Normal(command) => {
                state.rows.unsaved_bytes += command.0.len();
                outcomes = self.apply_proposal(&mut state, log_id.index, &command.0)?;
            }
            EntryPayload::Membership(membership) => {
                state.position.raft.last_membership = StoredMembership::new(Some(log_id), membership);
                self.note_voters(&state.position.raft);
            }
        }
        state.position.raft.last_log_id = Some(log_id);
        let added_bytes = (std::mem::take(&mut state.rows.unsaved_bytes) + ENTRY_OVERHEAD_BYTES) as u64;
        state.charged_bytes += added_bytes;
        self.storage.add_unsaved(added_bytes);
        self.progress.send_replace(log_id.index + 1);
        Ok(outcomes)
    }

    fn apply_proposal(&self, state: &mut State, index: u64, proposal: &Bytes) -> io::Result<Outcomes> {
        let malformed = || damage(format_args!("Raft entry {index} of {} is malformed", group_name(self.group)));
        match Proposal::parse(proposal).ok_or_else(malformed)? {
            Proposal::Claim => {
                state.position.epoch = index;
                // Whoever staged these will never finish.
                state.rows.remove_all(keys::within(keys::STAGED))?;
                Ok(Outcomes::default())
            }
            Proposal::Writes { ms, writes } => {
                state.position.now_ms = state.position.now_ms.max(ms);
                let (epoch, now_ms) = (state.position.epoch, state.position.now_ms);
                let context = Context { storage: &self.storage, proposal, index, epoch, ms, now_ms };
                state.apply_writes(&context, writes)?.ok_or_else(malformed)
            }
            Proposal::Part { id, number, count, piece } => {
                state.rows.set(keys::staged(id, number), Some(proposal.slice_ref(piece)));
                if number != count.wrapping_sub(1) {
                    return Ok(Outcomes::default());
                }
                let whole = assemble(&mut state.rows, id, count)?;
                whole.map_or_else(|| Ok(Outcomes::default()), |whole| self.apply_proposal(state, index, &whole))
            }
        }
    }

    /// Makes this node's copy of the metadata that of the rows.
    pub(super) fn load_meta(&self, raft: &SnapshotMeta) -> io::Result<()> {
        if self.group == META {
            let mut stored = std::collections::BTreeMap::new();
            self.scan(keys::within(keys::META), Wanted::Values, |key, value| {
                stored.insert(String::from_utf8_lossy(&key[keys::META.len()..]).into_owned(), value);
                Ok(ControlFlow::Continue(()))
            })?;
            self.storage.meta.change(raft.last_log_id.map_or(0, |last| last.index), |values| *values = stored);
            self.note_voters(raft);
        }
        Ok(())
    }

    fn note_voters(&self, raft: &SnapshotMeta) {
        if self.group == META {
            self.storage.meta.set_other_voters(raft.last_membership.voter_ids().count() > 1);
        }
    }
}

/// Takes the staged parts out. They make a whole unless a claim came between them.
fn assemble(rows: &mut Rows, id: u64, count: u32) -> io::Result<Option<Bytes>> {
    let (range, mut parts) = (keys::staged(id, 0)..keys::staged(id, count), Vec::new());
    scan(
        |range| rows.view(range),
        range.clone(),
        Wanted::Values,
        |_, part| {
            parts.push(part);
            Ok(ControlFlow::Continue(()))
        },
    )?;
    rows.remove_all(range)?;
    Ok((parts.len() == count as usize).then(|| parts.concat().into()))
}

impl State {
    /// `None` if the proposal is malformed.
    fn apply_writes(&mut self, context: &Context<'_>, mut writes: Decoder<'_>) -> io::Result<Option<Outcomes>> {
        let mut outcomes = Vec::with_capacity((context.proposal.len() / 80).min(4096));
        while !writes.is_finished() {
            let outcome = match writes.next_operation() {
                Some(Operation::Thread(write)) => self.apply_write(context, write),
                Some(Operation::Meta(changes)) => self.apply_meta(context, changes),
                None => return Ok(None),
            };
            outcomes.push(match outcome {
                Ok(written) => Ok(written),
                Err(Stop::Refused(fault)) => Err(fault),
                Err(Stop::Storage(error)) => return Err(error),
            });
        }
        Ok(Some(Outcomes { writes: outcomes }))
    }

    #[inline]
    fn apply_write(&mut self, context: &Context<'_>, write: &WriteRef<'_>) -> Result<Written, Stop> {
        let id = write.thread;
        if write.fence.is_some_and(|fence| fence.epoch != context.epoch) {
            return Err(refuse(Code::NotOwner, id, "has another owner now").into());
        }
        if let (None, Some((_, receipt))) = (write.fence, write.receipts.first())
            && let Some(earlier) = self.recall(context, write, receipt)?
        {
            return Ok(earlier);
        }
        match &write.action {
            Action::Create(spec) => self.create(context, write, spec),
            Action::Delete => self.delete(context, write),
            Action::Append | Action::Close => self.threads.with(id, &mut self.rows, |thread, rows| {
                check_head(thread, write)?;
                let adds_entries = write.count > 0;
                match (&write.action, write.fence) {
                    (Action::Close, None) if thread.closed => Ok(Written { seq: thread.head, ..Written::default() }),
                    _ if thread.closed && adds_entries => Err(refuse(Code::Conflict, id, "is closed").into()),
                    (Action::Append, None) if thread.has_actor && adds_entries => {
                        Err(refuse(Code::Conflict, id, "takes entries only through its actor").into())
                    }
                    _ => commit(context, write, thread, rows, &mut self.producers),
                }
            }),
        }
    }

    #[inline]
    fn recall(
        &mut self,
        context: &Context<'_>,
        write: &WriteRef<'_>,
        receipt: &ReceiptRef<'_>,
    ) -> Result<Option<Written>, Stop> {
        match *receipt {
            ReceiptRef::Producer { producer, id, follows, floor } => {
                Ok(self.producers.window(producer, context.now_ms, &mut self.rows)?.recall(id, follows, floor)?)
            }
            ReceiptRef::Key { key, hash, .. } => {
                key_of(write, key, hash).recall(context.now_ms, |key| self.rows.get(key))
            }
        }
    }

    fn create(&mut self, context: &Context<'_>, write: &WriteRef<'_>, spec: &ThreadSpec) -> Result<Written, Stop> {
        let (id, name) = (write.thread, name_key(spec));
        if let Some(name) = &name
            && let Some(holder) = self.rows.get(name)?
        {
            let seq = self.threads.with(&holder, &mut self.rows, |thread, _| Ok(thread.head))?;
            return Ok(Written { seq, existing: Some(String::from_utf8_lossy(&holder).into_owned()), repeated: None });
        }
        match self.threads.with(id, &mut self.rows, |_, _| Ok(())) {
            Ok(()) => return Err(refuse(Code::Conflict, id, "already exists").into()),
            Err(Stop::Refused(Fault { code: Code::NotFound, .. })) => {}
            Err(stop) => return Err(stop),
        }
        if let Some(name) = name {
            self.rows.put(name, id.to_vec());
        }
        let thread = self.threads.insert(id, Thread::new(spec.clone(), context.ms), &mut self.rows);
        let written = commit(context, write, thread, &mut self.rows, &mut self.producers)?;
        // Listing goes by rows.
        thread.save_row(id, &mut self.rows);
        Ok(written)
    }

    fn delete(&mut self, context: &Context<'_>, write: &WriteRef<'_>) -> Result<Written, Stop> {
        let id = write.thread;
        let seq = self.threads.with(id, &mut self.rows, |thread, rows| {
            check_head(thread, write)?;
            rows.remove_all(keys::within(&keys::history(id)))?;
            for table in Table::ALL {
                rows.remove_all(keys::within(&keys::note(table as u8, id, b"")))?;
            }
            thread.name_key().into_iter().chain([keys::thread(id)]).for_each(|key| rows.set(key, None));
            rows.put(keys::deleted(id), Vec::new());
            rows.put(keys::UNERASED.to_vec(), Vec::new());
            record_receipts(context, write, thread.head, thread.head, rows, &mut self.producers)?;
            if let Some(tail) = thread.tail(id, &context.storage.tails) {
                tail.fail(gone(id));
            }
            Ok(thread.head)
        })?;
        self.threads.remove(id);
        Ok(Written { seq, ..Written::default() })
    }

    fn apply_meta(&mut self, context: &Context<'_>, changes: Vec<MetaChange>) -> Result<Written, Stop> {
        let meta = &context.storage.meta;
        let is_stale =
            |change: &&MetaChange| change.expect.as_ref().is_some_and(|value| *value != meta.get(&change.key));
        if let Some(MetaChange { key, .. }) = changes.iter().find(is_stale) {
            return Err(Fault::new(Code::Conflict, format_args!("{key:?} changed meanwhile")).into());
        }
        meta.change(context.index, |values| {
            for MetaChange { key, value, .. } in changes {
                self.rows.set(keys::meta(&key), value.clone());
                match value {
                    Some(value) => values.insert(key, value),
                    None => values.remove(&key),
                };
            }
        });
        Ok(Written { seq: context.index, ..Written::default() })
    }
}

#[inline]
fn check_head(thread: &Thread, write: &WriteRef<'_>) -> Result<(), Fault> {
    match write.fence {
        Some(fence) if fence.head != thread.head => {
            Err(refuse(Code::Conflict, write.thread, format_args!("is at seq {}, not {}", thread.head, fence.head)))
        }
        _ => Ok(()),
    }
}

/// Stores a write that has passed its checks, and shows it.
#[inline]
fn commit(
    context: &Context<'_>,
    write: &WriteRef<'_>,
    thread: &mut Thread,
    rows: &mut Rows,
    producers: &mut Producers,
) -> Result<Written, Stop> {
    let (id, before, closes) = (write.thread, thread.head, matches!(write.action, Action::Close));
    thread.open.append(id, before, write.records, write.count, rows);
    thread.head += u64::from(write.count);
    (thread.closed, thread.dirty) = (thread.closed || closes, true);
    if write.count > 0 {
        thread.updated_ms = context.ms;
    }
    for note in &write.notes {
        rows.set(keys::note(note.table, id, note.key), note.value.map(Bytes::copy_from_slice));
    }
    record_receipts(context, write, before, thread.head, rows, producers)?;
    // Readers of history wait for the machine's lock, so none that this wakes can miss the entries there.
    if let Some(tail) = thread.tail(id, &context.storage.tails) {
        if write.count > 0 {
            tail.publish(before + 1, &Batch::from_parts(context.proposal.slice_ref(write.records), write.count));
        }
        if closes {
            tail.advance(thread.head, true);
        }
    }
    Ok(Written { seq: thread.head, existing: None, repeated: None })
}

#[inline]
fn record_receipts(
    context: &Context<'_>,
    write: &WriteRef<'_>,
    before: u64,
    head: u64,
    rows: &mut Rows,
    producers: &mut Producers,
) -> io::Result<()> {
    for &(entries, receipt) in &write.receipts {
        let seq = if write.fence.is_some() { head.min(before + u64::from(entries)) } else { head };
        match receipt {
            ReceiptRef::Producer { producer, id, floor, .. } => {
                producers.window(producer, context.now_ms, rows)?.record(id, floor, seq, context.now_ms);
            }
            ReceiptRef::Key { key, hash, answer } => {
                let created = matches!(write.action, Action::Create(_)).then_some(write.thread);
                key_of(write, key, hash).record(context.now_ms, seq, created, answer, rows);
            }
        }
    }
    Ok(())
}

fn key_of<'a>(write: &WriteRef<'a>, key: &'a [u8], hash: u128) -> Key<'a> {
    Key { thread: if matches!(write.action, Action::Create(_)) { b"" } else { write.thread }, key, hash }
}
