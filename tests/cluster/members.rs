//! Nodes that join, move, leave and die.

use std::path::PathBuf;

use fascicle_wire::cluster::{Standing, Status};
use serde_json::json;

use crate::disks::erasure::files_with;
use crate::rig::{Cluster, History, Node, custom, run, until};

fn replicas(status: &Status) -> Vec<usize> {
    status.nodes.iter().map(|node| node.replicas).collect()
}

fn leads(status: &Status) -> Vec<usize> {
    status.nodes.iter().map(|node| node.leads).collect()
}

fn is_even(counts: &[usize]) -> bool {
    counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cluster_grows_from_one_to_five_under_load() {
    let mut cluster =
        Cluster::start_with(1, |launch| launch.flags(["--checkpoint-bytes", "65536", "--shards", "5"])).await;
    let mut history = History::start(&cluster.nodes, 3).await;
    // Enough that the Raft log is purged, so that those who join need snapshots.
    let bulk = cluster.nodes[0].plain_thread().await;
    for _ in 0..4 {
        cluster.nodes[0].append(&bulk, "x".repeat(100_000)).await;
    }

    cluster.grow().await;
    let two = cluster.settled().await;
    assert!(!two.protected && two.summary.starts_with("Unprotected"), "{two:?}");
    assert!(two.shards.iter().all(|shard| shard.voters == [1] && shard.learners == [2]), "{two:?}");
    assert!(cluster.nodes[1].output().contains("snapshot"));

    cluster.grow().await;
    history.use_nodes(&cluster.nodes);
    let three = cluster.settled().await;
    assert!(three.protected && replicas(&three) == [5; 3] && is_even(&leads(&three)), "{three:?}");

    cluster.grow().await;
    cluster.grow().await;
    history.use_nodes(&cluster.nodes);
    let five = cluster.settled().await;
    assert!(five.protected && replicas(&five) == [3; 5] && leads(&five) == [1; 5], "{five:?}");

    cluster.nodes[0].kill();
    history.advances().await;
    assert_eq!(cluster.nodes[4].entries(&bulk).await.len(), 5);
    history.check(&cluster.nodes[1..]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_slow_node_joins_during_a_partition_and_the_lost_one_is_replaced() {
    let mut cluster = Cluster::start_with(3, |launch| launch.flags(["--replace-after-s", "5"])).await;
    let mut history = History::start(&cluster.nodes, 3).await;
    cluster.network.isolate(0);
    cluster.network.degrade(0.05, std::time::Duration::from_millis(40));
    cluster.grow().await;
    cluster.network.isolate(0);
    history.use_nodes(&cluster.nodes);
    let replaced = cluster.status("a replacement", |status| status.protected && status.nodes[0].replicas == 0).await;
    assert!(replaced.shards.iter().all(|shard| shard.voters == [2, 3, 4]), "{replaced:?}");

    // It comes back believing that it is a voter.
    cluster.network.heal();
    history.advances().await;
    assert!(is_even(&replicas(&cluster.settled().await)));
    history.check(&cluster.nodes).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_moves_to_a_new_address_and_a_wiped_one_returns_as_another() {
    let few = || Node::launch().flags(["--shards", "3"]);
    let mut nodes = vec![few().start().await];
    for _ in 0..2 {
        let invitation = nodes[0].cli(&["cluster", "invite"]).await.ok();
        nodes.push(few().flags(["--join", &invitation]).start().await);
    }
    let mut cluster = Cluster::of(nodes);
    let before = cluster.settled().await;
    let mut history = History::start(&cluster.nodes, 3).await;

    cluster.nodes[1].launch.flags.extend(["--listen", "127.0.0.2:0"].map(Into::into));
    cluster.nodes[1].restart().await;
    history.use_nodes(&cluster.nodes);
    cluster.status("the new address", |now| now.protected && now.nodes[1].peer_address.starts_with("127.0.0.2:")).await;

    cluster.nodes[2].kill();
    std::fs::remove_dir_all(cluster.nodes[2].data()).unwrap();
    let (address, invitation) = (&before.nodes[2].peer_address, cluster.nodes[0].invitation().await);
    cluster.nodes[2].launch.flags = ["--peer-listen", address, "--join", &invitation].map(Into::into).into();
    cluster.nodes[2].restart().await;
    history.use_nodes(&cluster.nodes);
    cluster.status("its votes", |now| now.protected && now.shards.iter().all(|shard| shard.voters == [1, 2, 4])).await;

    cluster.nodes[2].cli(&["cluster", "remove", "3"]).await.ok();
    assert!(cluster.settled().await.nodes.iter().map(|node| node.id).eq([1, 2, 4]));
    history.advances().await;
    history.check(&cluster.nodes).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nodes_are_drained_and_removed_down_to_the_last() {
    let mut cluster = Cluster::start_with(4, |launch| launch.flags(["--shards", "4"])).await;
    let mut history = History::start(&cluster.nodes[3..], 3).await;
    cluster.nodes[1].cli(&["cluster", "drain", "1"]).await.ok();
    let drained = cluster.settled().await;
    assert_eq!((drained.nodes[0].standing, drained.protected), (Standing::Draining, true));
    assert_eq!(replicas(&drained), [0, 4, 4, 4]);
    cluster.nodes[1].cli(&["cluster", "drain", "1", "--undo"]).await.ok();
    assert_eq!(replicas(&cluster.settled().await), [3; 4]);

    // The first through itself.
    for (index, through) in [(0, 0), (1, 3), (2, 3)] {
        assert!(!files_with(&cluster.nodes[index], "PRIVATE KEY").is_empty());
        cluster.nodes[through].cli(&["cluster", "remove", &(index + 1).to_string()]).await.ok();
        assert!(!cluster.nodes[index].exited().await.success());
        assert_eq!(files_with(&cluster.nodes[index], "PRIVATE KEY"), [] as [PathBuf; 0]);
        history.advances().await;
    }
    let last = &cluster.nodes[3];
    last.cli(&["cluster", "remove", "4"]).await.failed("the last node");
    last.cli(&["cluster", "drain", "9"]).await.failed("no node 9");
    let table = last.cli(&["cluster", "status"]).await.ok();
    assert!(table.contains("Unprotected") && table.contains("active"), "{table}");
    run(cluster.nodes[0].launch.command()).await.failed("node 1 was removed");
    assert!(cluster.nodes[0].data().join("log").exists());
    history.check(&cluster.nodes[3..]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn with_two_nodes_only_the_second_may_fail() {
    let mut cluster = Cluster::start(2).await;
    let thread = cluster.nodes[1].plain_thread().await;
    cluster.nodes[1].kill();
    assert_eq!(cluster.nodes[0].append(&thread, "without the second").await, 2);
    cluster.restart(1).await;
    cluster.settled().await;
    cluster.nodes[0].kill();
    let path = format!("/v1/threads/{thread}/entries");
    until("the refusal to name the cause", async || {
        let answer = cluster.nodes[1].post(&path, json!([custom("without the first")])).await;
        assert_eq!(answer.status, 503);
        answer.body.to_string().contains("reaches 0 of its 1").then_some(())
    })
    .await;
}
