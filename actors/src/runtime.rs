//! The handle through which a node reaches its actors.

use std::sync::{Arc, Weak};
use std::time::Duration;

use dashmap::DashMap;
use fascicle_wire::api::CreateThread;
use fascicle_wire::journal::{Action, RequestId, ThreadSpec, Write};
use fascicle_wire::payload::ThreadStart;
use fascicle_wire::{Batch, Code, Fault, Payload};

use crate::journal::now_ms;
use crate::reply::Reply;
use crate::shard::Shard;
use crate::thread::{Checkpoint, Lifetime, Request, busy_note};
use crate::{Agents, Attach, Awake, Control, Journal, Outcome, council};

const AGENT_COALESCE_MS: u32 = 25;
/// An append is not acknowledged until its window ends.
const MAX_COALESCE_MS: u32 = 10_000;
/// Closes an ephemeral thread whose gateway died with its client, and so could not say that the client had gone.
const EPHEMERAL_IDLE_S: u32 = 300;

#[derive(Clone)]
pub struct Options {
    /// How long a thread with nothing to do keeps its actor and its conversation in memory.
    pub idle_after: Duration,
    /// The requests that one thread may have unanswered. Further ones are refused as busy.
    pub mailbox_bytes: usize,
    /// What one thread may have written and not yet committed. Further writers wait.
    pub in_flight_bytes: usize,
    /// The messages that may wait in one thread's queues, and their size in all.
    pub queued_inputs: usize,
    pub queued_bytes: usize,
    pub entry_bytes: usize,
    pub extensions: Vec<Attach>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            idle_after: Duration::from_secs(30),
            mailbox_bytes: 8 << 20,
            in_flight_bytes: 1 << 20,
            queued_inputs: 1024,
            queued_bytes: 64 << 20,
            entry_bytes: 16 << 20,
            extensions: Vec::new(),
        }
    }
}

/// What all of a node's actors share.
pub(crate) struct Context {
    pub journal: Arc<dyn Journal>,
    pub agents: Arc<dyn Agents>,
    pub options: Options,
    pub runtime: tokio::runtime::Handle,
    pub started: tokio::time::Instant,
    shards: Weak<Shards>,
}

impl Context {
    pub fn actors(&self) -> Result<Actors, Fault> {
        self.shards.upgrade().map(Actors).ok_or_else(crate::reply::stopped)
    }
}

/// The actors of the shards that one node owns. They stop when the last clone is dropped.
#[derive(Clone)]
pub struct Actors(Arc<Shards>);

struct Shards {
    context: Arc<Context>,
    owned: DashMap<u16, Arc<Shard>>,
}

impl Drop for Shards {
    fn drop(&mut self) {
        self.owned.iter().for_each(|shard| shard.stop());
    }
}

impl Actors {
    /// The actors run on the tokio runtime in which this is called.
    pub fn new(journal: Arc<dyn Journal>, agents: Arc<dyn Agents>, options: Options) -> Self {
        let runtime = tokio::runtime::Handle::current();
        Self(Arc::new_cyclic(|shards| {
            let (started, shards) = (tokio::time::Instant::now(), shards.clone());
            let context = Context { journal, agents, options, runtime, started, shards };
            Shards { context: Arc::new(context), owned: DashMap::new() }
        }))
    }

    pub fn journal(&self) -> &Arc<dyn Journal> {
        &self.0.context.journal
    }

    /// Serves `shard` from now on, and takes up the work that its last owner left.
    pub async fn gain(&self, shard: u16, epoch: u64) {
        if self.0.owned.get(&shard).is_some_and(|owned| owned.epoch == epoch) {
            return;
        }
        self.lose(shard);
        let _runtime = self.0.context.runtime.enter();
        self.0.owned.insert(shard, Shard::start(shard, epoch, self.0.context.clone()));
    }

    /// Stops the shard's actors at once, as a crash would.
    pub fn lose(&self, shard: u16) {
        if let Some((_, shard)) = self.0.owned.remove(&shard) {
            shard.stop();
        }
    }

    /// Loses every shard. No thread or invocation ends: the next owner goes on with them.
    pub fn shutdown(&self) {
        self.0.owned.retain(|_, shard| {
            shard.stop();
            false
        });
    }

