//! Under the history checker, with a ledger's load beside it to bring on checkpoints and purges.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::backup::{back_up, restored};
use super::ledger::Ledger;
use super::{busy, history_files, largest, segments};
use crate::rig::{Cluster, DiskFault, History, Launch, Node, cut_in_half, flip_a_bit, run, until};

struct Trial {
    cluster: Cluster,
    history: History,
    ledger: Ledger,
}

impl Trial {
    async fn start() -> Self {
        Self::start_with(busy).await
    }

    async fn start_with(configure: fn(Launch) -> Launch) -> Self {
        let cluster = Cluster::start_with(3, configure).await;
        let (history, ledger) = (History::start(&cluster.nodes, 2).await, Ledger::open(&cluster.nodes[0]).await);
        let mut trial = Self { cluster, history, ledger };
        trial.load().await;
        trial
    }

    async fn load(&mut self) {
        self.ledger.start_load(&self.cluster.nodes[0]).await;
        self.ledger.grows_by(600).await;
        self.ledger.stop_load().await;
    }

    /// A node that leads a shard in use.
    async fn leader(&self) -> usize {
        self.cluster.owner(&self.history.threads[0]).await
    }

    /// Flips a bit in an entry that nobody is reading. False if no checkpoint has stored it yet.
    fn harm_history(&self, victim: usize) -> bool {
        let text = self.ledger.early_text();
        let flip = |file: &PathBuf| {
            let at = std::fs::read(file).ok()?.windows(text.len()).position(|found| found == text.as_bytes())?;
            File::options().write(true).open(file).ok()?.write_all_at(&[text.as_bytes()[0] ^ 4], at as u64).ok()
        };
        history_files(&self.cluster.nodes[victim]).iter().filter_map(flip).count() > 0
    }

    /// Starts a node whose storage is damaged, and waits until a new id has taken the place of its old one.
    async fn rebuild(&mut self, victim: usize) {
        self.cluster.restart(victim).await;
        let is_rebuilt = |status: &fascicle_wire::cluster::Status| {
            status.nodes.len() == 3 && status.nodes.iter().all(|node| node.id != victim as u64 + 1)
        };
        self.cluster.status("the node to be rebuilt", is_rebuilt).await;
        let node = &self.cluster.nodes[victim];
        assert!(node.output().contains("is being rebuilt from its peers"));
        assert!(node.data().join(format!("damaged-node-{}/log/raft/mark", victim + 1)).exists());
        self.history.use_nodes(&self.cluster.nodes);
    }

