//! What the node and a worker say to each other, one JSON value a line.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Stream;

/// Twice the largest entry, since JSON escapes can double a text.
pub const MAX_LINE_BYTES: usize = 32 << 20;

/// Whose code a worker runs. The two never share a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Imports only npm packages, and opens no file.
    Model,
    /// Imports the agent's files, and reads and writes the workspace.
    Author,
}

/// A `source` is a path in the agent's folder that starts with `./`, or the name of an npm package.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Job {
    /// Runs code in the scope that earlier commands left. The result is the text of its last expression, or null.
    /// Each module becomes a global whose functions are `tool.call` calls to the node.
    Command { code: String, modules: BTreeMap<String, Vec<String>> },
    /// Calls an export. The result is what it returns.
    Call { source: String, export: String, args: Vec<Value> },
    /// Runs a file anew, then its default export if that is a function.
    Script { source: String, args: Value },
    /// Checks a file's syntax, and does not run it.
    Parse { source: String },
    /// Loads a module. The result is its [`Manifest`].
    Describe { source: String },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub description: Option<String>,
    pub exports: Vec<Export>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Export {
    pub name: String,
    pub declaration: String,
    pub jsdoc: Option<String>,
    /// False for a type.
    #[serde(default)]
    pub callable: bool,
    /// For an export with a schema: its fields other than `execute`.
    #[serde(default)]
    pub tool: Option<Value>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ToWorker {
    Run { run: u32, cwd: PathBuf, job: Job },
    Abort(u32),
    Item { call: u32, value: Value },
    Return { call: u32, value: Value },
    Throw { call: u32, message: String },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ToNode {
    Print {
        run: u32,
        stream: Stream,
        text: String,
    },
    Call {
        run: u32,
        call: u32,
        method: String,
        args: Vec<Value>,
    },
    Cancel(u32),
    Done {
        run: u32,
        value: Value,
    },
    Failed {
        run: u32,
        error: String,
    },
    /// The worker's last words.
    Fatal(String),
}
