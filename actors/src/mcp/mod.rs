//! A client of MCP servers: programs in a sandbox of their own, or services over streamable HTTP.
//!
//! ```text
//! Link (one server, for one thread or for the node) ── Connection ── Program (over stdio)
//! ```
//!
//! It never judges a call or writes an entry. [`crate::capsule`] does both, and decides whose link a call uses.

mod catalog;
mod config;
mod connection;
mod content;
mod link;
mod program;

use std::time::Duration;

use fascicle_capsule::{Config, Secrets};

pub(crate) use self::catalog::Catalog;
pub use self::config::ServerConfig;
pub(crate) use self::config::{AGENT_FOLDER, name_problem};
pub(crate) use self::connection::Progress;
pub(crate) use self::link::{Link, Links};

/// All that it takes to reach a server. When any of it changes, the server starts afresh.
#[derive(Clone, PartialEq)]
pub(crate) struct Server {
    pub name: String,
    /// With its variables filled in.
    pub settings: ServerConfig,
    /// For a program. An empty `workspace` stands for a temporary one.
    pub sandbox: Config,
    /// The workspace is a folder that the agent names.
    pub is_workspace_named: bool,
    pub secrets: Secrets,
    pub idle: Duration,
    pub call_time: Duration,
}

impl Server {
    fn error(&self, problem: impl std::fmt::Display) -> String {
        self.secrets.mask(&format!("the MCP server {} {problem}", self.name))
    }
}
