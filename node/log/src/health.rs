//! Why the log cannot open, or cannot go on.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::watch;

use crate::folder::FORMAT;

/// How often a write is tried again while the disk is full.
const FULL_DISK_RETRY: Duration = Duration::from_millis(200);

/// Why a data folder was not opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the data folder {} is in use by another node; stop that one, or choose another with --data", .0.display())]
    InUse(PathBuf),
    #[error("the data folder {} has format {found}, newer than this release's {FORMAT}; use a newer release", .dir.display())]
    NewerFormat { dir: PathBuf, found: u32 },
    #[error("the stored data is damaged: {0}; nothing was erased; restore a backup into an empty folder")]
    Damaged(String),
    #[error("cannot use the data folder: {0}")]
    Io(io::Error),
    #[error(transparent)]
    Refused(#[from] fascicle_wire::Fault),
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        if is_damage(&error) { Self::Damaged(error.to_string()) } else { Self::Io(error) }
    }
}

/// The error for stored bytes that are not the ones that were written.
#[cold]
pub(crate) fn damage(what: impl Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what.to_string())
}

pub(crate) fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof)
}

pub(crate) fn is_full_disk(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Says where an error arose, and keeps its kind.
pub(crate) fn at(place: impl Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{place}: {error}"))
}

/// What the storage threads tell the rest of the node.
#[derive(Default)]
pub(crate) struct Health {
    failure: watch::Sender<Option<String>>,
    /// The first damage that was found in history, which the node can live with.
    damage: watch::Sender<Option<String>>,
    /// How many writers wait for room on the disk.
    waiting_for_room: AtomicUsize,
    stopping: AtomicBool,
}

impl Health {
    /// Stops the node. The first reason is kept.
    pub fn fail(&self, reason: impl Display) {
        if !self.is_stopping() {
            keep_first(&self.failure, reason);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.borrow().is_some()
    }

    pub async fn failure(&self) -> String {
        first(&self.failure).await
    }

    pub fn note_damage(&self, what: impl Display) {
        keep_first(&self.damage, what);
    }

    pub fn damage(&self) -> Option<String> {
        self.damage.borrow().clone()
    }

    pub async fn await_damage(&self) -> String {
        first(&self.damage).await
    }

    #[inline]
    pub fn is_disk_full(&self) -> bool {
        self.waiting_for_room.load(Relaxed) > 0
    }

    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    /// Repeats `write` for as long as the disk is full. It must be safe to repeat.
    pub fn with_room<T>(&self, mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let mut waited = false;
        loop {
            match write() {
                Err(error) if is_full_disk(&error) && !self.is_stopping() => {
                    if !waited && self.waiting_for_room.fetch_add(1, Relaxed) == 0 {
                        tracing::error!("the disk is full, so writes are refused until there is room: {error}");
                    }
                    waited = true;
                    std::thread::sleep(FULL_DISK_RETRY);
                }
                result => {
                    if waited && self.waiting_for_room.fetch_sub(1, Relaxed) == 1 && result.is_ok() {
                        tracing::info!("the disk has room again");
                    }
                    return result;
                }
            }
        }
    }
}

fn keep_first(slot: &watch::Sender<Option<String>>, text: impl Display) {
    slot.send_if_modified(|kept| kept.is_none() && kept.replace(text.to_string()).is_none());
}

async fn first(slot: &watch::Sender<Option<String>>) -> String {
    let mut changes = slot.subscribe();
    let text = changes.wait_for(Option::is_some).await.expect("`slot` is the sender");
    text.clone().unwrap_or_default()
}
