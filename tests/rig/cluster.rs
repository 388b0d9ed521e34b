//! Several nodes that have joined one another, over a [`Network`] that a test can disturb.

use std::path::Path;
use std::time::Duration;

use fascicle_wire::cluster::Status;
use futures_util::future::select_ok;
use serde_json::{Value, json};

use super::{Answer, Http, Launch, Network, Node, until};

/// `nodes[i]` has the id `i + 1`, unless an admitted node was never started.
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub network: Network,
    configure: Box<dyn Fn(Launch) -> Launch>,
}

impl Cluster {
    /// Returns once the replicas and leaders are in their places.
    pub async fn start(size: usize) -> Self {
        Self::start_with(size, |launch| launch).await
    }

    /// `configure` is applied to every node, also to those that join later. There are three shards unless it passes
    /// `--shards`, since an unoptimised node spends a hundredth of a core on each idle group.
    pub async fn start_with(size: usize, configure: impl Fn(Launch) -> Launch + 'static) -> Self {
        let mut cluster = Self { configure: Box::new(configure), ..Self::of(Vec::new()) };
        for _ in 0..size {
            cluster.grow().await;
        }
        cluster.settled().await;
        cluster
    }

    /// Nodes that reach one another directly.
    pub fn of(nodes: Vec<Node>) -> Self {
        Self { nodes, network: Network::new(1), configure: Box::new(|launch| launch) }
    }

    /// Adds a node, invited by the newest.
    pub async fn grow(&mut self) {
        let mut launch = (self.configure)(Node::launch().env("FASCICLE_SHARDS", "3"))
            .flags(["--peer-advertise", &self.network.attach()]);
        if let Some(host) = self.nodes.last() {
            launch = launch.flags(["--join", &host.invitation().await]);
        }
        let data = launch.data();
        let (node, ()) = tokio::join!(launch.start(), locate(&self.network, self.nodes.len(), &data));
        self.nodes.push(node);
    }

    /// Kills a node if it runs, and starts it again.
    pub async fn restart(&mut self, index: usize) {
        self.nodes[index].restart().await;
        locate(&self.network, index, &self.nodes[index].data()).await;
    }

    /// The first status, from any node, that passes.
    pub async fn status(&self, what: &str, passes: impl Fn(&Status) -> bool) -> Status {
        let ask = async |node: &Node| {
            let answer =
                tokio::time::timeout(Duration::from_secs(3), Answer::try_of(node.request("GET", "/v1/cluster")));
            let answer = answer.await.ok().and_then(Result::ok).filter(|answer| answer.status == 200).ok_or(())?;
            Some(serde_json::from_value(answer.body).unwrap()).filter(&passes).ok_or(())
        };
        until(what, async || {
            let passed = select_ok(self.nodes.iter().map(|node| Box::pin(ask(node)))).await;
            if passed.is_err() {
                // A status is work for every node.
                tokio::time::sleep(Duration::from_millis(300)).await;
            }
            Some(passed.ok()?.0)
        })
        .await
    }

    pub async fn protected(&self) -> Status {
        self.status("protection", |status| status.protected).await
    }

    /// Waits until every member is up and nothing is left to move.
    pub async fn settled(&self) -> Status {
        self.status("the cluster to settle", |status| status.settled && status.nodes.iter().all(|node| node.live)).await
    }

    /// The index of the node that leads a thread's shard. The thread's id must be one that a node minted.
    pub async fn owner(&self, thread: &str) -> usize {
        let leader = |status: &Status| status.shards[shard_of(thread)].leader;
        leader(&self.status("an owner", |status| leader(status).is_some()).await).unwrap() as usize - 1
    }
}

pub fn shard_of(minted: &str) -> usize {
    usize::from_str_radix(&minted[minted.len() - 2..], 16).unwrap()
}

async fn locate(network: &Network, index: usize, data: &Path) {
    let stored = async || serde_json::from_slice::<Value>(&std::fs::read(data.join("peer-port.json")).ok()?).ok();
    network.locate(index, until("a peer port", stored).await["content"].as_u64().unwrap() as u16);
}

impl Http {
    /// [`Self::insist`], for a post that must succeed.
    pub async fn patiently(&self, path: &str, body: Value) -> Value {
        self.insist("POST", path, Some(body)).await.ok()
    }

    /// Creates a thread with no agent.
    pub async fn plain_thread(&self) -> String {
        self.patiently("/v1/threads", json!({})).await["id"].as_str().unwrap().into()
    }

    pub async fn invitation(&self) -> String {
        self.patiently("/v1/cluster/invitations", json!({})).await["invitation"].as_str().unwrap().into()
    }
}
