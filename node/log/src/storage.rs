//! What the groups on a node share: the folder, the Raft log, the store, and a budget for what is not yet in the store.

use std::fmt::Display;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use crate::Options;
use crate::folder::Folder;
use crate::health::{Health, OpenError, is_damage};
use crate::meta::Meta;
use crate::raft::{GroupId, group_name};
use crate::store::Store;
use crate::tail::Tails;
use crate::wal::Wal;

/// However small the checkpoints, a few proposals may pass while one is written.
const MIN_SLACK_BYTES: u64 = 16 << 20;

pub(crate) struct Storage {
    pub wal: Arc<Wal>,
    pub store: Arc<Store>,
    pub tails: Arc<Tails>,
    pub meta: Meta,
    pub health: Arc<Health>,
    pub checkpoint_bytes: u64,
    /// What the machines hold in memory, and would replay after a crash.
    unsaved_bytes: AtomicU64,
    checkpoint_due: Notify,
    checkpoint_done: Notify,
    damage: OnceLock<String>,
    /// Last, so that the lock outlives the files.
    pub folder: Folder,
}

impl Storage {
    pub fn open(options: &Options) -> Result<Arc<Self>, OpenError> {
        let folder = Folder::open(&options.dir)?;
        if let Some(what) = folder.noted_damage() {
            return Err(OpenError::Damaged(what));
        }
        let health = Arc::new(Health::default());
        let store = Store::open(&folder.state())?;
        Ok(Arc::new(Self {
            wal: Wal::open(&folder.raft(), options.checkpoint_bytes / 4, health.clone())?,
            store,
            tails: Tails::new(options.tail_budget_bytes),
            meta: Meta::default(),
            health,
            checkpoint_bytes: options.checkpoint_bytes,
            unsaved_bytes: AtomicU64::new(0),
            checkpoint_due: Notify::new(),
            checkpoint_done: Notify::new(),
            damage: OnceLock::new(),
            folder,
        }))
    }

    /// Stops the node for an error that a replica cannot get past.
    pub fn fail(&self, error: &io::Error) {
        if !is_damage(error) {
            return self.health.fail(format_args!("storage failed: {error}"));
        }
        let what = error.to_string();
        self.damage.get_or_init(|| what.clone());
        // Without peers the note would only keep the undamaged threads from being read.
        if self.has_peers() { self.stop_for_rebuild(what) } else { self.health.fail(OpenError::Damaged(what)) }
    }

    /// Stops the node, and tells its next start to set the log aside.
    pub fn stop_for_rebuild(&self, what: String) {
        if let Err(error) = self.folder.note_damage(&what) {
            tracing::error!("cannot note the damage for the next start: {error}");
        }
        self.health.fail(format_args!(
            "the stored data is damaged: {what}; start this node again, and it is rebuilt from its peers"
        ));
    }

    /// Why a group's Raft did not start. openraft keeps only the text of an error, not its kind.
    pub fn start_error(&self, group: GroupId, error: impl Display) -> OpenError {
        let other = || OpenError::Io(io::Error::other(format!("{} cannot start: {error}", group_name(group))));
        self.damage.get().cloned().map_or_else(other, OpenError::Damaged)
    }

    /// Reports an error that a replica can get past. For damage, a node that has peers then gives way to them.
    pub fn report(&self, error: &io::Error) {
        if is_damage(error) {
            tracing::error!("the stored data is damaged: {error}");
            self.health.note_damage(error);
        } else {
            tracing::error!("{error}");
        }
    }

    pub fn has_peers(&self) -> bool {
        self.meta.has_other_voters()
    }

    pub fn add_unsaved(&self, bytes: u64) {
        if self.unsaved_bytes.fetch_add(bytes, Relaxed) + bytes >= self.checkpoint_bytes {
            self.checkpoint_due.notify_one();
        }
    }

    pub fn remove_unsaved(&self, bytes: u64) {
        self.unsaved_bytes.fetch_sub(bytes, Relaxed);
        self.checkpoint_done.notify_waiters();
    }

    pub async fn checkpoint_due(&self) {
        while self.unsaved_bytes.load(Relaxed) < self.checkpoint_bytes {
            self.checkpoint_due.notified().await;
        }
    }

    /// Waits while writes are too far ahead of the checkpoints.
    pub async fn room(&self) {
        loop {
            let done = self.checkpoint_done.notified();
            if self.unsaved_bytes.load(Relaxed) < 2 * self.checkpoint_bytes + MIN_SLACK_BYTES {
                return;
            }
            done.await;
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.wal.close();
    }
}
