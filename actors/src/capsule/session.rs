//! One awake thread's part in all this.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use fascicle_capsule::{Config, Manifest};
use fascicle_wire::Fault;
use fascicle_wire::journal::{Note, Table};
use fascicle_wire::payload::AgentError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::code::Code;
use super::escalation::Escalations;
use super::live::{InUse, Live};
use super::proc::Procs;
use super::{Capsules, author, servers, text, tools};
use crate::mcp::Links;
use crate::{Definition, Extension, Folder, Halt, Hooks, Invocation, Thread};

const RECORD_KEY: &str = "capsule";

/// Get it with [`Thread::extension`].
pub struct Session {
    this: Weak<Self>,
    pub(super) thread: Thread,
    pub(super) capsules: Arc<Capsules>,
    record: Mutex<Option<Record>>,
    /// One, or two while a narrowed request keeps commands from the network that others have.
    pub(super) live: Mutex<Vec<Arc<Live>>>,
    /// Whether the model has yet to hear that this capsule is not the one that its earlier commands ran in.
    pub(super) is_fresh: std::sync::atomic::AtomicBool,
    pub(super) procs: Procs,
    pub(super) escalations: Escalations,
    /// The thread's own MCP servers.
    pub(super) servers: Links,
}

/// What must be known after a restart, kept in a note.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    /// The node that holds the workspace.
    pub holder: Option<u64>,
    /// Why the workspace's files are gone, until the model has been told.
    pub loss: Option<String>,
    pub has_run_commands: bool,
    /// Modules from npm packages, by name, each with its package.
    pub installed: BTreeMap<String, (String, Manifest)>,
    /// A digest of the last manifest that the log shows for each module.
    pub announced: BTreeMap<String, String>,
}

impl Record {
    pub fn note(&self) -> Note {
        note(Table::State, RECORD_KEY, self)
    }
}

pub(super) fn note(table: Table, key: impl Into<String>, value: &impl Serialize) -> Note {
    Note { table, key: key.into(), value: Some(serde_json::to_vec(value).expect("it is plain data").into()) }
}

pub(super) fn no_note(table: Table, key: impl Into<String>) -> Note {
    Note { table, key: key.into(), value: None }
}

/// What an invocation's commands run with.
#[derive(Clone)]
pub(super) struct Kit {
    pub session: Arc<Session>,
    pub folder: Arc<Folder>,
    pub code: Arc<Code>,
}

impl Session {
    pub(super) fn new(thread: Thread, capsules: Arc<Capsules>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            thread,
            capsules,
            record: Mutex::default(),
            live: Mutex::default(),
            is_fresh: false.into(),
            procs: Procs::default(),
            escalations: Escalations::default(),
            servers: Links::default(),
        })
    }

    pub(super) async fn read_note<T: DeserializeOwned>(&self, table: Table, key: &str) -> Result<Option<T>, Fault> {
        let note = self.thread.journal().note(table, self.thread.id(), key).await?;
        note.map(|note| serde_json::from_slice(&note).map_err(|error| Fault::internal(error).within(key))).transpose()
    }

    /// All the notes whose keys start with `prefix`.
    pub(super) async fn read_notes<T: DeserializeOwned>(&self, table: Table, prefix: &str) -> Result<Vec<T>, Fault> {
        let (mut found, mut after) = (Vec::new(), prefix.to_owned());
        loop {
            let page = self.thread.journal().notes(table, self.thread.id(), Some(&after), 256).await?;
            let before = found.len();
            for (key, value) in page.into_iter().take_while(|(key, _)| key.starts_with(prefix)) {
                found.push(serde_json::from_slice(&value).map_err(|error| Fault::internal(error).within(&key))?);
                after = key;
            }
            if found.len() == before {
                return Ok(found);
            }
        }
    }

    pub(super) async fn record(&self) -> Result<MappedMutexGuard<'_, Record>, Fault> {
        let mut record = self.record.lock().await;
        if record.is_none() {
            *record = self.read_note(Table::State, RECORD_KEY).await?;
        }
        Ok(MutexGuard::map(record, Option::get_or_insert_default))
    }

    /// Fails, once, if the workspace was lost. The error is for the model, in place of a result.
    pub(super) async fn tell_of_loss(&self) -> Result<(), String> {
        let mut record = self.record().await.map_err(text)?;
        let Some(loss) = record.loss.take() else { return Ok(()) };
        self.thread.write(record.note()).await.map_err(text)?;
        Err(format!("This command was not run: {loss}. Your workspace is now empty, and your variables are gone."))
    }

    async fn stop_capsules(&self) {
        self.servers.clear();
        let stopping = std::mem::take(&mut *self.live.lock().await);
        for live in stopping {
            live.stop().await;
        }
    }
}

