//! A server that is a program. It runs in a capsule of its own, and so ends with the node however that ends.

use std::sync::Arc;
use std::time::Duration;

use fascicle_capsule::{Excerpt, Exit, Masker, Process, ProcessEvent, Spawn, Stream};
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::net::unix::pipe;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Server;
use crate::capsule::Capsules;

const BUFFER_BYTES: usize = 64 << 10;
const STDERR_BYTES: usize = 2 << 10;
const EXIT_WAIT: Duration = Duration::from_secs(5);

/// Dropping it ends the program, with SIGTERM first.
pub(super) struct Program {
    account: Arc<Mutex<Account>>,
    pub exited: CancellationToken,
    _stop: DropGuard,
}

struct Account {
    stderr: Excerpt,
    masker: Masker,
    exit: Option<Exit>,
}

impl Program {
    /// It comes with the program's stdout and stdin.
    pub async fn start(server: &Server, capsules: &Capsules) -> Result<(Self, (DuplexStream, pipe::Sender)), String> {
        let trial = capsules.trial(capsules.vetted(server.sandbox.clone(), server.is_workspace_named).await?)?;
        let spawn = Spawn { command: server.settings.command_line(), ..Spawn::default() };
        let mut process = trial.capsule.spawn(spawn).await.map_err(|error| error.to_string())?;
        let stdin = process.take_stdin().expect("a new process has one");
        let (stdout, writer) = tokio::io::duplex(BUFFER_BYTES);
        let account = Account { stderr: Excerpt::new(STDERR_BYTES), masker: server.secrets.masker(), exit: None };
        let (account, exited, stop) =
            (Arc::new(Mutex::new(account)), CancellationToken::new(), CancellationToken::new());
        let program = Self { account: account.clone(), exited: exited.clone(), _stop: stop.clone().drop_guard() };
        let name = server.name.clone();
        tokio::spawn(async move {
            if stop.run_until_cancelled(relay(&name, &mut process, writer, &account)).await.is_none() {
                process.terminate();
                while !matches!(process.next().await, ProcessEvent::Exit(_)) {}
            }
            exited.cancel();
            trial.capsule.stop().await;
            // Its folder can hold a package manager's whole cache.
            tokio::task::spawn_blocking(|| drop(trial));
        });
        Ok((program, (stdout, stdin)))
    }

    /// For after a failed exchange, since a write can fail a moment before the exit is known.
    pub async fn await_exit(&self) {
        tokio::time::timeout(EXIT_WAIT, self.exited.cancelled()).await.ok();
    }

    /// Why it failed: how it exited, or else `symptom`. What it wrote to stderr follows.
    pub fn explain(&self, symptom: String) -> String {
        let account = self.account.lock();
        let cause = match &account.exit {
            Some(Exit { reason: Some(reason), .. }) => format!("it was killed: {reason}"),
            Some(Exit { code, .. }) => format!("it exited with code {code}"),
            None => symptom,
        };
        match account.stderr.clone().finish().trim() {
            "" => cause,
            stderr => format!("{cause}, and wrote: {stderr}"),
        }
    }
}

/// The exit is recorded before `stdout` closes, which is what fails the calls that wait.
async fn relay(server: &str, process: &mut Process, mut stdout: DuplexStream, account: &Mutex<Account>) {
    loop {
        match process.next().await {
            // A write fails only when the connection has closed, and then the program is about to be stopped.
            ProcessEvent::Output(Stream::Stdout, text) => drop(stdout.write_all(text.as_bytes()).await),
            ProcessEvent::Output(Stream::Stderr, text) => {
                let Account { stderr, masker, .. } = &mut *account.lock();
                let masked = masker.push(&text);
                tracing::debug!(server, stderr = masked, "an MCP server wrote");
                stderr.push(&masked);
            }
            ProcessEvent::Exit(ended) => {
                let Account { stderr, masker, exit } = &mut *account.lock();
                stderr.push(&masker.finish());
                return *exit = Some(ended);
            }
        }
    }
}
