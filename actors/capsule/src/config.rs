//! What a capsule may reach and use.

use std::{collections::BTreeMap, fmt, path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};

/// Fixed for the life of a capsule. Paths are absolute, and are the same inside the sandbox as outside.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// A program that calls [`dispatch`](crate::dispatch). The running one by default.
    pub program: Option<PathBuf>,
    pub sandbox: Sandbox,
    /// The folder that commands start in and may change.
    pub workspace: PathBuf,
    /// A folder of this capsule's own, which holds its `HOME` and `TMPDIR`.
    pub scratch: PathBuf,
    /// The agent's TypeScript and npm packages. Workers read it.
    pub code: Option<PathBuf>,
    /// Whether commands read it too.
    pub commands_read_code: bool,
    /// What commands may read and execute besides the system's programs and libraries.
    pub readable: Vec<PathBuf>,
    /// What stays out of reach even where it lies inside something readable.
    pub hidden: Vec<PathBuf>,
    /// Laid over the capsule's own `PATH`, `HOME` and `TMPDIR`.
    pub env: BTreeMap<String, String>,
    /// Whether commands share the host's network.
    pub network: bool,
    pub limits: Limits,
}

impl Config {
    pub(crate) fn home(&self) -> PathBuf {
        self.scratch.join("home")
    }

    pub(crate) fn tmp(&self) -> PathBuf {
        self.scratch.join("tmp")
    }

    pub(crate) fn mount_point(&self) -> PathBuf {
        self.scratch.join("root")
    }

    pub(crate) fn writable(&self) -> [PathBuf; 3] {
        [self.workspace.clone(), self.home(), self.tmp()]
    }

    /// The whole environment that a first command sees.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let own = [
            ("PATH", "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin".to_owned()),
            ("HOME", self.home().display().to_string()),
            ("TMPDIR", self.tmp().display().to_string()),
        ];
        own.into_iter().map(|(key, value)| (key.to_owned(), value)).chain(self.env.clone()).collect()
    }
}

/// Limits that the supervisor and the workers enforce by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Resident memory of all of a capsule's commands together.
    pub memory_mib: u64,
    /// The JavaScript heap of each worker.
    pub heap_mib: u64,
    /// Processes of all of a capsule's commands together.
    pub processes: usize,
    /// What commands must leave free on the disks that they write to, which the node's log may share.
    pub disk_reserve_mib: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory_mib: 2048, heap_mib: 256, processes: 256, disk_reserve_mib: 1024 }
    }
}

/// The operator's choice of sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sandbox {
    /// The strongest tier that the host allows. Commands are refused where it allows none.
    #[default]
    Auto,
    /// Landlock without namespaces.
    Landlock,
    /// None: commands can do whatever the node's user can.
    Off,
}

impl FromStr for Sandbox {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "landlock" => Ok(Self::Landlock),
            "off" => Ok(Self::Off),
            _ => Err("expected auto, landlock or off".to_owned()),
        }
    }
}

/// The sandbox in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    /// Namespaces, Landlock where the kernel has it, no capabilities and seccomp.
    Namespaces,
    /// Landlock, no capabilities and seccomp.
    Landlock,
    Off,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Namespaces => "namespaces",
            Self::Landlock => "landlock",
            Self::Off => "off",
        })
    }
}
