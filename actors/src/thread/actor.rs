//! The Thread actor: waking, ordering requests, supervising, and stopping when idle.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fascicle_wire::journal::{RequestId, Write};
use fascicle_wire::payload::EndReason;
use fascicle_wire::{Batch, Code, Fault};
use parking_lot::Mutex;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::time::{Instant, sleep};

use super::requests::Finish;
use super::writer::Writer;
use super::{Awake, Core, Phase, Shared, Thread, input, wake};
use crate::journal::now_ms;
use crate::reply::Reply;
use crate::shard::{Permit, Shard};
use crate::subagent::Family;
use crate::{Control, Outcome, council};

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const CRASHES_BEFORE_PARKING: u32 = 5;
const CRASHES_BEFORE_CLOSING: u32 = 8;

pub(crate) enum Message {
    Request(Request, Permit),
    WriteFailed(Fault),
    /// The Busy note may have become untrue.
    Settle,
    /// Time to see whether the thread has been idle for long enough to stop, or to close.
    Review,
}

pub(crate) enum Request {
    /// Take up whatever work the log shows.
    Wake,
    Append(Batch, Option<RequestId>, Reply<u64>),
    Control(Box<Control>, Option<RequestId>, Reply<Outcome>),
    Hold(Reply<Awake>),
}

impl Request {
    pub fn refuse(self, fault: Fault) {
        match self {
            Self::Wake => {}
            Self::Append(.., reply) => reply.send(Err(fault)),
            Self::Control(.., reply) => reply.send(Err(fault)),
            Self::Hold(reply) => reply.send(Err(fault)),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Append(batch, ..) => batch.bytes().len(),
            Self::Control(control, ..) => input::control_bytes(control),
            Self::Wake | Self::Hold(_) => 0,
        }
    }

    /// Whether it gets through a full mailbox: it is how an overloaded thread is stopped.
    pub fn is_urgent(&self) -> bool {
        matches!(self, Self::Control(control, ..) if matches!(**control, Control::Cancel(_) | Control::Close | Control::Delete))
    }
}

/// What a new actor knows of those that failed before it.
#[derive(Clone, Default)]
pub(crate) struct Restart {
    failures: u32,
    /// The failures that were not a lost quorum or the like, and so may come back each time.
    crashes: u32,
    cause: String,
}

impl Restart {
    pub fn after(self, error: &ActorProcessingErr) -> Self {
        let passes = error.downcast_ref::<Fault>().is_some_and(|fault| fault.code.is_transient());
        Self { failures: self.failures + 1, crashes: self.crashes + u32::from(!passes), cause: error.to_string() }
    }

    fn backoff(&self) -> Option<Duration> {
        let doublings = self.failures.checked_sub(1)?;
        Some(FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(doublings)).min(MAX_BACKOFF))
    }
}

pub(crate) struct ThreadActor {
    pub shard: Arc<Shard>,
    pub id: String,
    pub restart: Restart,
}

pub(crate) struct ActorState {
    /// `None` until a request has loaded it. A thread that was not found is looked for again by the next request.
    thread: Option<Thread>,
    waiting_for_idle: Vec<Reply<Outcome>>,
    last_active: Instant,
}

// A kill or a panic skips `post_stop`.
impl Drop for ActorState {
    fn drop(&mut self) {
        if let Some(thread) = &self.thread {
            thread.abandon();
        }
    }
}

