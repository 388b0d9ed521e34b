//! Agent folders: reading one from disk, shipping it as a [`Bundle`], and making an agent of it.

mod bundle;
mod config;
mod dotenv;
mod servers;

use std::fmt::{self, Display};
use std::sync::Arc;

use fascicle_engine::{EngineConfig, Secret};
use fascicle_wire::Fault;

pub use self::bundle::Bundle;
pub use self::config::{AgentConfig, EnvConfig};
pub use self::dotenv::Dotenv;
use crate::{DEFAULT_ENGINE, Definition};

const CONFIG_FILE: &str = "agent.toml";
const SYSTEM_FILE: &str = "system.md";
const DOTENV_FILE: &str = ".env";

/// A problem in an agent's files. It never quotes a value from `.env`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct FolderError {
    pub file: String,
    pub line: Option<usize>,
    pub problem: String,
}

impl FolderError {
    fn new(file: impl Display, problem: impl Display) -> Self {
        Self { file: file.to_string(), line: None, problem: problem.to_string() }
    }

    /// Places it on the line that holds byte `offset` of `text`.
    fn at(self, text: &[u8], offset: usize) -> Self {
        Self { line: Some(1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()), ..self }
    }
}

impl Display for FolderError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}, line {line}: {}", self.file, self.problem),
            None => write!(f, "{}: {}", self.file, self.problem),
        }
    }
}

impl From<FolderError> for Fault {
    fn from(error: FolderError) -> Self {
        Self::bad_request(error)
    }
}

/// A text file, with no byte-order mark and with `\n` for every line end.
fn text(file: &str, bytes: &[u8]) -> Result<String, FolderError> {
    let not_text = |what, offset| FolderError::new(file, format_args!("{what}; save it as UTF-8")).at(bytes, offset);
    let text = str::from_utf8(bytes).map_err(|error| not_text("it is not UTF-8 text", error.valid_up_to()))?;
    if let Some(offset) = text.find('\0') {
        return Err(not_text("it has a NUL byte, as UTF-16 does", offset));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// An agent's files, checked.
#[derive(Clone, Debug)]
pub struct Folder {
    pub config: AgentConfig,
    pub system_prompt: String,
    pub bundle: Bundle,
    pub dotenv: Dotenv,
}

impl Folder {
    pub fn open(bundle: Bundle, dotenv: Dotenv) -> Result<Self, FolderError> {
        bundle.check()?;
        let config =
            bundle.text(CONFIG_FILE)?.ok_or_else(|| FolderError::new(CONFIG_FILE, "the agent has no such file"))?;
        let system_prompt = bundle.text(SYSTEM_FILE)?.unwrap_or_default().trim().to_owned();
        let folder = Self { config: AgentConfig::parse(&config)?, system_prompt, bundle, dotenv };
        folder.check_servers(&config).map(|()| folder)
    }

    /// A problem with the value at `keys` in `agent.toml`, with its line.
    pub(crate) fn error_at(&self, keys: &[&str], problem: &str) -> String {
        config::error_at(&self.bundle.text(CONFIG_FILE).ok().flatten().unwrap_or_default(), keys, problem).to_string()
    }

    /// The names in `env.needs` that a command would not get.
    pub fn missing_needs(&self) -> Vec<&str> {
        let env = &self.config.env;
        let is_passed = |name: &String| env.pass.contains(name) && std::env::var_os(name).is_some();
        let is_given =
            |name: &&String| self.dotenv.get(name).is_some() || env.set.contains_key(*name) || is_passed(name);
        env.needs.iter().filter(|name| !is_given(name)).map(String::as_str).collect()
    }

    /// The variables that hold providers' keys, which no capsule is given.
    pub fn key_names(&self) -> impl Iterator<Item = &str> {
        self.config.all_engines().filter_map(|(_, engine)| engine.key_env())
    }

    /// From `.env`, or else from this process's environment.
    fn key(&self, engine: &EngineConfig) -> Option<Secret> {
        let name = engine.key_env()?;
        let is_set = |value: &String| !value.trim().is_empty();
        let own = self.dotenv.get(name).map(str::to_owned).filter(is_set);
        own.or_else(|| std::env::var(name).ok().filter(is_set)).map(Secret::new)
    }
}

impl Definition {
    /// A missing key is no error here: it fails the calls that need it.
    pub fn from_folder(folder: Folder) -> Result<Self, FolderError> {
        let config = &folder.config;
        let build = |(name, engine): (&str, &EngineConfig)| {
            let built = fascicle_engine::build(engine, folder.key(engine)).map_err(|error| {
                let table = if name == DEFAULT_ENGINE { vec!["engine"] } else { vec!["engines", name] };
                let source = folder.bundle.text(CONFIG_FILE).ok().flatten().unwrap_or_default();
                config::error_at(&source, &[table, vec![error.key]].concat(), &error.problem)
            })?;
            Ok((name.to_owned(), built))
        };
        let engines: std::collections::BTreeMap<_, _> =
            config.all_engines().map(build).collect::<Result<_, FolderError>>()?;
        let bare = Self::with_shared_engine(&config.name, engines[DEFAULT_ENGINE].clone());
        Ok(Self {
            version: folder.bundle.version(),
            system_prompt: folder.system_prompt.as_str().into(),
            engines,
            options: config.options.clone(),
            limits: config.limits.clone(),
            folder: Some(Arc::new(folder)),
            ..bare
        })
    }

    /// Reads an agent's folder from disk.
    pub fn load(dir: impl AsRef<std::path::Path>) -> Result<Self, FolderError> {
        let (bundle, dotenv) = Bundle::read(dir)?;
        Self::from_folder(Folder::open(bundle, dotenv)?)
    }
}
