//! The Shard actor: it wakes threads, bounds their mailboxes, and rebuilds those that crash.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use dashmap::{DashMap, DashSet};
use fascicle_wire::journal::Table;
use fascicle_wire::{Code, Fault};
use ractor::{Actor, ActorCell, ActorId, ActorProcessingErr, ActorRef, ActorRuntime, SupervisionEvent};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::alarms::Alarms;
use crate::runtime::Context;
use crate::thread::{Message, Request, Restart, ThreadActor};

/// What a request weighs beside its content, which bounds their number.
const REQUEST_BYTES: usize = 512;
const SCAN_PAGE: usize = 1000;
const SCAN_RETRY: Duration = Duration::from_millis(100);
/// A thread that lived this long has not been crashing in a loop.
const STABLE_AFTER: Duration = Duration::from_secs(60);

/// A shard that this node owns at one epoch.
pub(crate) struct Shard {
    pub id: u16,
    pub epoch: u64,
    pub context: Arc<Context>,
    pub alarms: Alarms,
    pub lost: CancellationToken,
    actor: ActorCell,
    threads: DashMap<String, Mailbox>,
    children: DashMap<ActorId, Child>,
    /// Stopped threads that an alarm will wake.
    due: DashSet<String>,
}

struct Child {
    thread: String,
    restart: Restart,
    started: Instant,
}

struct Mailbox {
    actor: ActorRef<Message>,
    /// The bytes of the requests that have no answer yet.
    load: Arc<AtomicUsize>,
}

/// A request's share of its thread's mailbox, until it is answered.
pub(crate) struct Permit {
    load: Arc<AtomicUsize>,
    bytes: usize,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.load.fetch_sub(self.bytes, Ordering::AcqRel);
    }
}

impl Shard {
    pub fn start(id: u16, epoch: u64, context: Arc<Context>) -> Arc<Self> {
        let shard = Arc::new_cyclic(|shard| {
            let (actor, _) =
                ActorRuntime::spawn_instant(None, ShardActor, shard.clone()).expect("it has no name to clash");
            Self {
                id,
                epoch,
                context,
                alarms: Alarms::default(),
                lost: CancellationToken::new(),
                actor: actor.get_cell(),
                threads: DashMap::new(),
                children: DashMap::new(),
                due: DashSet::new(),
            }
        });
        let timer = shard.clone();
        tokio::spawn(async move { timer.lost.run_until_cancelled(timer.alarms.run()).await });
        let scanner = shard.clone();
        tokio::spawn(async move { scanner.lost.run_until_cancelled(scanner.wake_busy_threads()).await });
        shard
    }

    /// Kills every actor of the shard. They write nothing more: the next owner takes up their work.
    pub fn stop(&self) {
        self.lost.cancel();
        self.actor.kill();
    }

    pub fn awake_threads(&self) -> usize {
        self.threads.len()
    }

    async fn wake_busy_threads(self: &Arc<Self>) {
        let mut last: Option<(String, String)> = None;
        loop {
            let after = last.as_ref().map(|(thread, key)| (thread.as_str(), key.as_str()));
            match self.context.journal.scan_notes(self.id, Table::Busy, after, SCAN_PAGE).await {
                Ok(notes) if notes.is_empty() => return,
                Ok(notes) => {
                    for (thread, key, _) in notes {
                        self.wake(&thread);
                        last = Some((thread, key));
                    }
                }
                Err(fault) => {
                    tracing::debug!(shard = self.id, %fault, "cannot list the busy threads yet");
                    sleep(SCAN_RETRY).await;
                }
            }
        }
    }

    fn wake(self: &Arc<Self>, thread: &str) {
        self.post(thread, Request::Wake);
    }

    /// Wakes a stopped thread at `at`, or sooner if it already has an alarm.
    pub fn wake_at(self: &Arc<Self>, thread: &str, at: Instant) {
        if self.due.insert(thread.to_owned()) {
            let (shard, thread) = (Arc::downgrade(self), thread.to_owned());
            self.alarms.set(at, move || {
                if let Some(shard) = shard.upgrade() {
                    shard.due.remove(&thread);
                    shard.wake(&thread);
                }
            });
        }
    }

