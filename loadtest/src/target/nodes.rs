//! Nodes that the harness starts for itself.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fascicle_client::{Access, Client};
use fascicle_wire::cluster::{NodeStatus, Status};

use crate::Usage;
use crate::host::{Host, Server, Site};

const PROTECTED_WITHIN: Duration = Duration::from_secs(120);

/// How to start a node.
#[derive(Clone, Debug)]
pub struct Launch {
    pub binary: PathBuf,
    /// More arguments for `serve`.
    pub arguments: Vec<OsString>,
}

pub struct Nodes {
    launch: Launch,
    site: Rc<Site>,
    running: RefCell<Vec<Option<Server>>>,
    cpu_of_the_killed: Cell<Duration>,
}

impl Nodes {
    /// Starts the nodes, and with three or more waits until the cluster is protected.
    pub async fn form(host: &Host, launch: Launch, count: usize) -> Result<Self> {
        let running = RefCell::new((0..count).map(|_| None).collect());
        let nodes = Self { launch, site: host.site()?, running, cpu_of_the_killed: Cell::default() };
        nodes.start(0).await?;
        for index in 1..count {
            let invitation = nodes.command(&["cluster", "invite"]).await?;
            nodes.serve(index, &["--join", invitation.trim()]).await?;
        }
        nodes.settled(&Client::connect(&nodes.access(0)?).await?).await?;
        Ok(nodes)
    }

    pub fn count(&self) -> usize {
        self.running.borrow().len()
    }

    pub fn access(&self, index: usize) -> Result<Access> {
        Ok(Client::access(self.data(index))?)
    }

    /// Starts a node on the folder that it had.
    pub async fn start(&self, index: usize) -> Result<()> {
        self.serve(index, &[]).await
    }

    pub fn kill(&self, index: usize) {
        if let Some(server) = self.running.borrow_mut()[index].take() {
            self.cpu_of_the_killed.update(|cpu| cpu + server.usage().cpu);
        }
    }

    /// Fails if a node has ended by itself.
    pub fn check(&self) -> Result<()> {
        self.running.borrow_mut().iter_mut().flatten().try_for_each(Server::check)
    }

    pub fn usage(&self) -> Usage {
        let killed = Usage { cpu: self.cpu_of_the_killed.get(), resident_bytes: 0 };
        self.running.borrow().iter().flatten().fold(killed, |sum, server| sum + server.usage())
    }

    pub fn pids(&self) -> Vec<u32> {
        self.running.borrow().iter().flatten().map(Server::pid).collect()
    }

    /// The index of the node that owns a thread whose id it minted. The end of such an id names its shard.
    pub fn owner(&self, status: &Status, minted: &str) -> Result<usize> {
        let shard = usize::from_str_radix(minted.rsplit('-').next().unwrap_or_default(), 16)?;
        let leader = status.shards.get(shard).and_then(|shard| shard.leader);
        self.index_of(status.nodes.iter().find(|node| Some(node.id) == leader).context("a shard has no leader")?)
    }

    pub(super) fn index_of(&self, node: &NodeStatus) -> Result<usize> {
        (0..self.count())
            .find(|&index| self.access(index).is_ok_and(|access| access.quic.first() == Some(&node.address)))
            .with_context(|| format!("the node at {} is none of those that were started", node.address))
    }

    /// The cluster's status, once it could lose a node. A smaller cluster has none worth waiting for.
    pub(super) async fn settled(&self, client: &Client) -> Result<Option<Status>> {
        let deadline = Instant::now() + PROTECTED_WITHIN;
        while self.count() >= 3 {
            // Until it is settled, leaders are still being spread.
            let why = match client.get::<Status>("/v1/cluster").await {
                Ok(status) if status.protected && status.settled => return Ok(Some(status)),
                Ok(status) => status.summary,
                Err(fault) if fault.code.is_transient() => fault.to_string(),
                Err(fault) => return Err(fault).context("cannot get the cluster's status"),
            };
            self.check()?;
            ensure!(Instant::now() < deadline, "the cluster had not settled after {PROTECTED_WITHIN:?}. {why}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(None)
    }

    /// Deploys an agent whose provider is at `base_url`, with `more` at the end of its `agent.toml`.
    pub async fn deploy(&self, name: &str, base_url: &str, more: &str) -> Result<()> {
        let config = format!(
            "name = {name:?}\n[engine]\nprovider = \"openai\"\nmodel = \"loadtest\"\nbase_url = {base_url:?}\n\
             api_key_env = \"LOADTEST_KEY\"\n{more}"
        );
        let folder = self.site.path("agent");
        std::fs::create_dir_all(&folder)?;
        std::fs::write(folder.join("agent.toml"), config)?;
        std::fs::write(folder.join(".env"), "LOADTEST_KEY=none\n")?;
        self.command(&["deploy", &folder.to_string_lossy()]).await.map(drop)
    }

    /// Runs a client command against the first node, and returns what it printed.
    async fn command(&self, words: &[&str]) -> Result<String> {
        let output = tokio::process::Command::from(self.fascicle(words, 0)).kill_on_drop(true).output().await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`fascicle {}` failed: {}", words.join(" "), complaint.trim());
        Ok(String::from_utf8(output.stdout)?)
    }

    async fn serve(&self, index: usize, more: &[&str]) -> Result<()> {
        // The node writes it anew once it can serve.
        let _ = std::fs::remove_file(self.data(index).join("client.json"));
        let mut command = self.fascicle(&["serve"], index);
        command.args(["--listen", "127.0.0.1:0"]).args(more).args(&self.launch.arguments);
        let mut server = self.site.spawn(&format!("node{index}"), &mut command)?;
        server.started(async || self.access(index).ok()).await.context("cannot start a node")?;
        self.running.borrow_mut()[index] = Some(server);
        Ok(())
    }

    /// A command that works on this node's folder.
    pub fn fascicle(&self, words: &[&str], index: usize) -> Command {
        let mut command = Command::new(&self.launch.binary);
        // The user's settings could point a test node at their real data or cluster.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FASCICLE_")) {
            command.env_remove(name);
        }
        command.args(words).arg("--data").arg(self.data(index));
        command
    }

    fn data(&self, index: usize) -> PathBuf {
        self.site.path(&format!("node{index}"))
    }
}
