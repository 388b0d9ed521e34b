//! Finds secrets of Fascicle's own in the folders that an agent names: any node's data, and any agent's `.env`.
//!
//! A node cannot know where other nodes keep theirs or where `deploy` was run, so it goes by what the folders hold.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fascicle_capsule::Config;
use parking_lot::Mutex;

use super::{Capsules, text};

/// Large, and never a place for either.
const SKIPPED_NAMES: [&str; 2] = [".git", "node_modules"];
const SKIPPED_PATHS: [&str; 3] = ["/proc", "/sys", "/dev"];

/// A search that takes longer than this stands for so many times its own length, which bounds their share of the time.
const QUICK: Duration = Duration::from_millis(20);
const REUSE: u32 = 50;

/// What was found, and until when that stands.
type Search = tokio::sync::Mutex<Option<(Vec<PathBuf>, Instant)>>;

#[derive(Default)]
pub(super) struct Searches(Mutex<HashMap<PathBuf, Arc<Search>>>);

impl Searches {
    async fn secrets_around(&self, folder: &Path) -> Result<Vec<PathBuf>, String> {
        let search = self.0.lock().entry(folder.to_owned()).or_default().clone();
        let mut last = search.lock().await;
        if let Some((found, _)) = last.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(found.clone());
        }
        let (folder, started) = (folder.to_owned(), Instant::now());
        let found = tokio::task::spawn_blocking(move || secrets_around(&folder)).await.map_err(text)?;
        let took = started.elapsed();
        *last = (took > QUICK).then(|| (found.clone(), Instant::now() + took * REUSE));
        Ok(found)
    }
}

impl Capsules {
    /// Hides what it finds in the readable paths. A writable folder can have no exceptions, so there it refuses.
    pub(crate) async fn vetted(&self, mut config: Config, is_workspace_named: bool) -> Result<Config, String> {
        if is_workspace_named && let Some(secret) = self.searches.secrets_around(&config.workspace).await?.first() {
            return Err(format!(
                "the workspace {} would expose {}, which commands must not reach: name another folder",
                config.workspace.display(),
                secret.display()
            ));
        }
        for path in &config.readable {
            config.hidden.extend(self.searches.secrets_around(path).await?);
        }
        Ok(config)
    }
}

/// Those inside `folder`, or else the data folder that it lies in.
fn secrets_around(folder: &Path) -> Vec<PathBuf> {
    let existing = folder.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
    if let Some(data) = existing.ancestors().find(|path| is_data(path)) {
        return vec![data.to_owned()];
    }
    let (mut found, mut unread) = (Vec::new(), Vec::from_iter(folder.canonicalize()));
    while let Some(dir) = unread.pop() {
        for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
            match entry.file_name().to_str().unwrap_or_default() {
                "identity.json" if is_data(&dir) => found.push(dir.clone()),
                ".env" if dir.join("agent.toml").exists() => found.push(entry.path()),
                name if SKIPPED_NAMES.contains(&name) => {}
                // A link is not followed: inside the sandbox it leads only to what is granted anyway.
                _ if entry.file_type().is_ok_and(|kind| kind.is_dir()) => {
                    unread.extend(
                        Some(entry.path()).filter(|path| SKIPPED_PATHS.iter().all(|skip| path != Path::new(skip))),
                    );
                }
                _ => {}
            }
        }
    }
    found
}

fn is_data(dir: &Path) -> bool {
    ["identity.json", "format"].iter().all(|name| dir.join(name).exists())
}