impl Kit {
    pub fn workspace(&self) -> PathBuf {
        let own = || self.session.capsules.workspaces.folder(self.session.thread.id()).join("workspace");
        self.folder.config.capsule.workspace.clone().unwrap_or_else(own)
    }

    pub fn command_time(&self) -> Duration {
        self.folder.config.capsule.time_s.map_or(self.session.capsules.options.command_time, Duration::from_secs_f64)
    }

    /// The running capsule that suits the invocation, or a new one.
    pub async fn enter(&self, invocation: &Invocation) -> Result<InUse, String> {
        let Self { session, folder, code } = self;
        let (capsules, settings) = (&session.capsules, &folder.config.capsule);
        let config = Config {
            workspace: self.workspace(),
            scratch: capsules.workspaces.folder(session.thread.id()),
            code: code.dir.as_ref().map(|dir| dir.0.clone()),
            network: invocation.agent().permissions().commands_have_network(),
            ..capsules.config(folder)
        };
        let mut running = session.live.lock().await;
        if let Some(live) = running.iter().find(|live| live.config == config && live.capsule.is_alive()) {
            return Ok(live.enter());
        }
        let is_sibling = |live: &Live| live.config == Config { network: !config.network, ..config.clone() };
        for outdated in running.extract_if(.., |live| !is_sibling(live)).collect::<Vec<_>>() {
            outdated.stop().await;
        }
        let vetted = capsules.vetted(config.clone(), settings.workspace.is_some()).await?;
        session.claim_workspace(settings.workspace.is_some()).await.map_err(text)?;
        let live = Live::start(session, [config, vetted], code.clone(), Duration::from_secs_f64(settings.idle_s))?;
        session.is_fresh.store(true, std::sync::atomic::Ordering::Relaxed);
        running.push(live.clone());
        Ok(live.enter())
    }
}

#[async_trait]
impl Extension for Session {
    async fn recover(&self) -> Result<(), Fault> {
        self.recover_procs().await?;
        self.recover_escalations().await
    }

    async fn equip(&self, invocation: &Invocation, agent: &mut Definition) -> Result<(), Halt> {
        let (Some(folder), Some(session)) = (agent.folder.clone(), self.this.upgrade()) else { return Ok(()) };
        let broken = |message| AgentError::Capsule { message, command_id: None };
        let kit = Kit { code: self.capsules.code(&folder).await.map_err(broken)?, session, folder };
        let modules = kit.announce_modules(invocation, &agent.permissions()).await?;
        tools::equip(&kit, &modules, agent)?;
        servers::equip(&kit, invocation, agent).await?;
        author::equip(&kit, agent);
        agent.hooks.push(Arc::new(ProcessList(kit.session)));
        Ok(())
    }

    async fn tool_names(&self, agent: &Definition) -> Result<Vec<String>, Fault> {
        let (Some(folder), Some(session)) = (agent.folder.clone(), self.this.upgrade()) else { return Ok(Vec::new()) };
        let kit = Kit { code: self.capsules.code(&folder).await.map_err(Fault::bad_request)?, session, folder };
        let mut equipped = agent.clone();
        tools::equip(&kit, &kit.modules().await?, &mut equipped)?;
        servers::add_tools(&kit, &mut equipped).await.map_err(Fault::bad_request)?;
        Ok(equipped.tool_names())
    }

    async fn before_ending(&self, invocation: &Invocation) {
        let is_over = |asked: &super::Escalation| !invocation.is_nested() || asked.invocation_id == invocation.id();
        self.cancel_escalations(is_over, "its invocation ended").await;
    }

    async fn close(&self, deleted: bool) {
        self.stop_capsules().await;
        self.procs.all_exited().await;
        self.cancel_escalations(|_| true, "its thread was closed").await;
        let (workspaces, thread) = (&self.capsules.workspaces, self.thread.id());
        if deleted || workspaces.is_unused(thread) {
            workspaces.remove(thread).await;
        }
    }
}

struct ProcessList(Arc<Session>);

#[async_trait]
impl Hooks for ProcessList {
    async fn last_block(&self, _: &Invocation) -> Option<String> {
        self.0.procs.block()
    }
}
