//! The process that all of a node's supervisors are forked from.
//!
//! Loading the program dirties about a megabyte of relocated pages. Copies of one loaded process share them, and start
//! sooner. The node cannot be that process: it has threads, a large heap and secrets.

use std::{
    collections::BTreeMap,
    io,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use parking_lot::Mutex;

use crate::channel;

pub const ARGUMENT: &str = "--capsule-origin";

/// By program. Each ends when its socket closes, which is when the node does.
static ORIGINS: Mutex<BTreeMap<PathBuf, (OwnedFd, Child)>> = Mutex::new(BTreeMap::new());

/// Has a supervisor started on the far end of a lifeline.
pub fn start_supervisor(program: &Path, lifeline: BorrowedFd<'_>) -> io::Result<()> {
    let mut origins = ORIGINS.lock();
    if let Some((socket, origin)) = origins.get_mut(program) {
        match channel::send(socket, &(), &[lifeline]) {
            Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {
                origin.wait()?;
            }
            sent => return sent,
        }
    }
    let (socket, far_end) = channel::pair()?;
    channel::send(&socket, &(), &[lifeline])?;
    // No `pre_exec`: it would turn `posix_spawn` into a fork of the whole node.
    let origin = Command::new(program)
        .arg0("fascicle")
        .arg(ARGUMENT)
        .env_clear()
        // One huge page would be a capsule's whole memory budget.
        .env("MIMALLOC_ALLOW_THP", "0")
        .stdin(far_end)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    origins.insert(program.to_owned(), (socket, origin));
    Ok(())
}
