//! Where a thread's files are, and how they follow it to a new owner.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use async_trait::async_trait;
use fascicle_wire::payload::WorkspaceMoved;
use fascicle_wire::{Fault, NewEntry, Payload};

use super::{Session, digest, is_plain};
use crate::Change;
use crate::journal::now_ms;

/// Holds the id of the folder's thread. Commands cannot reach it.
const OWNER_FILE: &str = "thread";

/// Marks the folder of a closed thread, which stays where it is.
const STAYS_FILE: &str = "stays";

/// The other nodes of a cluster.
#[async_trait]
pub trait Peers: Send + Sync {
    fn this_node(&self) -> u64;

    /// Copies [`Workspaces::PARTS`] of the thread's folder on `node` into the empty folder `into`.
    async fn fetch(&self, node: u64, thread: &str, into: &Path) -> Result<(), Fault>;

    /// Tells `node` that its copy is no longer needed.
    async fn release(&self, node: u64, thread: &str);
}

/// The threads' folders on this node.
#[derive(Clone)]
pub struct Workspaces(PathBuf);

impl Workspaces {
    /// What follows a thread.
    pub const PARTS: [&str; 2] = ["workspace", "home"];

    pub fn new(dir: &Path) -> Self {
        Self(dir.join("workspaces"))
    }

    pub fn folder(&self, thread: &str) -> PathBuf {
        self.0.join(if is_plain(thread) { thread.to_owned() } else { format!("~{}", digest([thread.as_bytes()])) })
    }

    /// The threads that have a folder here. Copies that were set aside are not among them.
    pub fn threads(&self) -> Vec<String> {
        let in_use = self.folders().into_iter().filter(|(thread, folder)| self.folder(thread) == *folder);
        in_use.map(|(thread, _)| thread).collect()
    }

    /// Every folder here with its thread, also the copies that were set aside.
    pub fn folders(&self) -> Vec<(String, PathBuf)> {
        let owner = |entry: fs::DirEntry| Some((fs::read_to_string(entry.path().join(OWNER_FILE)).ok()?, entry.path()));
        fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(owner).collect()
    }

    /// Those of [`Self::threads`] that could still move to another node.
    pub fn movable(&self) -> Vec<String> {
        self.threads().into_iter().filter(|thread| !self.folder(thread).join(STAYS_FILE).exists()).collect()
    }

    pub fn keep_here(&self, thread: &str) -> io::Result<()> {
        fs::write(self.folder(thread).join(STAYS_FILE), "")
    }

    pub async fn remove(&self, thread: &str) {
        remove(self.folder(thread)).await;
    }

    /// Takes one of [`Self::folders`].
    pub async fn remove_folder(folder: PathBuf) {
        remove(folder).await;
    }

    /// Keeps a copy that is out of date, under a name that nothing uses.
    pub fn set_aside(&self, thread: &str) -> io::Result<()> {
        let folder = self.folder(thread);
        match fs::rename(&folder, folder.with_extension(format!("kept-{}", now_ms()))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            renamed => renamed,
        }
    }

    pub(super) fn is_unused(&self, thread: &str) -> bool {
        let is_empty = |part| fs::read_dir(self.folder(thread).join(part)).map_or(true, |mut dir| dir.next().is_none());
        Self::PARTS.into_iter().all(is_empty)
    }
}

async fn remove(folder: PathBuf) {
    let removal = tokio::task::spawn_blocking(move || {
        // Some tools, such as Go's, leave folders that even their owner cannot write to.
        let removed = fs::remove_dir_all(&folder).or_else(|_| {
            unlock(&folder);
            fs::remove_dir_all(&folder)
        });
        if let Some(error) = removed.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
            tracing::warn!(folder = %folder.display(), %error, "a workspace could not be removed");
        }
    });
    let _ = removal.await;
}

fn unlock(folder: &Path) {
    let _ = fs::set_permissions(folder, PermissionsExt::from_mode(0o700));
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).for_each(|entry| unlock(&entry.path()));
}

impl Session {
    /// Brings the workspace here from the node that holds it, unless that fails. Says which node holds it afterwards.
    pub async fn fetch_workspace(&self) -> Result<Option<u64>, Fault> {
        self.move_here(Failure::Stops).await
    }

    /// Makes this node the holder, with the files or without. A folder that the agent names is the operator's to
    /// share, so then nothing that matters can be lost.
    pub(super) async fn claim_workspace(&self, is_named: bool) -> Result<(), Fault> {
        self.move_here(if is_named { Failure::IsLogged } else { Failure::IsTold }).await.map(drop)
    }

    async fn move_here(&self, failure: Failure) -> Result<Option<u64>, Fault> {
        let (workspaces, peers, thread) = (&self.capsules.workspaces, &self.capsules.options.peers, self.thread.id());
        let (here, folder) = (peers.as_ref().map_or(0, |peers| peers.this_node()), workspaces.folder(thread));
        let on_disk = |error: io::Error| Fault::internal(error).within(folder.display());
        let mut record = self.record().await?;
        let from = record.holder;
        let is_here = from == Some(here) && folder.is_dir();
        if is_here || (failure == Failure::Stops && from.is_none_or(|node| node == here)) {
            return Ok(from);
        }
        workspaces.set_aside(thread).map_err(on_disk)?;
        let incoming = folder.with_extension("incoming");
        remove(incoming.clone()).await;
        let fetched = match (from, peers) {
            (None, _) => Ok(()),
            (Some(node), Some(peers)) if node != here => {
                fs::create_dir_all(&incoming).map_err(on_disk)?;
                let fetched = peers.fetch(node, thread, &incoming).await;
                fetched.and_then(|()| fs::rename(&incoming, &folder).map_err(on_disk))
            }
            _ => Err(Fault::unavailable("its folder is not there")),
        };
        let error = match fetched {
            Ok(()) => None,
            Err(fault) => {
                remove(incoming).await;
                if failure == Failure::Stops {
                    return Err(fault);
                }
                Some(format!("the workspace could not be brought from its last node: {fault}"))
            }
        };
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(OWNER_FILE), thread)).map_err(on_disk)?;
        let mut moved = record.clone();
        moved.holder = Some(here);
        moved.loss = error.clone().filter(|_| failure == Failure::IsTold).or(moved.loss);
        let entry = NewEntry::new(Payload::WorkspaceMoved(WorkspaceMoved { to: here, from, error: error.clone() }));
        self.thread.write(Change { entries: vec![entry], notes: vec![moved.note()] }).await?;
        *record = moved;
        // No file may be written here while the log could still name another holder, or none.
        self.thread.committed().await?;
        if let (Some(node), Some(peers), None) = (from, peers, error) {
            peers.release(node, thread).await;
        }
        Ok(Some(here))
    }
}

/// What follows when the files cannot be brought.
#[derive(Clone, Copy, PartialEq)]
enum Failure {
    Stops,
    IsLogged,
    /// Logged, and told to the model.
    IsTold,
}
