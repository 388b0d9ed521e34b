//! Deploys a folder of `serve --agent` again when its files change.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fascicle_actors::{Bundle, Dotenv};
use fascicle_wire::Fault;

use super::Service;
use crate::Source;

/// Polling works on every file system, and sees an editor's rename as it sees a write.
const POLL: Duration = Duration::from_millis(250);
const MAX_DEPTH: usize = 8;

impl Service {
    pub(crate) async fn reload_on_change(self, dir: PathBuf, at_start: Source) {
        // No stamp is known at first, because the folder may have changed since it was read for the start.
        let (mut deployed, mut last) = (None, None);
        let mut source = mark(at_start);
        loop {
            tokio::time::sleep(POLL).await;
            let folder = dir.clone();
            let stamp = tokio::task::spawn_blocking(move || stamp(&folder)).await.ok();
            // Files are read once they have stopped changing.
            if std::mem::replace(&mut last, stamp) != stamp || deployed == stamp {
                continue;
            }
            match self.reload(&dir, &mut source).await {
                Err(fault) if fault.code.is_transient() => continue,
                Err(fault) => tracing::warn!("{}: {fault}; the last good version stays", dir.display()),
                Ok(()) => {}
            }
            deployed = stamp;
        }
    }

    async fn reload(&self, dir: &Path, known: &mut (String, Dotenv)) -> Result<(), Fault> {
        let dir = dir.to_owned();
        let source = tokio::task::spawn_blocking(move || read(&dir)).await.map_err(Fault::internal)??;
        let seen = mark(source.clone());
        // Otherwise a file that was only touched would undo a later `fascicle deploy`.
        if *known != seen {
            self.deploy(&self.root().await?, source, None).await?;
            *known = seen;
        }
        Ok(())
    }
}

fn read(dir: &Path) -> Result<Source, Fault> {
    let (files, env) = Bundle::read(dir)?;
    Ok(Source { files, env })
}

fn mark(source: Source) -> (String, Dotenv) {
    (source.files.version(), source.env)
}

/// Changes when a published file or `.env` does.
fn stamp(dir: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    for name in Bundle::published_names() {
        // Installing a package changes the entries right under `node_modules`.
        add(&dir.join(name), if name == "node_modules" { 1 } else { MAX_DEPTH }, &mut hasher);
    }
    hasher.finish()
}

fn add(path: &Path, depth: usize, hasher: &mut DefaultHasher) {
    let Ok(found) = path.metadata() else { return };
    (path, found.len(), found.ctime(), found.ctime_nsec()).hash(hasher);
    if found.is_dir() && depth > 0 {
        path.read_dir().into_iter().flatten().flatten().for_each(|entry| add(&entry.path(), depth - 1, hasher));
    }
}