    /// Delivers a request, waking the thread if it is stopped. It never blocks, and keeps the order of calls.
    pub fn post(self: &Arc<Self>, thread: &str, request: Request) {
        // The map's lock is held while posting, so that the thread cannot retire in between.
        let limit = self.context.options.mailbox_bytes;
        let refused = match self.threads.get(thread) {
            Some(mailbox) => mailbox.post(request, limit),
            None => {
                let entry = self.threads.entry(thread.to_owned());
                entry.or_insert_with(|| self.spawn(thread, Restart::default())).post(request, limit)
            }
        };
        if let Some((request, fault)) = refused {
            request.refuse(fault);
        }
    }

    fn spawn(self: &Arc<Self>, thread: &str, restart: Restart) -> Mailbox {
        let _runtime = self.context.runtime.enter();
        let actor = ThreadActor { shard: self.clone(), id: thread.to_owned(), restart: restart.clone() };
        let (actor, _) =
            ActorRuntime::spawn_linked_instant(None, actor, (), self.actor.clone()).expect("it has no name to clash");
        self.children.insert(actor.get_id(), Child { thread: thread.to_owned(), restart, started: Instant::now() });
        Mailbox { actor, load: Arc::default() }
    }

    /// Forgets a thread's actor, unless it has a request to answer. The next request wakes a new one.
    pub fn retire(&self, thread: &str) -> bool {
        self.threads.remove_if(thread, |_, mailbox| mailbox.load.load(Ordering::Acquire) == 0).is_some()
    }

    /// Replaces the actor, if it stopped without retiring.
    fn bury(self: &Arc<Self>, actor: ActorId, error: ActorProcessingErr) {
        let Some((_, child)) = self.children.remove(&actor) else { return };
        let mailbox = self.threads.get_mut(&child.thread).filter(|mailbox| mailbox.actor.get_id() == actor);
        let Some(mut mailbox) = mailbox.filter(|_| !self.lost.is_cancelled()) else { return };
        let before = if child.started.elapsed() < STABLE_AFTER { child.restart } else { Restart::default() };
        let restart = before.after(&error);
        tracing::warn!(thread = child.thread, %error, "rebuilding the thread from its log");
        *mailbox = self.spawn(&child.thread, restart);
        mailbox.post(Request::Wake, usize::MAX);
    }
}

impl Mailbox {
    /// Gives back a request that it does not take, to be refused once no lock is held.
    fn post(&self, request: Request, limit_bytes: usize) -> Option<(Request, Fault)> {
        // One request may pass the limit, so that none is too large for an empty mailbox.
        let limit_bytes = if request.is_urgent() { limit_bytes.saturating_mul(2) } else { limit_bytes };
        if self.load.load(Ordering::Acquire) >= limit_bytes {
            return Some((request, Fault::new(Code::Busy, "the thread has too many requests waiting; try again")));
        }
        let bytes = REQUEST_BYTES + request.bytes();
        self.load.fetch_add(bytes, Ordering::AcqRel);
        match self.actor.send_message(Message::Request(request, Permit { load: self.load.clone(), bytes })) {
            Err(ractor::MessagingErr::SendErr(Message::Request(request, _))) => {
                Some((request, crate::reply::stopped()))
            }
            _ => None,
        }
    }
}

struct ShardActor;

impl Actor for ShardActor {
    type Msg = ();
    type State = Weak<Shard>;
    type Arguments = Weak<Shard>;

    async fn pre_start(&self, _: ActorRef<()>, shard: Weak<Shard>) -> Result<Weak<Shard>, ActorProcessingErr> {
        Ok(shard)
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<()>,
        event: SupervisionEvent,
        shard: &mut Weak<Shard>,
    ) -> Result<(), ActorProcessingErr> {
        match (event, shard.upgrade()) {
            (SupervisionEvent::ActorFailed(actor, error), Some(shard)) => shard.bury(actor.get_id(), error),
            (SupervisionEvent::ActorTerminated(actor, ..), Some(shard)) => shard.bury(actor.get_id(), "killed".into()),
            _ => {}
        }
        Ok(())
    }
}
