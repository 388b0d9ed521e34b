//! The agents that a node can run: those deployed to the cluster, and those defined in Rust.
//!
//! ```text
//! agent/NAME                 the present version, and the earlier ones that are still kept
//! agent-files/NAME/VERSION   the published files
//! agent-env/NAME/VERSION     `.env`, which no route reads
//! ```

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use fascicle_actors::{Agents, Bundle, Definition, Dotenv, Folder};
use fascicle_log::{Log, MetaChange};
use fascicle_wire::api::AgentInfo;
use fascicle_wire::{Code, Fault};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::{meta, now_ms};

const AGENTS: &str = "agent/";
/// An invocation that resumes needs the version that it started with, and may have waited days for an approval.
const KEEP_REPLACED_MS: u64 = 7 * 24 * 60 * 60 * 1000;
/// Every node holds them all in memory.
const KEEP_VERSIONS: usize = 20;

/// An agent's folder, as it travels to the cluster. It is the body of `POST /v1/agents`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    pub files: Bundle,
    #[serde(default)]
    pub env: Dotenv,
}

impl Source {
    /// Reads and checks folders, whose agents must have different names.
    pub(crate) fn read_all(dirs: &[PathBuf]) -> anyhow::Result<Vec<Self>> {
        let mut seen = HashMap::new();
        let read = |dir: &PathBuf| {
            let (files, env) = Bundle::read(dir)?;
            let source = Self { files, env };
            let name = source.build().map_err(|fault| fault.within(dir.display()))?.name;
            if let Some(other) = seen.insert(name.clone(), dir.clone()) {
                anyhow::bail!("{} and {} both name their agent {name:?}; rename one", other.display(), dir.display());
            }
            Ok(source)
        };
        dirs.iter().map(read).collect()
    }

