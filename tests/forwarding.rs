//! What the service layer carries between nodes: appends for an actor, tokens, budgets and agents.

use fascicle_client::wire::{NewEntry, Payload};
use futures_util::future::join_all;
use serde_json::json;

use crate::rig::*;

#[tokio::test]
async fn appends_agents_and_tokens_work_the_same_through_every_node() {
    let cluster = Cluster::start(3).await;
    let [first, second, third] = &cluster.nodes[..] else { unreachable!() };
    assert!(first.token == second.token && second.token == third.token);

    // Two of the three nodes are not the owner, and must keep the order on the way there.
    let thread = first.patiently("/v1/threads", json!({"coalesceMs": 5})).await["id"].as_str().unwrap().to_owned();
    for (index, node) in cluster.nodes.iter().enumerate() {
        let client = node.client().await;
        let delta = |word: usize| [NewEntry::new(Payload::MessageDelta(format!("{word} ").into())).with_id("m")];
        let appends = (200 * index..200 * (index + 1)).map(|word| client.append(&thread, &delta(word)));
        assert!(within("the appends", join_all(appends)).await.iter().all(Result::is_ok));
    }
    let log = third.entries(&thread).await;
    let text: String = log[1..].iter().map(|entry| entry["payload"]["content"].as_str().unwrap()).collect();
    assert_eq!(text, (0..600).map(|word| format!("{word} ")).collect::<String>());

    let provider = Provider::start([]).await;
    let dir = first.launch.root().join("agent");
    let dotenv = format!("{}=from-the-folder\n", Provider::KEY_ENV);
    write_files(&dir, &[("agent.toml", &provider.agent_toml("helper")), (".env", &dotenv)]);
    first.cli(&["deploy", dir.to_str().unwrap()]).await.ok();
    // An answer costs 0.00014, so the third passes the limit.
    let issued = second.patiently("/v1/tokens", json!({"scopes": ["read", "send"], "maxSpendUsd": 0.0003})).await;
    let holder = |node: &Node| node.with_token(issued["token"].as_str().unwrap());
    let mut messages = String::new();
    for node in &cluster.nodes {
        let created = holder(node).patiently("/v1/threads", json!({"agent": "helper"})).await;
        let hosted = created["id"].as_str().unwrap();
        messages = format!("/v1/threads/{hosted}/messages");
        let accepted = holder(node).patiently(&messages, json!({"content": "go"})).await;
        node.ended(hosted, accepted["invocationId"].as_str().unwrap(), "pathway:complete").await;
    }
    holder(first).post(&messages, json!({"content": "go"})).await.refused(402, "budget");
    assert_eq!(provider.keys(), ["from-the-folder"; 3]);

    let stream = holder(third).stream(&thread, &format!("after={}", log.len())).await;
    first.cli(&["token", "revoke", issued["id"].as_str().unwrap()]).await.ok();
    assert_eq!(stream.rest().await[0].data["payload"]["kind"], "auth:error");
}