    pub(crate) fn owns(&self, shard: u16) -> bool {
        self.0.owned.contains_key(&shard)
    }

    /// How many threads have an actor just now.
    pub fn awake_threads(&self) -> usize {
        self.0.owned.iter().map(|shard| shard.awake_threads()).sum()
    }

    /// The write that creates a thread. If it has notes, wake the thread afterwards, so that its idle limit runs
    /// and its group hears of it.
    pub fn create(&self, id: String, request: &CreateThread, client_id: &str) -> Result<Write, Fault> {
        let joining = council::check_create(&id, request)?;
        let agent = request.agent.as_deref().map(|name| self.0.context.agents.resolve(name, None)).transpose()?;
        let coalesce_ms = request.coalesce_ms.unwrap_or(if agent.is_some() { AGENT_COALESCE_MS } else { 0 });
        if coalesce_ms > MAX_COALESCE_MS {
            return Err(Fault::bad_request(format_args!("coalesceMs is at most {MAX_COALESCE_MS}")));
        }
        let lifetime = match (request.ephemeral.unwrap_or(false), request.idle_timeout_s) {
            (_, Some(0)) => return Err(Fault::bad_request("idleTimeoutS is at least 1")),
            (false, None) => None,
            (ephemeral, idle_s) => {
                Some(Lifetime { ephemeral, idle_s: idle_s.unwrap_or(EPHEMERAL_IDLE_S), is_limit: idle_s.is_some() })
            }
        };
        let start = ThreadStart {
            schema_version: 1,
            agent_id: request.agent.clone().unwrap_or_default(),
            client_id: client_id.to_owned(),
            authenticated: true,
            agent_name: request.agent.clone(),
            agent_version: agent.map(|agent| agent.version.clone()),
            thread_name: request.name.clone(),
            capsule_session_id: None,
            context: request.context.clone(),
        };
        let spec = ThreadSpec {
            agent: request.agent.clone(),
            name: request.name.clone(),
            // Names such as `__exec__` only label their threads.
            name_is_key: request.name.as_ref().is_some_and(|name| !is_label(name)),
            group: request.group.clone(),
            coalesce_ms,
        };
        let mut notes: Vec<_> =
            lifetime.map(|lifetime| Checkpoint::new(lifetime).to_note()).into_iter().chain(joining).collect();
        if !notes.is_empty() {
            notes.push(busy_note(true));
        }
        Ok(Write {
            thread: id,
            action: Action::Create(Box::new(spec)),
            batch: Batch::encode([&Payload::ThreadStart(start).into()], now_ms())?,
            notes,
            ..Write::default()
        })
    }

    /// Appends to a thread that has no agent, merging deltas within its window. It never blocks, and keeps the order
    /// of calls. `done` gets the `seq` that the last entry has, or merged into, once that has committed.
    pub fn append(
        &self,
        thread: &str,
        batch: Batch,
        request: Option<RequestId>,
        done: impl FnOnce(Result<u64, Fault>) + Send + 'static,
    ) {
        self.post(thread, Request::Append(batch, request, Reply::new(done)));
    }

    /// The answer comes once all that the request wrote has committed. Dropping the future does not undo the request.
    pub async fn control(&self, thread: &str, control: Control, request: Option<RequestId>) -> Result<Outcome, Fault> {
        let (reply, outcome) = Reply::channel();
        self.post(thread, Request::Control(Box::new(control), request, reply));
        outcome.await
    }

    /// Wakes a thread, and keeps it awake while the answer is held.
    pub async fn wake(&self, thread: &str) -> Result<Awake, Fault> {
        let (reply, awake) = Reply::channel();
        self.post(thread, Request::Hold(reply));
        awake.await
    }

    fn post(&self, thread: &str, request: Request) {
        let id = self.journal().shard_of(thread);
        match self.0.owned.get(&id).map(|shard| shard.clone()) {
            Some(shard) => shard.post(thread, request),
            None => request.refuse(Fault::new(Code::NotOwner, format_args!("this node does not own shard {id}"))),
        }
    }
}

fn is_label(name: &str) -> bool {
    name == "__exec__" || name.starts_with("__script__:")
}