    pub(crate) fn build(&self) -> Result<Definition, Fault> {
        Ok(Definition::from_folder(Folder::open(self.files.clone(), self.env.clone())?)?)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Deployed {
    version: String,
    deployed_ms: u64,
    /// Each with the time at which it was replaced, the newest first.
    earlier: Vec<(String, u64)>,
}

impl Deployed {
    fn versions(&self) -> impl Iterator<Item = &String> {
        [&self.version].into_iter().chain(self.earlier.iter().map(|(version, _)| version))
    }
}

pub struct Registry {
    log: Log,
    embedded: fascicle_actors::Registry,
    /// By the key of its `.env`, with the `.env` that it was built from: a version does not cover that.
    built: RwLock<HashMap<String, (Bytes, Arc<Definition>)>>,
}

impl Registry {
    pub(crate) fn new(log: Log) -> Self {
        let registry = Self { log, embedded: Default::default(), built: RwLock::default() };
        registry.register(Definition::demo());
        registry
    }

    /// Adds an agent to this node alone. A deployed agent of the same name wins.
    pub fn register(&self, agent: Definition) {
        self.embedded.register(agent);
    }

    /// By name.
    pub fn list(&self) -> Result<Vec<AgentInfo>, Fault> {
        let deployed = meta::scan::<Deployed>(&self.log, AGENTS)?.into_iter();
        let mut agents: Vec<_> = deployed.map(|(key, deployed)| info(&key[AGENTS.len()..], deployed)).collect();
        for agent in self.embedded.all() {
            agents.push(AgentInfo { name: agent.name.clone(), version: agent.version.clone(), deployed_ms: None });
        }
        agents.sort_by(|a, b| a.name.cmp(&b.name));
        agents.dedup_by(|a, b| a.name == b.name);
        Ok(agents)
    }

    /// The changes that make `source` the present version: none if it is that already.
    pub(crate) fn deployment(&self, name: &str, source: &Source) -> Result<(Vec<MetaChange>, AgentInfo), Fault> {
        let (key, version, now) = (format!("{AGENTS}{name}"), source.files.version(), now_ms());
        let [files_key, env_key] = keys(name, &version);
        let env = meta::put(&env_key, &source.env);
        let stored = self.log.meta_get(&key);
        let mut earlier = Vec::new();
        if let Some(before) = stored.as_ref().map(|json| meta::decode::<Deployed>(&key, json)).transpose()? {
            if before.version == version && self.log.meta_get(&env_key) == env.value {
                return Ok((Vec::new(), info(name, before)));
            }
            earlier.extend([(before.version, now)].into_iter().chain(before.earlier).filter(|old| old.0 != version));
        }
        let recent = earlier.iter().take_while(|(_, replaced_ms)| replaced_ms + KEEP_REPLACED_MS > now).count();
        let dropped = earlier.split_off(recent.min(KEEP_VERSIONS));
        let deployed = Deployed { version, deployed_ms: now, earlier };
        let mut changes = vec![meta::swap(key, stored, &deployed), meta::put(files_key, &source.files), env];
        changes.extend(dropped.iter().flat_map(|(version, _)| keys(name, version)).map(meta::remove));
        Ok((changes, info(name, deployed)))
    }

    /// The changes that remove a deployed agent, with all its versions and secrets.
    pub(crate) fn removal(&self, name: &str) -> Result<Vec<MetaChange>, Fault> {
        let key = format!("{AGENTS}{name}");
        let Some(stored) = self.log.meta_get(&key) else {
            self.resolve(name, None)?;
            return Err(Fault::new(Code::Conflict, format_args!("{name} is built in, and cannot be removed")));
        };
        let deployed: Deployed = meta::decode(&key, &stored)?;
        let versions = deployed.versions().flat_map(|version| keys(name, version)).map(meta::remove);
        Ok(versions.chain([MetaChange { expect: Some(Some(stored)), ..meta::remove(&key) }]).collect())
    }

    /// Builds each present version ahead of its first use, and forgets those that are gone.
    pub(crate) fn prepare(&self) {
        self.built.write().retain(|key, _| self.log.meta_get(key).is_some());
        for (key, _) in self.log.meta_scan(AGENTS) {
            // Whoever asks for the agent gets the fault.
            self.resolve(&key[AGENTS.len()..], None).ok();
        }
    }

    fn deployed(&self, name: &str, version: &str) -> Result<Option<Arc<Definition>>, Fault> {
        let [files_key, env_key] = keys(name, version);
        let Some(env) = self.log.meta_get(&env_key) else { return Ok(None) };
        if let Some((_, agent)) = self.built.read().get(&env_key).filter(|(built_from, _)| *built_from == env) {
            return Ok(Some(agent.clone()));
        }
        let Some(files) = meta::get(&self.log, &files_key)? else { return Ok(None) };
        let agent = Arc::new(Source { files, env: meta::decode(&env_key, &env)? }.build()?);
        self.built.write().insert(env_key, (env, agent.clone()));
        Ok(Some(agent))
    }
}

impl Agents for Registry {
    fn resolve(&self, name: &str, version: Option<&str>) -> Result<Arc<Definition>, Fault> {
        let present = meta::get::<Deployed>(&self.log, &format!("{AGENTS}{name}"))?;
        if let Some(present) = &present
            && let Some(agent) = self.deployed(name, version.unwrap_or(&present.version))?
        {
            return Ok(agent);
        }
        self.embedded.resolve(name, version).or_else(|_| {
            let names: Vec<_> = self.list()?.into_iter().map(|agent| agent.name).collect();
            let message = match version.filter(|_| names.iter().any(|known| known == name)) {
                Some(version) => format!("version {version} of the agent {name:?} is no longer kept"),
                None => format!("there is no agent {name:?}; deploy it, or use one of: {}", names.join(", ")),
            };
            Err(Fault::new(Code::NotFound, message))
        })
    }
}

fn keys(name: &str, version: &str) -> [String; 2] {
    [format!("agent-files/{name}/{version}"), format!("agent-env/{name}/{version}")]
}

fn info(name: &str, deployed: Deployed) -> AgentInfo {
    AgentInfo { name: name.to_owned(), version: deployed.version, deployed_ms: Some(deployed.deployed_ms) }
}
