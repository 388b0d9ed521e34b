//! From an agent's folder to the configuration of a sandbox.

use std::collections::BTreeMap;
use std::path::PathBuf;

use fascicle_capsule::policy::{Permissions, Policy};
use fascicle_capsule::{Config, Limits, Secrets};
use serde::Deserialize;

use super::Capsules;
use crate::{Definition, Folder};

/// `[capsule]` in `agent.toml`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CapsuleConfig {
    /// One folder for all the agent's threads, in place of a workspace for each.
    pub workspace: Option<PathBuf>,
    /// What commands may read and execute besides the system's programs, such as a toolchain.
    pub read: Vec<PathBuf>,
    /// The time limit of one command. By default, the node's.
    pub time_s: Option<f64>,
    /// How long a capsule with no subprocess outlives its last command.
    pub idle_s: f64,
    /// How long an escalation waits before it is denied.
    pub escalation_s: f64,
    pub memory_mib: u64,
    pub heap_mib: u64,
    pub processes: usize,
    /// How much of the output of one command or subprocess enters the log.
    pub output_bytes: usize,
    /// How much of a command's output the model sees: its start and its end.
    pub result_bytes: usize,
}

impl Default for CapsuleConfig {
    fn default() -> Self {
        let Limits { memory_mib, heap_mib, processes, .. } = Limits::default();
        Self {
            workspace: None,
            read: Vec::new(),
            time_s: None,
            idle_s: 600.0,
            escalation_s: 86_400.0,
            memory_mib,
            heap_mib,
            processes,
            output_bytes: 1 << 20,
            result_bytes: 32 << 10,
        }
    }
}

impl CapsuleConfig {
    /// The key of the first setting that is out of range, and what is wrong with it.
    pub(crate) fn problem(&self) -> Option<(&'static [&'static str], &'static str)> {
        let is_time = |seconds: f64| seconds > 0.0 && seconds <= 1e9;
        let (time, absolute, positive) =
            ("must be more than 0 and at most 1e9", "takes only absolute paths", "must be at least 1");
        let rules: [(bool, &[&str], &str); 10] = [
            (self.workspace.iter().all(|path| path.is_absolute()), &["capsule", "workspace"], absolute),
            (self.read.iter().all(|path| path.is_absolute()), &["capsule", "read"], absolute),
            (self.time_s.is_none_or(is_time), &["capsule", "time_s"], time),
            (is_time(self.idle_s), &["capsule", "idle_s"], time),
            (is_time(self.escalation_s), &["capsule", "escalation_s"], time),
            (self.memory_mib > 0, &["capsule", "memory_mib"], positive),
            (self.heap_mib > 0, &["capsule", "heap_mib"], positive),
            (self.processes > 0, &["capsule", "processes"], positive),
            (self.output_bytes > 0, &["capsule", "output_bytes"], positive),
            (self.result_bytes > 0, &["capsule", "result_bytes"], positive),
        ];
        rules.into_iter().find(|(holds, ..)| !holds).map(|(_, keys, problem)| (keys, problem))
    }
}

impl Definition {
    /// Its folder's policy under all its narrowings. With no folder, everything is denied.
    pub fn permissions(&self) -> Permissions {
        let own = self.folder.as_ref().map_or_else(Policy::default, |folder| folder.config.policy.clone());
        Permissions::from(own).narrowed(self.narrowings.iter().cloned())
    }
}

impl Folder {
    /// `.env` wins over `env.pass`, and that over `env.set`.
    fn environment(&self) -> BTreeMap<String, String> {
        let mut env = self.config.env.set.clone();
        env.extend(self.config.env.pass.iter().filter_map(|name| Some((name.clone(), std::env::var(name).ok()?))));
        env.extend(self.dotenv.iter().map(|(name, value)| (name.to_owned(), value.to_owned())));
        let withheld = self.server_secrets();
        env.retain(|name, _| self.key_names().all(|key| key != name) && !withheld.contains(name));
        env
    }

    pub(super) fn secrets(&self) -> Secrets {
        Secrets::new(self.dotenv.iter())
    }
}

impl Capsules {
    pub(super) fn bare_config(&self) -> Config {
        let options = &self.options;
        Config {
            program: options.program.clone(),
            sandbox: options.sandbox,
            hidden: options.hidden.clone(),
            ..Config::default()
        }
    }

    /// All but the folders and the network.
    pub(super) fn config(&self, folder: &Folder) -> Config {
        let CapsuleConfig { ref read, memory_mib, heap_mib, processes, .. } = folder.config.capsule;
        let limits = Limits { memory_mib, heap_mib, processes, ..Limits::default() };
        Config { readable: read.clone(), env: folder.environment(), limits, ..self.bare_config() }
    }
}