    async fn check(mut self) {
        self.cluster.protected().await;
        self.cluster.settled().await;
        self.history.advances().await;
        self.history.check(&self.cluster.nodes).await;
        for node in &self.cluster.nodes {
            assert_eq!(self.ledger.audit(node).await, Ok(()));
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_power_loss_on_every_node_at_once_loses_nothing() {
    let mut trial = Trial::start().await;
    for _ in 0..2 {
        trial.ledger.start_load(&trial.cluster.nodes[0]).await;
        trial.ledger.grows_by(fastrand::usize(50..300)).await;
        trial.cluster.nodes.iter().for_each(|node| node.signal(rustix::process::Signal::KILL));
        trial.cluster.nodes.iter_mut().for_each(|node| node.lose_power());
        trial.ledger.stop_load().await;
        futures_util::future::join_all(trial.cluster.nodes.iter_mut().map(|node| node.restart())).await;
        trial.history.advances().await;
    }
    trial.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_whose_raft_log_is_cut_is_rebuilt_from_its_peers() {
    let mut trial = Trial::start().await;
    let victim = trial.leader().await;
    trial.cluster.nodes[victim].kill();
    cut_in_half(&largest(segments(&trial.cluster.nodes[victim])));
    trial.rebuild(victim).await;
    trial.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_that_starts_with_damaged_history_stops_unasked_and_is_rebuilt() {
    let mut trial = Trial::start().await;
    assert!(trial.cluster.nodes[1].stop().await.success());
    assert!(trial.harm_history(1));
    trial.cluster.restart(1).await;
    assert!(!trial.cluster.nodes[1].exited().await.success());
    trial.rebuild(1).await;
    trial.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn two_leaders_whose_history_rots_give_way_and_are_rebuilt_in_turn_while_writes_go_on() {
    let mut trial = Trial::start_with(|launch| busy(launch).flags(["--scan-every=1s"])).await;
    for victim in [1, 2] {
        until("a checkpoint", async || trial.harm_history(victim).then_some(())).await;
    }
    let nodes = &mut trial.cluster.nodes;
    let first = until("one to stop", async || [1, 2].into_iter().find(|victim| !nodes[*victim].is_running())).await;
    let second = 3 - first;
    let only_the_whole_one_leads = |status: &fascicle_wire::cluster::Status| {
        status.summary.contains(&format!("Node {} has damaged history", second + 1))
            && status.shards.iter().chain([&status.metadata]).all(|group| group.leader == Some(1))
    };
    trial.cluster.status("the whole node to lead", only_the_whole_one_leads).await;
    trial.history.advances().await;
    // The other is needed for the majority, and gives no reader its damaged copy.
    assert_eq!(trial.ledger.audit(&trial.cluster.nodes[second]).await, Ok(()));
    assert!(trial.cluster.nodes[second].is_running());

    trial.rebuild(first).await;
    assert!(!trial.cluster.nodes[second].exited().await.success());
    trial.rebuild(second).await;
    trial.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_damaged_node_never_helps_to_elect_one_that_lacks_entries() {
    let mut trial = Trial::start().await;
    // Only the first two nodes have what follows, and then only the first has it whole.
    trial.cluster.nodes[2].kill();
    trial.load().await;
    trial.cluster.nodes[..2].iter_mut().for_each(|node| node.kill());
    let damaged = largest(segments(&trial.cluster.nodes[1]));
    flip_a_bit(&damaged);
    trial.cluster.restart(2).await;
    let refused = run(trial.cluster.nodes[1].launch.command()).await;
    assert!(!refused.status.success() && refused.stderr.contains("cannot rebuild this one now"), "{refused:?}");
    assert!(damaged.exists());

    trial.cluster.restart(0).await;
    trial.rebuild(1).await;
    trial.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_leader_whose_disk_hangs_or_fills_gives_way_and_catches_up() {
    let mut trial = Trial::start().await;
    for fault in [DiskFault::Hung, DiskFault::Full] {
        let victim = trial.leader().await;
        trial.cluster.nodes[victim].break_disk(fault);
        let leads_nothing = |status: &fascicle_wire::cluster::Status| {
            status.shards.iter().all(|shard| shard.leader.is_some_and(|leader| leader != victim as u64 + 1))
        };
        trial.cluster.status("other leaders", leads_nothing).await;
        trial.history.advances().await;
        trial.cluster.nodes[victim].mend_disk(fault);
        trial.cluster.settled().await;
    }
    trial.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_clusters_backup_under_load_holds_all_that_was_acknowledged_and_can_grow_again() {
    let cluster = Cluster::start_with(3, busy).await;
    let (mut before, mut during) = (Ledger::open(&cluster.nodes[0]).await, Ledger::open(&cluster.nodes[0]).await);
    before.start_load(&cluster.nodes[0]).await;
    before.grows_by(400).await;
    before.stop_load().await;
    during.start_load(&cluster.nodes[1]).await;
    during.grows_by(50).await;
    let file = back_up(&cluster.nodes[2]).await;
    during.stop_load().await;

    let copy = restored(&file).await;
    assert_eq!(before.audit(&copy).await, Ok(()));
    assert_eq!(copy.get("/v1/cluster").await.ok()["nodes"].as_array().unwrap().len(), 1);
    let joiner = Node::launch().flags(["--join", &copy.invitation().await]).start().await;
    assert_eq!(before.audit(&joiner).await, Ok(()));
}
