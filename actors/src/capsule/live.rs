//! The Capsule actor: one running sandbox, and the supervisor of its Procs.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use fascicle_capsule::{Capsule, Config, Error, Exit, Lease, Process, Role, Shell, Spawn, Worker};
use parking_lot::Mutex;
use ractor::{Actor, ActorCell, ActorProcessingErr, ActorRef, ActorRuntime, SupervisionEvent};
use tokio::time::{Instant, sleep};

use super::code::Code;
use super::{Session, text};
use crate::{Awake, Journal, Thread};

const RENEWAL: Duration = Duration::from_millis(25);
/// How long frozen commands wait for their node to become the sure owner again.
const LEASE_GRACE: Duration = Duration::from_secs(10);

pub(super) struct Live {
    pub capsule: Capsule,
    /// As it was asked for, before its paths were vetted and resolved.
    pub config: Config,
    pub actor: ActorCell,
    pub shell: tokio::sync::Mutex<Shell>,
    workers: tokio::sync::Mutex<[Option<Arc<Worker>>; 2]>,
    /// Commands and Procs that run in it.
    users: AtomicUsize,
    last_used: Mutex<Instant>,
    lease: Arc<Lease>,
    thread: Thread,
    _code: Arc<Code>,
}

/// Keeps a capsule from stopping for idleness.
pub(super) struct InUse(Arc<Live>);

impl std::ops::Deref for InUse {
    type Target = Arc<Live>;

    fn deref(&self) -> &Arc<Live> {
        &self.0
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        *self.0.last_used.lock() = Instant::now();
        self.0.users.fetch_sub(1, Ordering::AcqRel);
    }
}

impl Live {
    pub fn start(
        session: &Arc<Session>,
        [config, vetted]: [Config; 2],
        code: Arc<Code>,
        idle: Duration,
    ) -> Result<Arc<Self>, String> {
        let (thread, lease) = (session.thread.clone(), lease(session).map_err(text)?);
        let capsule = Capsule::start(vetted, Some(&lease)).map_err(text)?;
        let (sender, live) = tokio::sync::oneshot::channel();
        let actor = CapsuleActor { session: Arc::downgrade(session), idle, _awake: thread.keep_awake() };
        let (actor, _) = ActorRuntime::spawn_linked_instant(None, actor, live, thread.supervisor()).map_err(text)?;
        let live = Arc::new(Self {
            capsule,
            config,
            actor: actor.get_cell(),
            shell: Default::default(),
            workers: Default::default(),
            users: AtomicUsize::new(0),
            last_used: Mutex::new(Instant::now()),
            lease,
            thread,
            _code: code,
        });
        let _ = sender.send(Running(live.clone()));
        Ok(live)
    }

    pub fn enter(self: &Arc<Self>) -> InUse {
        self.users.fetch_add(1, Ordering::AcqRel);
        InUse(self.clone())
    }

    pub async fn cwd(&self) -> PathBuf {
        self.shell.lock().await.cwd(&self.capsule.config().workspace).to_owned()
    }

    /// A worker that has died is replaced.
    pub async fn worker(&self, role: Role) -> Result<Arc<Worker>, String> {
        let slot = &mut self.workers.lock().await[role as usize];
        match slot.as_ref().filter(|worker| worker.is_alive()) {
            Some(worker) => Ok(worker.clone()),
            None => Ok(slot.insert(Arc::new(self.capsule.worker(role).await.map_err(text)?)).clone()),
        }
    }

    pub async fn spawn(&self, spawn: Spawn) -> Result<Process, String> {
        loop {
            match self.capsule.spawn(spawn.clone()).await {
                Err(Error::Lapsed) => self.await_lease().await,
                started => return started.map_err(text),
            }
        }
    }

    pub async fn start_shell(&self, shell: &mut Shell, code: &str) -> Result<Process, String> {
        loop {
            match shell.start(&self.capsule, code).await {
                Err(Error::Lapsed) => self.await_lease().await,
                started => return started.map_err(text),
            }
        }
    }

