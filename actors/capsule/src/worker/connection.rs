//! The worker's end of its connection to the node.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    io::{self, Write},
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{RecvFlags, recv},
};

use super::protocol::ToNode;

/// How far busy code reads ahead in search of an abort.
const MAX_LINES_AHEAD: usize = 256;

/// A callback that runs between commands has no time limit but this one.
const BACKGROUND_SLICE: Duration = Duration::from_secs(5);

pub struct Connection {
    socket: UnixStream,
    partial: RefCell<Vec<u8>>,
    lines: RefCell<VecDeque<String>>,
    /// The run whose code is executing, or 0.
    pub current_run: Cell<u32>,
    busy_since: Cell<Instant>,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        let (partial, lines, current_run) = Default::default();
        Self { socket, partial, lines, current_run, busy_since: Cell::new(Instant::now()) }
    }

    /// Blocks while the node is behind.
    pub fn write_line(&self, mut line: String) {
        line.push('\n');
        // If the node has gone, the next read ends the worker.
        let _ = (&self.socket).write_all(line.as_bytes());
    }

    pub fn say(&self, message: &ToNode) {
        self.write_line(serde_json::to_string(message).unwrap_or_default());
    }

    pub fn next_line(&self, timeout: Option<Duration>) -> io::Result<Option<String>> {
        if self.lines.borrow().is_empty() {
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], timeout.as_ref()))?;
            self.read()?;
        }
        self.busy_since.set(Instant::now());
        Ok(self.lines.borrow_mut().pop_front())
    }

    fn read(&self) -> io::Result<()> {
        let mut bytes = [0; 16 * 1024];
        let length = match recv(&self.socket, &mut bytes, RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(rustix::io::Errno::AGAIN) => 0,
            received => received?.0,
        };
        for piece in bytes[..length].split_inclusive(|byte| *byte == b'\n') {
            self.partial.borrow_mut().extend(piece);
            if piece.ends_with(b"\n") {
                self.lines.borrow_mut().push_back(String::from_utf8(self.partial.take()).map_err(io::Error::other)?);
            }
        }
        Ok(())
    }

    /// Asked by the interpreter every few thousand steps.
    pub fn should_interrupt(&self) -> bool {
        if self.lines.borrow().len() < MAX_LINES_AHEAD && self.read().is_err() {
            return true;
        }
        let abort = format!("{{\"abort\":{}}}\n", self.current_run.get());
        let interrupt = match self.current_run.get() {
            0 => self.busy_since.get().elapsed() > BACKGROUND_SLICE,
            _ => self.lines.borrow().contains(&abort),
        };
        if interrupt {
            // The prelude must be able to report it without being interrupted in turn.
            self.current_run.set(0);
            self.busy_since.set(Instant::now());
        }
        interrupt
    }
}
