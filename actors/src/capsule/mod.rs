//! Gives threads their capsules: the `shell` and `typescript` tools, the agent's own TypeScript, and its MCP tools.
//!
//! ```text
//! Thread ─┬─ Pathway ── Command (one for each command, tool, hook or handler)
//!         └─ Capsule ── Proc (one for each subprocess; it outlives the command that started it)
//! ```
//!
//! The sandbox itself is in `fascicle_capsule`. This module decides what runs in it, and records what happens.

mod author;
mod axon;
mod code;
mod command;
mod escalation;
mod exposure;
mod fetch;
mod host;
mod live;
mod modules;
mod proc;
mod recorder;
mod review;
mod servers;
mod session;
mod settings;
pub(crate) mod supervised;
mod team;
mod tools;
mod workspace;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use fascicle_capsule::{DECLARATIONS, Reply, Sandbox, Tier, dispatch, policy};
use fascicle_capsule::{Lease, Spawn};
use fascicle_wire::Fault;
use parking_lot::Mutex;

pub use self::author::SCRIPT_PREFIX;
pub use self::command::Command;
pub use self::escalation::{Decision, Escalation, thread_of_escalation};
pub use self::host::{HostCalls, arguments};
pub(crate) use self::servers::ServerTool;
pub use self::session::Session;
pub use self::settings::CapsuleConfig;
pub use self::workspace::{Peers, Workspaces};
use crate::mcp::Links;
use crate::{Attach, Folder};

/// A node's settings for all its capsules.
pub struct Options {
    /// Holds the workspaces, and the agents' code. Nothing else in it is within a command's reach.
    pub dir: PathBuf,
    pub sandbox: Sandbox,
    /// A program that calls [`dispatch`] first in `main`. The running one by default.
    pub program: Option<PathBuf>,
    /// More that no command may reach, such as `.env` files.
    pub hidden: Vec<PathBuf>,
    /// For agents that set no `capsule.time_s`.
    pub command_time: Duration,
    /// The cluster's other nodes, which may hold a thread's workspace.
    pub peers: Option<Arc<dyn Peers>>,
    /// More handlers for calls from TypeScript, by the part of the method's name before the dot.
    pub hosts: BTreeMap<&'static str, Arc<dyn HostCalls>>,
}

impl Options {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            sandbox: Sandbox::Auto,
            program: None,
            hidden: Vec::new(),
            command_time: Duration::from_secs(300),
            peers: None,
            hosts: team::hosts(),
        }
    }
}

/// What all of a node's capsules share.
pub struct Capsules {
    options: Options,
    workspaces: Workspaces,
    library: code::Library,
    leases: Mutex<HashMap<u16, Weak<Lease>>>,
    searches: exposure::Searches,
    /// MCP servers that belong to no thread: shared ones, and any whose tools are being listed.
    servers: Links,
}

impl Capsules {
    pub fn new(mut options: Options) -> Arc<Self> {
        options.hidden.push(options.dir.clone());
        let (workspaces, library) = (Workspaces::new(&options.dir), code::Library::new(&options.dir));
        let (leases, searches, servers) = Default::default();
        Arc::new(Self { options, workspaces, library, leases, searches, servers })
    }

    /// Add it to [`Options::extensions`](crate::Options::extensions), after any extension that narrows policy.
    pub fn extension(self: &Arc<Self>) -> Attach {
        let capsules = self.clone();
        Arc::new(move |thread| Session::new(thread.clone(), capsules.clone()))
    }

    pub fn workspaces(&self) -> &Workspaces {
        &self.workspaces
    }

    /// Loads an agent's TypeScript in a capsule of its own. An error, and each warning, names the file and the line.
    pub async fn check(&self, folder: &Arc<Folder>) -> Result<Vec<String>, Fault> {
        self.code(folder).await.and_then(|code| review::review(folder, &code)).map_err(Fault::bad_request)
    }

    /// The sandbox that commands get on this host, found by running one.
    pub async fn tier(&self) -> Result<Tier, String> {
        let trial = self.trial(self.bare_config())?;
        let process = trial.capsule.spawn(Spawn::default()).await.map_err(text)?;
        Ok(process.tier())
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

/// A short name for `parts` that is safe in a path or a URL.
fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
    for part in parts {
        hash.update(&(part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finish().as_ref()[..12].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether a thread's id can stand in a path or a URL as it is.
fn is_plain(id: &str) -> bool {
    !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
