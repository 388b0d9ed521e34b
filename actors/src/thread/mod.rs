//! A thread while it is awake.
//!
//! Its actor orders the requests from outside and supervises its children. The children write through [`Thread`],
//! which takes one short lock: a message for each token would cost more than all the rest of that token's path.

mod actor;
mod conversation;
mod desk;
mod flight;
mod import;
mod input;
mod invocations;
mod names;
mod requests;
mod resumes;
mod state;
mod steps;
mod wake;
mod writer;

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::Note;
use fascicle_wire::{Batch, Code, Fault, Kind, NewEntry, Payload};
use parking_lot::{Mutex, MutexGuard};
use ractor::{ActorCell, ActorRef};
use tokio_util::sync::CancellationToken;

pub(crate) use self::actor::{Message, Request, Restart, ThreadActor};
pub(crate) use self::conversation::Item;
pub(crate) use self::desk::Desk;
pub(crate) use self::flight::RequestKey;
pub(crate) use self::input::{attachment_bytes, to_input};
use self::invocations::Running;
use self::state::State;
pub(crate) use self::state::{ABORTED, FAILED, Open, Queued};
pub(crate) use self::steps::{AttemptEnd, Steps};
pub(crate) use self::wake::{Checkpoint, Lifetime};
pub use self::wake::{HELD_NOTE, busy_note};
use self::writer::Writer;
use crate::council::Presence;
use crate::journal::now_ms;
use crate::reply::Reply;
use crate::shard::Shard;
use crate::{Definition, Extension, Journal, Options};

/// A thread on its owner. Once its actor has stopped, every write through it fails.
#[derive(Clone)]
pub struct Thread(Arc<Shared>);

struct Shared {
    /// As it was when the thread woke.
    info: ThreadInfo,
    shard: Arc<Shard>,
    actor: ActorRef<Message>,
    core: Mutex<Core>,
    guards: Arc<Guards>,
    extensions: Mutex<Vec<Arc<dyn Extension>>>,
    /// Held while the thread is being closed or deleted.
    finishing: tokio::sync::Mutex<()>,
    stopped: CancellationToken,
}

pub(crate) struct Core {
    state: State,
    writer: Writer,
    running: Vec<Running>,
    phase: Phase,
    lifetime: Option<Lifetime>,
    guards: Arc<Guards>,
    /// What the log's Busy note will say once all that is staged commits.
    is_noted_busy: bool,
    /// Likewise the note that tells its group what it is doing, if it is a member of one.
    presence: Option<Presence>,
    has_flush_alarm: bool,
}

/// How many [`Awake`] guards there are, and how many of them keep the thread busy.
#[derive(Default)]
struct Guards {
    awake: AtomicUsize,
    busy: AtomicUsize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// Extensions are recovering, and no invocation starts.
    Waking,
    Open,
    Closing,
    Closed,
    Deleted,
}

/// Entries and notes that commit together.
#[derive(Clone, Debug, Default)]
pub struct Change {
    pub entries: Vec<NewEntry>,
    pub notes: Vec<Note>,
}

impl From<NewEntry> for Change {
    fn from(entry: NewEntry) -> Self {
        Self { entries: vec![entry], notes: Vec::new() }
    }
}

impl From<Payload> for Change {
    fn from(payload: Payload) -> Self {
        NewEntry::new(payload).into()
    }
}

impl From<Note> for Change {
    fn from(note: Note) -> Self {
        Self { entries: Vec::new(), notes: vec![note] }
    }
}

/// A [`Change`] that was checked and encoded before the lock was taken.
pub(crate) struct Encoded {
    entries: Vec<(NewEntry, Batch)>,
    notes: Vec<Note>,
    ms: u64,
}

/// Keeps a thread from stopping for idleness.
pub struct Awake {
    thread: Thread,
    is_busy: bool,
}

impl Deref for Awake {
    type Target = Thread;

    fn deref(&self) -> &Thread {
        &self.thread
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        // It takes no lock, so that it can be dropped anywhere.
        let Shared { guards, actor, .. } = &*self.thread.0;
        guards.awake.fetch_sub(1, Ordering::AcqRel);
        if self.is_busy && guards.busy.fetch_sub(1, Ordering::AcqRel) == 1 {
            let _ = actor.send_message(Message::Settle);
        }
    }
}

