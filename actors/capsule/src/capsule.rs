//! The node's handle on a capsule.

use std::{
    fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use tokio::io::{Interest, unix::AsyncFd};

use crate::{
    Config, Exit, Lease, Tier,
    channel::{self, Request, Status, Terminate},
    origin, supervisor,
};

static DISPATCHES: AtomicBool = AtomicBool::new(false);

/// Call this first in `main`, before any thread starts. In a process that was started as a capsule it never returns.
pub fn dispatch() {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == origin::ARGUMENT) {
        supervisor::origin();
    }
    DISPATCHES.store(true, Ordering::Relaxed);
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this program cannot start capsules: call `fascicle_capsule::dispatch()` first in `main`")]
    NoDispatch,
    #[error("the workspace {workspace} holds {hidden}, which commands must not reach: name another folder")]
    Exposes { workspace: PathBuf, hidden: PathBuf },
    #[error("{0}")]
    Refused(String),
    #[error("the lease has lapsed, so no command starts")]
    Lapsed,
    #[error("the capsule has stopped")]
    Stopped,
    #[error("the capsule could not start a process: {0}")]
    Io(#[from] io::Error),
}

/// Dropping it, or the death of the node, kills every process that it started.
pub struct Capsule {
    config: Config,
    lifeline: AsyncFd<OwnedFd>,
    is_killed: AtomicBool,
}

impl Capsule {
    /// Starts the supervisor and does not wait for it. The sandbox is built by the first command that needs it.
    pub fn start(mut config: Config, lease: Option<&Lease>) -> Result<Self, Error> {
        let program = match &config.program {
            Some(program) => program.clone(),
            // This name still finds the running program after an upgrade has replaced its file.
            None if DISPATCHES.load(Ordering::Relaxed) => "/proc/self/exe".into(),
            None => return Err(Error::NoDispatch),
        };
        resolve_paths(&mut config)?;
        let (lifeline, far_end) = channel::pair()?;
        let parcel = channel::parcel(&config)?;
        let fds: Vec<_> = [parcel.as_fd()].into_iter().chain(lease.map(Lease::share)).collect();
        channel::send(&lifeline, &Request::Configure, &fds)?;
        origin::start_supervisor(&program, far_end.as_fd())?;
        Ok(Self { config, lifeline: asynchronous(lifeline)?, is_killed: AtomicBool::new(false) })
    }

    /// The configuration, with symbolic links resolved.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether the supervisor still runs. It ends by itself when its lease is lost.
    pub fn is_alive(&self) -> bool {
        !self.is_killed.load(Ordering::Relaxed) && await_end(self.lifeline.get_ref()).is_err()
    }

    /// Has every process killed, and does not wait for it.
    pub fn kill(&self) {
        self.is_killed.store(true, Ordering::Relaxed);
        // It fails only if the supervisor is already gone.
        let _ = rustix::net::shutdown(self.lifeline.get_ref(), rustix::net::Shutdown::Write);
    }

    /// Kills every process, and returns once they are gone.
    pub async fn stop(&self) {
        self.kill();
        let _ = self.lifeline.async_io(Interest::READABLE, await_end).await;
    }

    /// Asks the supervisor for a process, and waits until it runs.
    pub(crate) async fn request(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Result<Supervised, Error> {
        let (status, far_end) = channel::pair()?;
        let fds = [&[far_end.as_fd()], fds].concat();
        let sent = self.lifeline.async_io(Interest::WRITABLE, |lifeline| channel::send(lifeline, &request, &fds)).await;
        sent.map_err(|_| Error::Stopped)?;
        drop(far_end);
        let status = asynchronous(status)?;
        match next_status(&status).await {
            Some(Status::Started { pid, tier }) => Ok(Supervised { pid, tier, status }),
            Some(Status::Failed(reason)) => Err(Error::Refused(reason)),
            Some(Status::Lapsed) => Err(Error::Lapsed),
            _ => Err(Error::Stopped),
        }
    }
}

/// A process that the supervisor kills, with all its descendants, when this is dropped before its exit.
pub(crate) struct Supervised {
    pub pid: i32,
    pub tier: Tier,
    status: AsyncFd<OwnedFd>,
}

impl Supervised {
    pub async fn exit(&self) -> Exit {
        match next_status(&self.status).await {
            Some(Status::Exited(exit)) => exit,
            _ => Exit::killed("the capsule stopped"),
        }
    }

    // Both fail only when the process is already gone.
    pub fn terminate(&self) {
        let _ = channel::send(&self.status, &Terminate, &[]);
    }

    pub fn kill(&self) {
        let _ = rustix::net::shutdown(&self.status, rustix::net::Shutdown::Write);
    }
}

/// A supervisor never writes to its lifeline, so a read would block until it has exited.
fn await_end(lifeline: &OwnedFd) -> io::Result<()> {
    match rustix::io::read(lifeline, &mut [0]) {
        Err(rustix::io::Errno::AGAIN) => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}

async fn next_status(socket: &AsyncFd<OwnedFd>) -> Option<Status> {
    loop {
        match socket.async_io(Interest::READABLE, |socket| channel::receive(socket)).await {
            // The supervisor closed its end with a `Terminate` unread. What it sent before that is still to come.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
            received => return received.ok().map(|(status, _)| status),
        }
    }
}

#[allow(unsafe_code)]
pub(crate) fn asynchronous(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: an `OwnedFd` keeps one open descriptor for as long as it lives.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

fn resolve_paths(config: &mut Config) -> Result<(), Error> {
    let named = |path: &Path, error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    for folder in config.writable().into_iter().chain([config.mount_point()]) {
        fs::create_dir_all(&folder).map_err(|error| named(&folder, error))?;
    }
    for path in [&mut config.workspace, &mut config.scratch].into_iter().chain(&mut config.code) {
        *path = path.canonicalize().map_err(|error| named(path, error))?;
    }
    config.hidden = config.hidden.iter().filter_map(|path| path.canonicalize().ok()).collect();
    match config.hidden.iter().find(|hidden| hidden.starts_with(&config.workspace)) {
        Some(hidden) => Err(Error::Exposes { workspace: config.workspace.clone(), hidden: hidden.clone() }),
        None => Ok(()),
    }
}