    async fn await_lease(&self) {
        sleep(RENEWAL).await;
        renew(&self.lease, &**self.thread.journal(), self.thread.shard());
    }

    /// Its Procs write their exits by themselves, and then the actor goes.
    pub async fn stop(&self) {
        self.capsule.stop().await;
        let _ = self.actor.send_message(Review);
    }
}

/// The lease of the thread's shard. A task renews it for as long as any capsule runs under it.
fn lease(session: &Session) -> std::io::Result<Arc<Lease>> {
    let (journal, shard) = (session.thread.journal().clone(), session.thread.shard());
    let mut leases = session.capsules.leases.lock();
    if let Some(lease) = leases.get(&shard).and_then(Weak::upgrade) {
        renew(&lease, &*journal, shard);
        return Ok(lease);
    }
    let lease = Arc::new(Lease::new()?);
    lease.renew(Duration::ZERO, LEASE_GRACE)?;
    renew(&lease, &*journal, shard);
    leases.insert(shard, Arc::downgrade(&lease));
    let weak = Arc::downgrade(&lease);
    tokio::spawn(async move {
        while weak.upgrade().map(|lease| renew(&lease, &*journal, shard)).is_some() {
            sleep(RENEWAL).await;
        }
    });
    Ok(lease)
}

fn renew(lease: &Lease, journal: &dyn Journal, shard: u16) {
    if let Some(left) = journal.lease_remaining(shard).filter(|left| !left.is_zero())
        && let Err(error) = lease.renew(left, left.saturating_add(LEASE_GRACE))
    {
        tracing::warn!(shard, %error, "the capsules' lease could not be renewed");
    }
}

/// Time to see whether the capsule is still needed.
struct Review;

struct CapsuleActor {
    session: Weak<Session>,
    idle: Duration,
    _awake: Awake,
}

struct Running(Arc<Live>);

// A kill or a panic skips `post_stop`.
impl Drop for Running {
    fn drop(&mut self) {
        self.0.capsule.kill();
    }
}

impl CapsuleActor {
    /// Stops if the capsule is unused, and dead or long idle. Otherwise it says how long it could stay.
    async fn review(&self, myself: &ActorRef<Review>, live: &Arc<Live>) -> Duration {
        let Some(session) = self.session.upgrade() else { return self.idle };
        // Commands find a capsule and enter it under this lock.
        let mut capsules = session.live.lock().await;
        if live.users.load(Ordering::Acquire) > 0 {
            return self.idle;
        }
        let left = self.idle.saturating_sub(live.last_used.lock().elapsed());
        if left.is_zero() || !live.capsule.is_alive() {
            capsules.retain(|other| !Arc::ptr_eq(other, live));
            myself.stop(None);
        }
        left
    }
}

impl Actor for CapsuleActor {
    type Msg = Review;
    type State = Running;
    type Arguments = tokio::sync::oneshot::Receiver<Running>;

    async fn pre_start(&self, myself: ActorRef<Review>, live: Self::Arguments) -> Result<Running, ActorProcessingErr> {
        myself.send_after(self.idle, || Review);
        Ok(live.await?)
    }

    async fn handle(&self, myself: ActorRef<Review>, _: Review, live: &mut Running) -> Result<(), ActorProcessingErr> {
        let left = self.review(&myself, &live.0).await;
        if !left.is_zero() {
            myself.send_after(left, || Review);
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Review>,
        event: SupervisionEvent,
        live: &mut Running,
    ) -> Result<(), ActorProcessingErr> {
        let failure = if let SupervisionEvent::ActorFailed(child, error) = event { Some((child, error)) } else { None };
        if let (Some((child, error)), Some(session)) = (failure, self.session.upgrade())
            && let Some(proc) = session.procs.run_by(&child)
        {
            proc.record_exit(&session.thread, &Exit::killed(format!("its actor failed: {error}"))).await;
        }
        if !live.0.capsule.is_alive() {
            self.review(&myself, &live.0).await;
        }
        Ok(())
    }
}
