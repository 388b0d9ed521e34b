//! Hosted agents, when requests come through several nodes and owners are lost.

use std::sync::Arc;

use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Cluster, Gate, Http, Provider, Reply, answer, assert_sound, kinds, payloads, says, until};

/// Three nodes, and a thread of the agent `helper`.
async fn start(provider: &Arc<Provider>) -> (Cluster, String) {
    let provider = provider.clone();
    let cluster = Cluster::start_with(3, move |launch| launch.agent(&provider, "", &[])).await;
    let created = cluster.nodes[0].patiently("/v1/threads", json!({"agent": "helper"})).await;
    (cluster, created["id"].as_str().unwrap().into())
}

async fn send(node: &Http, thread: &str, content: &str) -> String {
    let accepted = node.patiently(&format!("/v1/threads/{thread}/messages"), json!({"content": content})).await;
    accepted["invocationId"].as_str().unwrap().into()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn posts_through_two_nodes_run_in_turn_and_a_cancel_through_a_third_ends_one() {
    let provider = Provider::start([Reply::new().text("partial").hang()]).await.into();
    let (cluster, thread) = start(&provider).await;
    let [one, two, three] = &cluster.nodes[..] else { unreachable!() };
    let path = format!("/v1/threads/{thread}/messages");
    let post = async |node: &Http, key: &str| node.with_key(key).patiently(&path, json!({"content": key})).await;
    let (a, b) = tokio::join!(post(one, "a"), post(two, "b"));
    assert_eq!(post(three, "a").await, a);
    let mut posts = [a, b];
    posts.sort_by_key(|accepted| accepted["seq"].as_u64());
    let [first, second] = posts.each_ref().map(|accepted| accepted["invocationId"].as_str().unwrap());

    let log = one.wait_for(&thread, "axon:agent:message:delta").await;
    assert_eq!((payloads(&log, "input:queued").len(), payloads(&log, "pathway:start").len()), (2, 1));
    let bystander = &cluster.nodes[(cluster.owner(&thread).await + 1) % 3];
    bystander.patiently(&format!("/v1/threads/{thread}/cancel"), json!({})).await;
    two.ended(&thread, first, "pathway:abort").await;
    let log = three.ended(&thread, second, "pathway:complete").await;
    assert_eq!(payloads(&log, "axon:agent:message")[0]["content"], "partial");
    until("the provider's request to close", async || (provider.open_responses() == 0).then_some(())).await;
    assert_sound(&log);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_owner_frozen_past_its_lease_appends_nothing_and_starts_nothing() {
    let gate = Gate::default();
    let stale = Reply::new().text("begun").wait(&gate).text("stale").finish("stop");
    let provider = Provider::start([stale, says(["resumed"]), says(["queued"])]).await.into();
    let (cluster, thread) = start(&provider).await;
    let owner = cluster.owner(&thread).await;
    let (frozen, other) = (&cluster.nodes[owner], &cluster.nodes[(owner + 1) % 3]);
    let running = send(other, &thread, "first").await;
    other.wait_for(&thread, "axon:agent:message:delta").await;
    let queued = send(other, &thread, "second").await;

    frozen.signal(Signal::STOP);
    gate.open();
    let id = owner as u64 + 1;
    cluster
        .status("new owners", |status| {
            status.shards.iter().all(|shard| shard.leader.is_some_and(|leader| leader != id))
        })
        .await;
    other.ended(&thread, &running, "pathway:complete").await;
    let log = other.ended(&thread, &queued, "pathway:complete").await;
    assert_eq!(answer(&log), "queued");

    frozen.signal(Signal::CONT);
    cluster.settled().await;
    let after = frozen.entries(&thread).await;
    assert_eq!(kinds(&after), kinds(&log));
    assert!(!json!(after).to_string().contains("stale"));
    assert_eq!(provider.requests().len(), 3);
    let next = send(frozen, &thread, "third").await;
    assert_sound(&frozen.ended(&thread, &next, "pathway:complete").await);
}
