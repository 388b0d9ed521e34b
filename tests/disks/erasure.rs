//! What a deletion leaves behind, and what an export holds.

use std::path::PathBuf;

use fascicle_client::wire::{NewEntry, Payload};
use serde_json::{Value, json};

use crate::capsule::{ANY_COMMAND, obedient_model, order};
use crate::rig::*;

/// The files of a node that hold `text`. fjall's journal is 64 MiB of nothing.
pub fn files_with(node: &Node, text: &str) -> Vec<PathBuf> {
    let mut files = files_under(&node.data());
    files.retain(|file| file.extension().is_none_or(|extension| extension != "jnl"));
    files.retain(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).contains(text));
    files
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_deleted_thread_leaves_every_disk_of_an_idle_cluster_with_its_workspaces() {
    const SECRET: &str = "q7Zk2mXv9LpR4tWn8BcY";
    let provider = std::sync::Arc::new(obedient_model().await);
    let served = provider.clone();
    let flags = ["--erase-every=2s", "--checkpoint-bytes=262144"];
    let mut cluster = Cluster::start_with(3, move |launch| launch.agent(&served, ANY_COMMAND, &[]).flags(flags)).await;
    let (doors, kept) = (Doors::of(&cluster.nodes), cluster.nodes[0].plain_thread().await);
    let created = cluster.nodes[0].patiently("/v1/threads", json!({"agent": "helper"})).await;
    let (thread, write) = (created["id"].as_str().unwrap(), order("shell", &format!("echo {SECRET} > file")));
    let write_a_file = async |node: &Http| {
        let accepted = node.patiently(&format!("/v1/threads/{thread}/messages"), json!({"content": write})).await;
        node.ended(thread, accepted["invocationId"].as_str().unwrap(), "pathway:complete").await;
    };
    let has_the_file = |node: &Node| files_with(node, SECRET).iter().any(|file| file.ends_with("workspace/file"));

    // A failover leaves an old copy of the workspace on one node, and a new one on another.
    let first = cluster.owner(thread).await;
    write_a_file(&cluster.nodes[first]).await;
    cluster.nodes[first].kill();
    let other = Http::clone(&cluster.nodes[(first + 1) % 3]);
    // The first command only tells the model that its files are lost.
    write_a_file(&other).await;
    write_a_file(&other).await;
    cluster.restart(first).await;
    cluster.settled().await;
    let is_stored =
        |node: &Node| files_with(node, SECRET).iter().any(|file| file.starts_with(node.data().join("log/state")));
    until("every replica to store it", async || cluster.nodes.iter().all(is_stored).then_some(())).await;
    assert!(has_the_file(&cluster.nodes[first]));

    // One node is away, and hears of the deletion only when it returns.
    let away = (first + 2) % 3;
    cluster.nodes[away].kill();
    doors.insist("DELETE", &format!("/v1/threads/{thread}"), None).await.ok();
    for index in [first, (first + 1) % 3, away] {
        if index == away {
            cluster.restart(away).await;
        }
        let node = &cluster.nodes[index];
        until("the bytes to leave the disk", async || files_with(node, SECRET).is_empty().then_some(())).await;
        assert_eq!(node.insist("GET", &format!("/v1/threads/{thread}/entries"), None).await.status, 410);
        assert_eq!(node.entries(&kept).await.len(), 1);
    }
}

#[tokio::test]
async fn an_export_is_the_whole_thread_with_one_line_to_an_entry_for_any_line_reader() {
    let node = Node::start().await;
    let (thread, client) = (node.thread(json!({"id": "a \u{2028}\"thread\""})).await, node.client().await);
    let every_character: String =
        (0..0x3000).chain([0xfeff, 0xffff, 0x1f600, 0x10ffff]).filter_map(char::from_u32).collect();
    let delta = |text: &str| json!({"type": "axon:agent:message:delta", "payload": {"content": text}});
    // More than a page, a chunk and a subscription's buffer hold.
    let mut written = vec![delta(&every_character), custom(json!({&every_character: [&every_character]}))];
    written.push(custom("long\n".repeat(400_000)));
    written.extend((0..2500).map(|number| delta(&format!("{number}\r\n"))));
    let entries: Vec<NewEntry> = serde_json::from_str(&json!(written).to_string()).unwrap();
    assert!(matches!(entries[0].payload, Payload::MessageDelta(_)));
    client.append(&thread, &entries).await.unwrap();

    let export = node.cli(&["tail", &thread, "--json", "--no-follow"]).await.ok();
    // All that Python's `splitlines` or a terminal acts on.
    let is_a_break = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    let lines = export.strip_suffix('\n').unwrap().split(is_a_break);
    let exported: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(exported.iter().map(seq).eq(1..=written.len() as u64 + 1) && kind(&exported[0]) == "thread:start");
    for (line, entry) in exported[1..].iter().zip(&written) {
        assert!((&line["type"], &line["payload"]) == (&entry["type"], &entry["payload"]) && line["threadId"] == thread);
    }
}
