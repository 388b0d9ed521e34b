//! A `fascicle serve` process, and the command line.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use fascicle_client::{Access, Client};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{Http, Provider, until, within};

/// The binary under test, with none of the settings or proxies of whoever runs the tests. `FASCICLE_BINARY` names
/// another, such as a release build.
pub fn fascicle() -> Command {
    let mut command =
        Command::new(std::env::var_os("FASCICLE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_fascicle").into()));
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("FASCICLE_") || upper.ends_with("_PROXY") || upper.ends_with("_API_KEY") {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null());
    command
}

/// A command that has exited.
#[derive(Debug)]
pub struct Ran {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

pub async fn run(command: Command) -> Ran {
    let output = within("a command", tokio::process::Command::from(command).kill_on_drop(true).output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { status: output.status, stdout: text(output.stdout), stderr: text(output.stderr) }
}

impl Ran {
    /// Its stdout.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.status.success(), "{self:?}");
        self.stdout
    }

    /// Checks for a failure with one line that holds `cause`.
    #[track_caller]
    pub fn failed(&self, cause: &str) {
        let is_one_line = self.stderr.lines().count() == 1;
        assert!(!self.status.success() && is_one_line && self.stderr.contains(cause), "expected {cause:?}: {self:?}");
    }
}

pub fn write_files(dir: &Path, files: &[(&str, &str)]) {
    for (name, text) in files {
        fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
        fs::write(dir.join(name), text).unwrap();
    }
}

/// Every file in a folder, at any depth.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// How a node is started, each time.
pub struct Launch {
    /// Holds `data/`, `agent/` and the node's output.
    root: TempDir,
    pub flags: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
}

impl Launch {
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.flags.extend(flags.into_iter().map(|flag| flag.as_ref().into()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Serves the agent `helper`, which talks to `provider`. `toml` goes at the end of its `agent.toml`.
    pub fn agent(self, provider: &Provider, toml: &str, files: &[(&str, &str)]) -> Self {
        let dir = self.root().join("agent");
        write_files(&dir, &[("agent.toml", &(provider.agent_toml("helper") + toml))]);
        write_files(&dir, files);
        self.flags([Path::new("--agent"), &dir]).env(Provider::KEY_ENV, Provider::KEY)
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn data(&self) -> PathBuf {
        self.root().join("data")
    }

    /// The `serve` command. Pass it to [`run`] to see a start refused.
    pub fn command(&self) -> Command {
        let mut command = fascicle();
        command.arg("serve").arg("--data").arg(self.data()).args(&self.flags);
        command.env("FASCICLE_LISTEN", "127.0.0.1:0").envs(self.env.iter().cloned());
        command
    }

    /// Returns once the node serves.
    pub async fn start(self) -> Node {
        let mut node = Node { process: self.spawn(), http: None, launch: self };
        node.await_access().await;
        node
    }

    fn spawn(&self) -> Child {
        fs::remove_file(self.data().join("client.json")).ok();
        let output = File::options().create(true).append(true).open(self.root().join("output")).unwrap();
        self.command().stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap()
    }
}

/// A node's process and folder. It dereferences to its HTTP API, with the root token.
pub struct Node {
    pub launch: Launch,
    process: Child,
    http: Option<Http>,
}

impl Node {
    pub fn launch() -> Launch {
        Launch { root: tempfile::tempdir().unwrap(), flags: Vec::new(), env: Vec::new() }
    }

    /// A node with default settings, on a free port.
    pub async fn start() -> Self {
        Self::launch().start().await
    }

    /// A node whose agent `helper` talks to `provider`.
    pub async fn with_agent(provider: &Provider) -> Self {
        Self::launch().agent(provider, "", &[]).start().await
    }

    pub fn data(&self) -> PathBuf {
        self.launch.data()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// A line of `/proc/PID/status`, such as `VmRSS`.
    pub fn memory_kib(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"));
        line.unwrap().trim().parse().unwrap()
    }

    /// All that the node has printed, over all its starts.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.launch.root().join("output")).unwrap_or_default()).into()
    }

    pub fn access(&self) -> Access {
        Client::access(self.data()).unwrap()
    }

    /// A new QUIC connection, with the root token.
    pub async fn client(&self) -> Client {
        self.client_with(&self.token).await
    }

    pub async fn client_with(&self, token: &str) -> Client {
        within("a connection", Client::connect(&Access { token: token.into(), ..self.access() })).await.unwrap()
    }

    /// A client command, pointed at this node.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = fascicle();
        command.args(words).arg("--data").arg(self.data());
        command
    }

    pub async fn cli(&self, words: &[&str]) -> Ran {
        run(self.command(words)).await
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// SIGKILL. It does nothing to a node that has exited.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// SIGTERM.
    pub async fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exited().await
    }

    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    pub async fn exited(&mut self) -> ExitStatus {
        until("the node to exit", async || self.process.try_wait().unwrap()).await
    }

    /// Kills the node if it runs, and starts it again on the same folder.
    pub async fn restart(&mut self) {
        self.kill();
        self.process = self.launch.spawn();
        self.await_access().await;
    }

    async fn await_access(&mut self) {
        let access = until("client.json", async || {
            // A node that finds damage exits soon after it has begun to serve.
            let (is_running, access) = (self.is_running(), Client::access(self.data()).ok());
            assert!(is_running || access.is_some(), "the node exited");
            access
        })
        .await;
        self.http = Some(Http::new(&access.http, &access.token));
    }
}

impl Deref for Node {
    type Target = Http;

    fn deref(&self) -> &Http {
        self.http.as_ref().expect("the node has started")
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            eprintln!("--- the end of a node's output ---\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}
