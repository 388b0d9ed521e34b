//! One owner of one shard, with one thread to talk to.

use std::sync::Arc;
use std::time::Duration;

use fascicle_actors::engine::{Engine, Message, Request};
use fascicle_actors::{
    Actors, BoxError, Cancel, Control, Definition, Journal, MemoryJournal, Options, Outcome, Registry, ThreadState,
    Tool, ToolContext, ToolOutput,
};
use fascicle_wire::api::{CreateThread, SendMessage};
use fascicle_wire::journal::{Read, RequestId, Table};
use fascicle_wire::payload::Mode;
use fascicle_wire::{Entry, Fault, Filter, Kind};
use serde_json::{Map, Value};

use crate::invariants;
use crate::journal::TestJournal;

pub const THREAD: &str = "thread";
const PATIENCE: Duration = Duration::from_secs(60);

/// The payloads of one type in a log.
macro_rules! payloads {
    ($log:expr, $variant:ident) => {
        $log.iter()
            .filter_map(|entry| match &entry.payload {
                fascicle_wire::Payload::$variant(payload) => Some(payload.clone()),
                _ => None,
            })
            .collect::<Vec<_>>()
    };
}
pub(crate) use payloads;

pub struct Rig {
    pub journal: Arc<TestJournal>,
    pub actors: Actors,
    pub agents: Arc<Registry>,
    options: Options,
}

/// An agent that retries without making a test wait.
pub fn agent(engine: &(impl Engine + Clone + 'static)) -> Definition {
    let mut agent = Definition::new("helper", engine.clone());
    agent.retry.first_delay = Duration::from_millis(1);
    agent
}

/// A tool that takes any arguments.
pub fn tool<O: Into<ToolOutput>, F: Future<Output = Result<O, BoxError>> + Send>(
    name: &str,
    run: impl Fn(ToolContext) -> F + Send + Sync + 'static,
) -> Tool {
    Tool::typed(name, "", move |_: Map<String, Value>, call| run(call))
}

pub fn echo(name: &'static str) -> Tool {
    tool(name, move |_| async move { Ok(name) })
}

pub fn hanging(name: &str) -> Tool {
    tool(name, |call| async move {
        call.update("started", None).await;
        std::future::pending::<Result<String, _>>().await
    })
}

pub fn message(content: &str, mode: Mode) -> SendMessage {
    SendMessage { mode: Some(mode), ..content.into() }
}

pub fn key(key: &str, hash: u128) -> Option<RequestId> {
    Some(RequestId::Key { key: key.into(), hash })
}

pub fn texts(request: &Request) -> Vec<String> {
    request.messages.iter().map(|message| Message::text(message)).collect()
}

/// The types in a log, deltas aside.
pub fn types(log: &[Entry]) -> String {
    log.iter().filter(|entry| !entry.kind().is_delta()).map(|entry| entry.kind().name()).collect::<Vec<_>>().join(" ")
}

pub fn endings(log: &[Entry]) -> Vec<Kind> {
    log.iter().map(Entry::kind).filter(|kind| kind.is_ending()).collect()
}

pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("it took too long")
}

pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

impl Rig {
    pub async fn new(agent: Definition) -> Self {
        Self::with(agent, Options::default()).await
    }

    pub async fn with(agent: Definition, options: Options) -> Self {
        Self::coalescing(agent, options, None).await
    }

    pub async fn coalescing(agent: Definition, options: Options, coalesce_ms: Option<u32>) -> Self {
        let agents = Arc::new(Registry::default());
        agents.register(agent);
        let rig = Self::own(Arc::default(), agents, options).await;
        rig.create(THREAD, CreateThread { agent: Some("helper".into()), coalesce_ms, ..CreateThread::default() }).await;
        rig
    }

    async fn own(memory: Arc<MemoryJournal>, agents: Arc<Registry>, options: Options) -> Self {
        let (epoch, journal) = (memory.claim(), TestJournal::new(memory));
        let actors = Actors::new(journal.clone(), agents.clone(), options.clone());
        actors.gain(0, epoch).await;
        Self { journal, actors, agents, options }
    }

    /// Another owner, while this one still believes that it is the owner.
    pub async fn successor(&self) -> Self {
        Self::own(self.journal.memory.clone(), self.agents.clone(), self.options.clone()).await
    }

    pub async fn restart(self) -> Self {
        self.actors.shutdown();
        self.successor().await
    }

    pub async fn create(&self, id: &str, request: CreateThread) {
        self.journal.memory.write(self.actors.create(id.into(), &request, "test").unwrap()).await.unwrap();
    }

    pub async fn control(&self, control: Control) -> Result<Outcome, Fault> {
        soon(self.actors.control(THREAD, control, None)).await
    }

    /// Gives the id of the invocation that will take the message.
    pub async fn send(&self, message: impl Into<SendMessage>) -> String {
        let Outcome::Accepted(accepted) = self.control(Control::Send(message.into())).await.unwrap() else { panic!() };
        accepted.invocation_id
    }

    pub async fn cancel(&self) {
        self.control(Control::Cancel(Cancel::default())).await.unwrap();
    }

    pub async fn state(&self) -> ThreadState {
        let Outcome::State(state) = self.control(Control::State).await.unwrap() else { panic!() };
        *state
    }

    pub async fn log_of(&self, thread: &str) -> Vec<Entry> {
        let read = Read {
            thread: thread.into(),
            after: 0,
            filter: Filter::default(),
            max_entries: u32::MAX,
            max_bytes: u32::MAX,
        };
        let slice = self.journal.memory.read(read).await.unwrap();
        slice.runs.iter().flat_map(|run| run.entries(thread)).map(Result::unwrap).collect()
    }

    pub async fn log(&self) -> Vec<Entry> {
        self.log_of(THREAD).await
    }

    /// Waits for the log alone, without waking the thread.
    pub async fn wait_for(&self, kind: Kind) -> Vec<Entry> {
        until(async || self.log().await.iter().any(|entry| entry.kind() == kind)).await;
        self.log().await
    }

    pub async fn is_noted_busy(&self) -> bool {
        !self.journal.memory.notes(Table::Busy, THREAD, None, 1).await.unwrap().is_empty()
    }

    /// Waits until nothing runs, and gives the log once it has passed the checks that every log must.
    pub async fn idle(&self) -> Vec<Entry> {
        self.control(Control::WaitIdle).await.unwrap();
        let log = self.log().await;
        invariants::check(&log);
        log
    }

    pub async fn ask(&self, message: impl Into<SendMessage>) -> Vec<Entry> {
        self.send(message).await;
        self.idle().await
    }
}