impl Thread {
    pub fn id(&self) -> &str {
        &self.0.info.id
    }

    /// Its `seq`, `updated_ms` and `closed` are those of the moment that the thread woke.
    pub fn info(&self) -> &ThreadInfo {
        &self.0.info
    }

    pub fn shard(&self) -> u16 {
        self.0.shard.id
    }

    /// For reading. Write through [`write`](Self::write).
    pub fn journal(&self) -> &Arc<dyn Journal> {
        &self.0.shard.context.journal
    }

    /// Actors that link to this are killed with the thread, and their exits reach [`Extension::supervise`].
    pub fn supervisor(&self) -> ActorCell {
        self.0.actor.get_cell()
    }

    /// Runs `work` until it ends or the thread's actor stops.
    pub fn spawn_task(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.0.shard.context.runtime.spawn(self.0.stopped.clone().run_until_cancelled_owned(work));
    }

    pub(crate) fn actors(&self) -> Result<crate::Actors, Fault> {
        self.0.shard.context.actors()
    }

    pub fn extension<E: Extension>(&self) -> Option<Arc<E>> {
        self.extensions().into_iter().find_map(|extension| (extension as Arc<dyn Any + Send + Sync>).downcast().ok())
    }

    /// The latest version of the thread's agent.
    pub fn agent(&self) -> Result<Arc<Definition>, Fault> {
        self.resolve(None)
    }

    pub fn keep_awake(&self) -> Awake {
        self.0.guards.awake.fetch_add(1, Ordering::AcqRel);
        Awake { thread: self.clone(), is_busy: false }
    }

    /// Also marks the thread, with its next write, as one that a new owner must wake: see [`Extension::recover`].
    pub fn keep_busy(&self) -> Awake {
        self.0.guards.awake.fetch_add(1, Ordering::AcqRel);
        self.0.guards.busy.fetch_add(1, Ordering::AcqRel);
        Awake { thread: self.clone(), is_busy: true }
    }

    /// Writes outside any invocation, first waiting while the log is behind. It gives the `seq` of the last entry,
    /// which has not committed yet.
    pub async fn write(&self, change: impl Into<Change>) -> Result<u64, Fault> {
        self.write_if(change.into(), None, |_| Ok(())).await
    }

    /// Waits until all that has been written so far has committed.
    pub async fn committed(&self) -> Result<u64, Fault> {
        let (reply, committed) = Reply::channel();
        {
            let mut core = self.lock();
            core.writer.on_commit(reply);
            core.flush();
        }
        committed.await
    }

    pub(crate) async fn write_if(
        &self,
        change: Change,
        invocation: Option<&str>,
        check: impl FnOnce(&State) -> Result<(), Fault>,
    ) -> Result<u64, Fault> {
        let encoded = self.encode(change, invocation)?;
        while self.lock().writer.is_behind() {
            self.committed().await?;
        }
        let mut core = self.lock();
        core.refuse_from(Phase::Closed)?;
        check(&core.state)?;
        let seq = core.stage_encoded(encoded);
        self.settle(&mut core);
        Ok(seq)
    }

    fn encode(&self, change: Change, invocation: Option<&str>) -> Result<Encoded, Fault> {
        let ms = now_ms();
        let encode = |mut entry: NewEntry| {
            let kind = entry.payload.kind();
            if kind.is_ending() || matches!(kind, Kind::ThreadStart | Kind::ThreadEnd | Kind::PathwayStart) {
                return Err(Fault::bad_request(format_args!("only the runtime writes {}", kind.name())));
            }
            entry.invocation_id = invocation.map(str::to_owned);
            let batch = Batch::encode([&entry], ms)?;
            self.check_size(kind.name(), batch.bytes().len())?;
            Ok((entry, batch))
        };
        Ok(Encoded {
            entries: change.entries.into_iter().map(encode).collect::<Result<_, _>>()?,
            notes: change.notes,
            ms,
        })
    }