impl Actor for ThreadActor {
    type Msg = Message;
    type State = ActorState;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Message>, (): ()) -> Result<ActorState, ActorProcessingErr> {
        Ok(ActorState { thread: None, waiting_for_idle: Vec::new(), last_active: Instant::now() })
    }

    async fn post_start(&self, myself: ActorRef<Message>, _: &mut ActorState) -> Result<(), ActorProcessingErr> {
        if let Some(backoff) = self.restart.backoff() {
            sleep(backoff).await;
        }
        self.review_in(&myself, self.shard.context.options.idle_after.min(Duration::from_secs(1)));
        Ok(())
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut ActorState,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::WriteFailed(fault) => return Err(fault.into()),
            Message::Settle => state.thread.iter().for_each(|thread| thread.settle(&mut thread.lock())),
            Message::Review => self.review(&myself, state).await,
            Message::Request(request, permit) => {
                state.last_active = Instant::now();
                self.serve(&myself, state, request, permit).await?;
                state.tell_if_idle();
            }
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Message>,
        event: SupervisionEvent,
        state: &mut ActorState,
    ) -> Result<(), ActorProcessingErr> {
        state.last_active = Instant::now();
        if let Some(thread) = &state.thread
            && !thread.supervise_pathway(&event)
        {
            thread.extensions().iter().for_each(|extension| extension.supervise(&event));
        }
        state.tell_if_idle();
        Ok(())
    }
}

impl ActorState {
    fn tell_if_idle(&mut self) {
        let Some(thread) = self.thread.as_ref().filter(|_| !self.waiting_for_idle.is_empty()) else { return };
        let mut core = thread.lock();
        if !core.has_work() {
            for reply in self.waiting_for_idle.drain(..) {
                core.writer.on_commit(reply.map(|seq| Outcome::Done { seq }));
            }
            core.flush();
        }
    }
}

impl ThreadActor {
    async fn serve(
        &self,
        myself: &ActorRef<Message>,
        state: &mut ActorState,
        request: Request,
        permit: Permit,
    ) -> Result<(), Fault> {
        let is_wake = matches!(request, Request::Wake);
        if state.thread.is_none() {
            if is_wake && self.restart.crashes > CRASHES_BEFORE_CLOSING {
                tracing::error!(thread = self.id, cause = self.restart.cause, "the thread cannot even be closed");
                return Ok(());
            }
            if let Err(fault) = self.load(myself, state).await {
                request.refuse(fault.clone());
                // Work that nobody is waiting for must not be left until somebody asks.
                let must_retry =
                    state.thread.is_some() || (is_wake && !matches!(fault.code, Code::NotFound | Code::Gone));
                return if must_retry { Err(fault) } else { Ok(()) };
            }
        }
        let thread = state.thread.as_ref().expect("it was just loaded");
        if thread.lock().phase == Phase::Deleted {
            request.refuse(super::deleted());
            return Ok(());
        }
        match request {
            Request::Wake => {}
            Request::Hold(reply) => reply.send(Ok(thread.keep_awake())),
            Request::Append(batch, id, reply) => thread.append(batch, id, holding(permit, reply)).await,
            Request::Control(control, _, reply) if matches!(*control, Control::WaitIdle) => {
                state.waiting_for_idle.push(holding(permit, reply));
            }
            Request::Control(control, id, reply) => thread.control(*control, id, holding(permit, reply)).await,
        }
        Ok(())
    }

