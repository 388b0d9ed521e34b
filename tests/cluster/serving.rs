//! Any node takes any request.

use fascicle_wire::cluster::Status;
use serde_json::json;

use crate::rig::{Cluster, custom, kind, seq, shard_of};

fn feeds(status: &Status) -> usize {
    status.nodes.iter().map(|node| node.feeds).sum()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_with_no_replica_serves_its_subscribers_from_one_feed() {
    let mut cluster = Cluster::start_with(4, |launch| launch.flags(["--shards", "4"])).await;
    let thread = cluster.nodes[0].plain_thread().await;
    let path = format!("/v1/threads/{thread}/entries");
    let shard = cluster.settled().await.shards.remove(shard_of(&thread));
    let outsider = cluster.nodes[(1..=4).position(|id| !shard.voters.contains(&id)).unwrap()].clone();

    let mut streams = Vec::new();
    for _ in 0..5 {
        streams.push(outsider.stream(&thread, "after=1").await);
    }
    outsider.patiently(&path, json!([custom("first")])).await;
    cluster.status("one feed", |status| feeds(status) == 1).await;
    // The feed follows the thread to its next owner, and carries an entry that no tail can hold.
    let owner = cluster.owner(&thread).await;
    cluster.nodes[owner].kill();
    outsider.patiently(&path, json!([custom("x".repeat(5 << 20))])).await;
    outsider.patiently(&format!("/v1/threads/{thread}/close"), json!({})).await;
    for stream in &mut streams {
        let seen = [stream.entry().await, stream.entry().await, stream.entry().await];
        assert_eq!((seen.each_ref().map(seq), kind(&seen[2])), ([2, 3, 4], "thread:end"));
    }
    drop(streams);
    cluster.status("the feed to end", |status| feeds(status) == 0).await;

    assert_eq!(outsider.insist("GET", "/v1/threads", None).await.ok()["threads"][0]["id"], thread);
    outsider.insist("GET", &format!("{path}?after=99"), None).await.refused(400, "4");
    outsider.insist("DELETE", &format!("/v1/threads/{thread}"), None).await.ok();
    outsider.insist("GET", &path, None).await.refused(410, "");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_reader_resumes_on_another_node_with_the_next_entry() {
    let cluster = Cluster::start(3).await;
    let [one, two, three] = &cluster.nodes[..] else { unreachable!() };
    let thread = one.plain_thread().await;
    let path = format!("/v1/threads/{thread}/entries");
    let append = async {
        for number in 2..=30 {
            one.patiently(&path, json!([custom(number)])).await;
        }
    };
    let read = async {
        let mut stream = two.stream(&thread, "").await;
        for expected in 1..=30 {
            assert_eq!(seq(&stream.entry().await), expected);
            if expected == 10 {
                stream = three.with_header("last-event-id", "10").stream(&thread, "").await;
            }
        }
    };
    tokio::join!(append, read);
    for node in &cluster.nodes {
        node.insist("GET", &format!("/v1/threads/{thread}/stream?after=31"), None).await.refused(400, "30");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_that_is_stopped_hands_its_shards_over_first() {
    let mut cluster = Cluster::start(3).await;
    assert!(cluster.nodes[0].stop().await.success());
    assert!(cluster.nodes[0].output().contains("handed over 1 of 1 shards"), "{}", cluster.nodes[0].output());
    let after =
        cluster.status("the new leaders", |status| status.shards.iter().all(|shard| shard.leader.is_some())).await;
    assert!(!after.protected && after.nodes[0].leads == 0, "{after:?}");
}