    pub(crate) fn check_size(&self, what: &str, bytes: usize) -> Result<(), Fault> {
        let limit = self.options().entry_bytes;
        if bytes > limit {
            return Err(Fault::new(
                Code::TooLarge,
                format_args!("{what} is {bytes} bytes, past the entry limit of {limit}"),
            ));
        }
        Ok(())
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Core> {
        self.0.core.lock()
    }

    pub(crate) fn extensions(&self) -> Vec<Arc<dyn Extension>> {
        self.0.extensions.lock().clone()
    }

    fn options(&self) -> &Options {
        &self.0.shard.context.options
    }

    fn resolve(&self, version: Option<&str>) -> Result<Arc<Definition>, Fault> {
        let Some(name) = &self.0.info.agent else {
            return Err(Fault::new(Code::Conflict, "the thread has no agent; append entries to it instead"));
        };
        self.0.shard.context.agents.resolve(name, version)
    }

    /// Submits what is staged, or sees to it that a held delta leaves when its window ends.
    pub(crate) fn settle(&self, core: &mut Core) {
        core.note_busy();
        let Some(window_end) = core.writer.flush_or_hold().filter(|_| !core.has_flush_alarm) else { return };
        core.has_flush_alarm = true;
        let thread = Arc::downgrade(&self.0);
        self.0.shard.alarms.set(window_end, move || {
            if let Some(thread) = thread.upgrade().map(Self) {
                let mut core = thread.lock();
                core.has_flush_alarm = false;
                thread.settle(&mut core);
            }
        });
    }

    /// Cuts the thread off from the log, and from all that would keep it in memory.
    fn abandon(&self) {
        self.0.stopped.cancel();
        let running = {
            let mut core = self.lock();
            core.writer.seal(crate::reply::stopped());
            std::mem::take(&mut core.running)
        };
        // Dropped with no lock held, since that runs code of their own.
        let extensions = std::mem::take(&mut *self.0.extensions.lock());
        drop((running, extensions));
    }
}

impl Core {
    /// Stages an entry of the runtime's own, and gives its `seq`.
    fn stage(&mut self, entry: NewEntry) -> u64 {
        let ms = now_ms();
        let seq = self.writer.push(&entry, ms);
        self.state.apply(seq, ms, entry);
        seq
    }

    fn log(&mut self, invocation: Option<&str>, payload: Payload) -> u64 {
        self.stage(NewEntry { invocation_id: invocation.map(str::to_owned), ..NewEntry::new(payload) })
    }

    fn stage_encoded(&mut self, encoded: Encoded) -> u64 {
        for (entry, batch) in encoded.entries {
            self.writer.push_batch(&batch);
            self.state.apply(self.writer.head(), encoded.ms, entry);
        }
        encoded.notes.into_iter().for_each(|note| self.writer.push_note(note));
        self.writer.head()
    }

    /// Only while no invocation is open.
    fn checkpoint(&mut self) {
        self.writer.push_note(Checkpoint::of(&self.state, self.writer.head(), self.lifetime).to_note());
    }

    fn flush(&mut self) {
        self.note_busy();
        self.writer.flush();
    }

    /// The Busy note commits with the entries that make it true or false.
    fn note_busy(&mut self) {
        let is_kept_busy = self.guards.busy.load(Ordering::Acquire) > 0;
        let is_busy = match self.phase {
            Phase::Waking => self.is_noted_busy || is_kept_busy,
            Phase::Open | Phase::Closing => self.has_work() || is_kept_busy || self.lifetime.is_some(),
            Phase::Closed | Phase::Deleted => false,
        };
        if std::mem::replace(&mut self.is_noted_busy, is_busy) != is_busy {
            self.writer.push_note(busy_note(is_busy));
        }
        self.note_presence();
    }

    /// Whether an invocation runs or is about to.
    fn has_work(&self) -> bool {
        !self.state.open.is_empty() || (!self.state.is_held() && self.state.next().is_some())
    }

    /// Refuses a write if the thread has reached `phase`, or can no longer reach the log.
    fn refuse_from(&self, phase: Phase) -> Result<(), Fault> {
        match self.writer.flight.failure() {
            Some(_) => Err(crate::reply::stopped()),
            None if self.phase == Phase::Deleted => Err(deleted()),
            None if self.phase >= phase => {
                Err(Fault::new(Code::Conflict, "the thread is closed; use another, or delete it to free its name"))
            }
            None => Ok(()),
        }
    }
}

fn deleted() -> Fault {
    Fault::new(Code::Gone, "the thread was deleted")
}