    async fn load(&self, myself: &ActorRef<Message>, state: &mut ActorState) -> Result<(), Fault> {
        let journal = &*self.shard.context.journal;
        if self.restart.failures > 0 {
            // The failed actor's writes may still be on their way. Once this one is answered, so are they.
            let barrier = journal.write(Write { thread: self.id.clone(), ..Write::default() }).await;
            barrier.err().filter(|fault| fault.code.is_transient()).map_or(Ok(()), Err)?;
        }
        let wake::Stored { info, state: stored, lifetime, was_busy } = wake::load(journal, &self.id).await?;
        let window = Duration::from_millis(info.coalesce_ms.into());
        let core = Core {
            presence: council::group_of(&info).filter(|_| !info.closed).map(|_| stored.presence()),
            state: stored,
            writer: Writer::new(self.id.clone(), info.seq, window, self.shard.clone(), myself.clone()),
            running: Vec::new(),
            phase: if info.closed { Phase::Closed } else { Phase::Waking },
            lifetime: lifetime.filter(|_| !info.closed),
            guards: Arc::default(),
            is_noted_busy: was_busy && !info.closed,
            has_flush_alarm: false,
        };
        let thread = state.thread.insert(Thread(Arc::new(Shared {
            info,
            shard: self.shard.clone(),
            actor: myself.clone(),
            guards: core.guards.clone(),
            core: Mutex::new(core),
            extensions: Mutex::default(),
            finishing: tokio::sync::Mutex::default(),
            stopped: Default::default(),
        })));
        // With no extension, since it may be one of them that crashes.
        if self.restart.crashes >= CRASHES_BEFORE_CLOSING && thread.info().agent.is_some() && !thread.info().closed {
            thread.give_up(&self.restart.cause);
            return Ok(());
        }
        let mut extensions = Vec::from_iter(council::attach(thread));
        if thread.info().agent.is_some() {
            // Before the program's own, which must see what a child inherits.
            extensions.push(Family::attach(thread));
            extensions.extend(self.shard.context.options.extensions.iter().map(|attach| attach(thread)));
        }
        *thread.0.extensions.lock() = extensions;
        if thread.info().closed {
            return Ok(());
        }
        for extension in thread.extensions() {
            extension.wake().await?;
        }
        if self.restart.crashes >= CRASHES_BEFORE_PARKING {
            thread.park(&self.restart.cause);
            return Ok(());
        }
        for extension in thread.extensions().iter().filter(|_| was_busy) {
            extension.recover().await?;
        }
        // An actor that follows another on this node has seen no node stop.
        let given_up = if self.restart.failures == 0 { thread.count_resume().await? } else { None };
        thread.resume(given_up);
        Ok(())
    }

    fn review_in(&self, myself: &ActorRef<Message>, delay: Duration) {
        let myself = myself.clone();
        self.shard.alarms.set(Instant::now() + delay, move || drop(myself.send_message(Message::Review)));
    }

    async fn review(&self, myself: &ActorRef<Message>, state: &mut ActorState) {
        let idle_after = self.shard.context.options.idle_after;
        let Some(thread) = &state.thread else {
            return if self.shard.retire(&self.id) { myself.stop(None) } else { self.review_in(myself, idle_after) };
        };
        let expires_in = thread.expire().await;
        let mut core = thread.lock();
        let is_idle = !core.has_work() && core.guards.awake.load(Ordering::Acquire) == 0 && core.writer.is_settled();
        if is_idle && state.last_active.elapsed() >= idle_after && self.shard.retire(&self.id) {
            // Under the lock, so that no write slips in between this actor and the next.
            core.writer.seal(crate::reply::stopped());
            if let Some(expires_in) = expires_in {
                self.shard.wake_at(&self.id, Instant::now() + expires_in);
            }
            return myself.stop(None);
        }
        let stops_in = idle_after.checked_sub(state.last_active.elapsed()).unwrap_or(idle_after);
        self.review_in(myself, expires_in.unwrap_or(Duration::MAX).min(stops_in).max(Duration::from_millis(1)));
    }
}

impl Thread {
    /// Closes the thread if its idle limit has passed. Otherwise it says when to look again.
    async fn expire(&self) -> Option<Duration> {
        let (lifetime, has_work) = {
            let core = self.lock();
            (core.lifetime.filter(|_| core.phase == Phase::Open)?, core.has_work() || !core.writer.is_settled())
        };
        let limit = Duration::from_secs(lifetime.idle_s.into());
        if has_work {
            return Some(limit);
        }
        // Appends can reach the log without passing the actor, so only the log knows of the last.
        let Ok(info) = self.journal().thread(self.id()).await else { return Some(MAX_BACKOFF) };
        let left = limit.saturating_sub(Duration::from_millis(now_ms().saturating_sub(info.updated_ms)));
        if !left.is_zero() {
            return Some(left);
        }
        let reason = if lifetime.is_limit { EndReason::Timeout } else { EndReason::ClientDisconnect };
        let closing = self.finish(&mut self.lock(), Finish::Close(reason), None);
        tokio::spawn(closing);
        Some(MAX_BACKOFF)
    }
}

/// The request weighs on the mailbox until it is answered.
fn holding<T: Send + 'static>(permit: Permit, reply: Reply<T>) -> Reply<T> {
    Reply::new(|result| {
        drop(permit);
        reply.send(result);
    })
}
