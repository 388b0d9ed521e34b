//! An agent's TypeScript: on disk for workers to load, and described for the node.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use fascicle_capsule::{Capsule, Config, Job, Manifest, Role, RunEvent, Worker};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::{Capsules, author, digest, modules, text};
use crate::{Folder, random_id};

/// For one file, with all that it imports.
const LOAD_TIME: Duration = Duration::from_secs(30);

/// A folder that is removed with its last user.
pub(super) struct Temporary(pub PathBuf);

impl Drop for Temporary {
    fn drop(&mut self) {
        // What is left is removed at the node's next start.
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[derive(Default)]
pub(super) struct Code {
    /// `None` for an agent with no code.
    pub dir: Option<Temporary>,
    /// Each by its name, with its source.
    pub modules: BTreeMap<String, (String, Manifest)>,
    pub pathways: BTreeMap<String, String>,
    pub scripts: BTreeMap<String, String>,
    pub middleware: BTreeMap<String, String>,
    /// The functions that `hooks.ts` exports.
    pub hooks: Vec<String>,
}

type Slot = OnceCell<Arc<Code>>;

/// Versions that differ only in their settings or prompt share their code, and so can share a running capsule.
pub(super) struct Library {
    dir: PathBuf,
    by_folder: Mutex<Vec<(Weak<Folder>, Arc<Slot>)>>,
    by_content: Mutex<HashMap<String, Weak<Slot>>>,
}

impl Library {
    pub fn new(dir: &Path) -> Self {
        let dir = dir.join("code");
        drop(Temporary(dir.clone()));
        Self { dir, by_folder: Mutex::default(), by_content: Mutex::default() }
    }

    fn temporary(&self) -> Temporary {
        Temporary(self.dir.join(random_id()))
    }

    fn slot(&self, folder: &Arc<Folder>) -> Arc<Slot> {
        let is_it = |known: &Weak<Folder>| known.as_ptr() == Arc::as_ptr(folder);
        if let Some((_, slot)) = self.by_folder.lock().iter().find(|(known, _)| is_it(known)) {
            return slot.clone();
        }
        let content = digest(files(folder).flat_map(|(path, content)| [path.as_bytes(), content]));
        let (mut by_content, mut by_folder) = (self.by_content.lock(), self.by_folder.lock());
        let slot = by_content.get(&content).and_then(Weak::upgrade).unwrap_or_default();
        by_folder.retain(|(known, _)| known.strong_count() > 0);
        by_folder.push((Arc::downgrade(folder), slot.clone()));
        by_content.retain(|_, slot| slot.strong_count() > 0);
        by_content.insert(content, Arc::downgrade(&slot));
        slot
    }
}

fn files(folder: &Folder) -> impl Iterator<Item = (&String, &Bytes)> {
    folder.bundle.files.iter().filter(|(path, _)| !["agent.toml", "system.md"].contains(&path.as_str()))
}

/// The sources under `prefix` by name. A name with a dot in it, as `x.d.ts` and `x.test.ts` have, is not one of them.
fn sources(folder: &Folder, prefix: &str, is_nested: bool) -> BTreeMap<String, String> {
    let named = |path: &String| {
        let (name, extension) = path.strip_prefix(prefix)?.split_once('.')?;
        let is_source = ["ts", "js", "mts", "mjs"].contains(&extension) && (is_nested || !name.contains('/'));
        is_source.then(|| (name.to_owned(), format!("./{path}")))
    };
    folder.bundle.files.keys().filter_map(named).collect()
}

/// A capsule that belongs to no thread.
pub(crate) struct Trial {
    pub capsule: Capsule,
    _dir: Temporary,
}

impl Capsules {
    /// Removes the files of the agents that are no longer deployed or running.
    pub fn forget_unused_code(&self) {
        self.library.by_folder.lock().retain(|(known, _)| known.strong_count() > 0);
    }

    pub(super) async fn code(&self, folder: &Arc<Folder>) -> Result<Arc<Code>, String> {
        self.library.slot(folder).get_or_try_init(|| self.load(folder)).await.cloned()
    }

    /// Unless `config` names a workspace, that is temporary too.
    pub(crate) fn trial(&self, mut config: Config) -> Result<Trial, String> {
        let dir = self.library.temporary();
        config.scratch = dir.0.clone();
        if config.workspace.as_os_str().is_empty() {
            config.workspace = dir.0.join("workspace");
        }
        Ok(Trial { capsule: Capsule::start(config, None).map_err(text)?, _dir: dir })
    }

    pub(super) async fn inspector(&self, folder: &Folder, code: &Code) -> Result<Inspector, String> {
        let trial = self.trial(Config { code: code.dir.as_ref().map(|dir| dir.0.clone()), ..self.config(folder) })?;
        let worker = trial.capsule.worker(Role::Author).await.map_err(text)?;
        Ok(Inspector { worker, trial, secrets: folder.secrets() })
    }

    async fn load(&self, folder: &Arc<Folder>) -> Result<Arc<Code>, String> {
        if files(folder).next().is_none() {
            return Ok(Arc::default());
        }
        let (dir, written) = (self.library.temporary(), folder.clone());
        let dir = tokio::task::spawn_blocking(move || write(&written, &dir.0).map(|()| dir)).await.map_err(text)?;
        let mut code = Code {
            dir: Some(dir.map_err(|error| format!("the agent's code cannot be written to disk: {error}"))?),
            pathways: sources(folder, "pathways/", true),
            scripts: sources(folder, "scripts/", false),
            middleware: sources(folder, "middleware/", false),
            ..Code::default()
        };
        let inspector = self.inspector(folder, &code).await?;
        for (name, source) in sources(folder, "tools/", false) {
            let manifest = inspector.describe(&source).await?;
            modules::check(&name, &manifest, &code.modules).map_err(|problem| in_file(&source, problem))?;
            code.modules.insert(name, (source, manifest));
        }
        if let Some(source) = code.pathways.get(crate::DEFAULT_PATHWAY) {
            return Err(in_file(source, "`default` is the route of the agent loop; give the file another name"));
        }
        for source in code.pathways.values().chain(code.middleware.values()) {
            if !inspector.functions(source).await?.contains(&"default".to_owned()) {
                return Err(in_file(source, "it must `export default` a function"));
            }
        }
        for source in code.scripts.values() {
            inspector.perform(source, Job::Parse { source: source.clone() }).await?;
        }
        if folder.bundle.files.contains_key("hooks.ts") {
            code.hooks = inspector.functions(author::HOOKS_SOURCE).await?;
        }
        if let Some(unknown) = code.hooks.iter().find(|name| !author::HOOKS.contains(&name.as_str())) {
            return Err(format!("hooks.ts: `{unknown}` is not a hook; they are {}", author::HOOKS.join(", ")));
        }
        Ok(Arc::new(code))
    }
}

fn write(folder: &Folder, dir: &Path) -> io::Result<()> {
    for (path, content) in files(folder) {
        let path = dir.join(path);
        fs::create_dir_all(path.parent().unwrap_or(dir))?;
        fs::write(path, content)?;
    }
    Ok(())
}

fn in_file(source: &str, problem: impl std::fmt::Display) -> String {
    format!("{}: {problem}", source.trim_start_matches("./"))
}

/// Loads modules to see what they export. They can do nothing else there.
pub(super) struct Inspector {
    worker: Worker,
    trial: Trial,
    secrets: fascicle_capsule::Secrets,
}

impl Inspector {
    pub async fn describe(&self, source: &str) -> Result<Manifest, String> {
        let manifest = self.perform(source, Job::Describe { source: source.to_owned() }).await?;
        serde_json::from_value(self.secrets.mask_json(&manifest)).map_err(|error| in_file(source, error))
    }

    async fn functions(&self, source: &str) -> Result<Vec<String>, String> {
        let exports = self.describe(source).await?.exports.into_iter();
        Ok(exports.filter(|export| export.callable).map(|export| export.name).collect())
    }

    async fn perform(&self, source: &str, job: Job) -> Result<Value, String> {
        let mut run = self.worker.run(job, &self.trial.capsule.config().workspace).await;
        let finish = async {
            loop {
                match run.next().await {
                    RunEvent::Output(..) => {}
                    RunEvent::Call(call) => {
                        call.reply.finish(Err("call it in a function, not as the file loads".into()))
                    }
                    RunEvent::Done(result) => return result,
                }
            }
        };
        let result = tokio::time::timeout(LOAD_TIME, finish).await;
        let result = result.unwrap_or_else(|_| Err(format!("it was still loading after {LOAD_TIME:?}")));
        result.map_err(|error| in_file(source, self.secrets.mask(&error)))
    }
}
