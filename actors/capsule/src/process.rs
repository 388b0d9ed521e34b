//! A shell command that runs in a capsule, as the node sees it.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
};

use rustix::pipe::{PipeFlags, pipe_with};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::unix::pipe,
};

use crate::{
    Capsule, Error, Stream, Tier,
    capsule::{Supervised, asynchronous},
    channel::{self, Launch, Request},
    output::Utf8,
};

const READ_BYTES: usize = 64 * 1024;

/// A command line for POSIX `sh`.
#[derive(Clone, Default)]
pub struct Spawn {
    pub command: String,
    /// Relative to the workspace.
    pub cwd: PathBuf,
    /// Laid over the capsule's environment.
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// The exit status, or 128 plus the signal that ended the process.
    pub code: i32,
    /// Why the capsule killed it, if it did.
    pub reason: Option<String>,
}

impl Exit {
    pub fn killed(reason: impl Into<String>) -> Self {
        Self { code: 128 + libc::SIGKILL, reason: Some(reason.into()) }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum ProcessEvent {
    /// Whole characters. Bytes that are not UTF-8 become U+FFFD.
    Output(Stream, String),
    Exit(Exit),
}

/// Output is read only as fast as [`next`](Self::next) is called. Dropping a process that still runs kills it and all
/// its descendants.
pub struct Process {
    supervised: Supervised,
    stdin: Option<pipe::Sender>,
    pipes: [Pipe; 2],
    exit: Option<Exit>,
}

impl Capsule {
    pub async fn spawn(&self, spawn: Spawn) -> Result<Process, Error> {
        let mut env = self.config().environment();
        env.extend(spawn.env);
        self.launch(Launch { script: spawn.command, cwd: self.config().workspace.join(spawn.cwd), env }, None).await
    }

    pub(crate) async fn launch(&self, launch: Launch, state: Option<&File>) -> Result<Process, Error> {
        let parcel = channel::parcel(&launch)?;
        let new_pipe = || pipe_with(PipeFlags::CLOEXEC).map_err(io::Error::from);
        let (stdin, stdout, stderr) = (new_pipe()?, new_pipe()?, new_pipe()?);
        let mut fds = vec![parcel.as_fd(), stdin.0.as_fd(), stdout.1.as_fd(), stderr.1.as_fd()];
        fds.extend(state.map(File::as_fd));
        Ok(Process {
            supervised: self.request(Request::Spawn, &fds).await?,
            stdin: Some(pipe::Sender::from_owned_fd(stdin.1)?),
            pipes: [Pipe::new(Stream::Stdout, stdout.0)?, Pipe::new(Stream::Stderr, stderr.0)?],
            exit: None,
        })
    }
}

impl Process {
    /// The id by which the capsule's other commands know it.
    pub fn pid(&self) -> i32 {
        self.supervised.pid
    }

    pub fn tier(&self) -> Tier {
        self.supervised.tier
    }

    /// The process reads the end of its input once this is dropped.
    pub fn take_stdin(&mut self) -> Option<pipe::Sender> {
        self.stdin.take()
    }

    /// Sends SIGTERM to it and its descendants, and kills those that are left two seconds later.
    pub fn terminate(&self) {
        self.supervised.terminate();
    }

    /// Kills it and its descendants. What they wrote can still be read.
    pub fn kill(&self) {
        self.supervised.kill();
    }

    /// Output, and at last the exit, which does not wait for whatever else holds the pipes. Cancel-safe.
    pub async fn next(&mut self) -> ProcessEvent {
        loop {
            tokio::task::consume_budget().await;
            if let Some(exit) = &self.exit {
                return self.pipes.iter_mut().find_map(Pipe::rest).unwrap_or_else(|| ProcessEvent::Exit(exit.clone()));
            }
            let [stdout, stderr] = &mut self.pipes;
            tokio::select! {
                exit = self.supervised.exit() => {
                    self.exit = Some(exit);
                    self.pipes.iter_mut().for_each(Pipe::measure);
                }
                output = stdout.read() => return output,
                output = stderr.read() => return output,
            }
        }
    }
}

struct Pipe {
    stream: Stream,
    fd: Option<AsyncFd<OwnedFd>>,
    decoder: Utf8,
    /// What the pipe held when the process exited. Later bytes are somebody else's.
    unread_bytes: usize,
}

impl Pipe {
    fn new(stream: Stream, fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { stream, fd: Some(asynchronous(fd)?), decoder: Utf8::default(), unread_bytes: 0 })
    }

    async fn read(&mut self) -> ProcessEvent {
        while let Some(fd) = &self.fd {
            match fd.async_io(Interest::READABLE, |fd| read(fd, READ_BYTES)).await {
                Ok(bytes) if !bytes.is_empty() => match self.decoder.push(bytes) {
                    text if text.is_empty() => {}
                    text => return ProcessEvent::Output(self.stream, text),
                },
                _ => self.fd = None,
            }
        }
        std::future::pending().await
    }

    fn measure(&mut self) {
        self.unread_bytes = self.fd.as_ref().and_then(|fd| rustix::io::ioctl_fionread(fd).ok()).unwrap_or(0) as usize;
    }

    fn rest(&mut self) -> Option<ProcessEvent> {
        let mut text = String::new();
        if let Some(fd) = self.fd.take() {
            text = self.decoder.push(read(fd.get_ref(), self.unread_bytes).unwrap_or_default());
            // A server that the command left running would die of SIGPIPE at its next line of output.
            tokio::spawn(async move {
                while fd.async_io(Interest::READABLE, |fd| read(fd, READ_BYTES)).await.is_ok_and(|b| !b.is_empty()) {}
            });
        }
        text.push_str(self.decoder.finish());
        (!text.is_empty()).then_some(ProcessEvent::Output(self.stream, text))
    }
}

fn read(fd: &OwnedFd, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(limit);
    if limit > 0 {
        rustix::io::read(fd, rustix::buffer::spare_capacity(&mut bytes))?;
    }
    bytes.shrink_to_fit();
    Ok(bytes)
}
