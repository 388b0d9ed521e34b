use std::time::Duration;

use serde_json::json;

use super::ledger::Ledger;
use super::{busy, history_files, largest, segments};
use crate::rig::{DiskFault, Node, custom, cut_in_half, files_under, flip_a_bit, run, setting, until};

async fn under_load() -> (Node, Ledger) {
    let node = busy(Node::launch()).start().await;
    let mut ledger = Ledger::open(&node).await;
    ledger.start_load(&node).await;
    (node, ledger)
}

/// `CRASH_ROUNDS` asks for more.
async fn crash_again_and_again(crash: fn(&mut Node)) {
    let (mut node, mut ledger) = under_load().await;
    for round in 0..setting("CRASH_ROUNDS", 6) {
        // The first rounds end before the first checkpoint.
        ledger.grows_by(fastrand::usize(1..if round < 2 { 40 } else { 600 })).await;
        if round == 3 {
            until("a purge", async || (!segments(&node)[0].ends_with("0000000000000000.wal")).then_some(())).await;
        }
        tokio::time::sleep(Duration::from_micros(fastrand::u64(..20_000))).await;
        crash(&mut node);
        ledger.stop_load().await;
        node.restart().await;
        assert_eq!(ledger.audit(&node).await, Ok(()), "round {round}");
        ledger.start_load(&node).await;
    }
}

#[tokio::test]
async fn a_kill_at_any_moment_loses_nothing_acknowledged_or_delivered() {
    crash_again_and_again(Node::kill).await;
}

#[tokio::test]
async fn nor_does_a_power_loss_that_drops_unsynced_writes() {
    crash_again_and_again(Node::lose_power).await;
}

#[tokio::test]
async fn the_power_loss_test_fails_when_syncs_do_nothing() {
    let (mut node, mut ledger) = under_load().await;
    node.break_disk(DiskFault::Lying);
    ledger.grows_by(100).await;
    node.lose_power();
    ledger.stop_load().await;
    node.restart().await;
    assert!(ledger.audit(&node).await.unwrap_err().contains("is lost"));
}

#[tokio::test]
async fn a_failed_sync_stops_the_node() {
    let (mut node, mut ledger) = under_load().await;
    ledger.grows_by(100).await;
    node.break_disk(DiskFault::Failing);
    assert!(!node.exited().await.success());
    assert!(node.output().lines().last().unwrap().contains("Input/output error"));
    node.lose_power();
    ledger.stop_load().await;
    node.restart().await;
    assert_eq!(ledger.audit(&node).await, Ok(()));
}

#[tokio::test]
async fn a_full_disk_refuses_writes_serves_reads_and_goes_on_once_there_is_room() {
    let (mut node, mut ledger) = under_load().await;
    let path = format!("/v1/threads/{}/entries", node.thread(json!({})).await);
    // Several times, to meet it in checkpoints too.
    for _ in 0..3 {
        ledger.grows_by(fastrand::usize(200..400)).await;
        let complaints = node.output().matches("the disk is full").count();
        node.break_disk(DiskFault::Full);
        let has_noticed = async || (node.output().matches("the disk is full").count() > complaints).then_some(());
        until("the node to notice", has_noticed).await;
        node.post(&path, json!([custom(1)])).await.refused(503, "the disk is full");
        assert_eq!(ledger.audit(&node).await, Ok(()));
        node.mend_disk(DiskFault::Full);
    }
    ledger.grows_by(600).await;
    node.lose_power();
    ledger.stop_load().await;
    node.restart().await;
    assert_eq!(ledger.audit(&node).await, Ok(()));
}

#[tokio::test]
async fn a_hung_disk_acknowledges_nothing_serves_reads_and_may_come_back() {
    let node = busy(Node::launch()).start().await;
    let thread = node.thread(json!({})).await;
    let (path, keyed) = (format!("/v1/threads/{thread}/entries"), node.with_key("once"));
    node.break_disk(DiskFault::Hung);
    keyed.post(&path, json!([custom(1)])).await.refused(503, "the disk does not answer");
    assert_eq!(node.entries(&thread).await.len(), 1);
    node.mend_disk(DiskFault::Hung);
    let repeat = async || Some(keyed.post(&path, json!([custom(1)])).await).filter(|answer| answer.status != 503);
    assert_eq!(until("an answer", repeat).await.ok(), json!({"seq": 2}));
    assert_eq!(node.append(&thread, 2).await, 3);
}

#[tokio::test]
async fn a_lone_node_names_the_damage_in_its_raft_log_and_erases_nothing() {
    let mut node = Node::start().await;
    let thread = node.thread(json!({})).await;
    node.append(&thread, "kept").await;
    node.kill();
    let segment = largest(segments(&node));
    let whole = std::fs::read(&segment).unwrap();
    for harm in [flip_a_bit, cut_in_half] {
        harm(&segment);
        let (files, harmed) = (files_under(&node.data()), std::fs::read(&segment).unwrap());
        run(node.launch.command()).await.failed(segment.to_str().unwrap());
        assert!(files.iter().all(|file| file.exists()) && std::fs::read(&segment).unwrap() == harmed);
        std::fs::write(&segment, &whole).unwrap();
    }
    node.restart().await;
    assert_eq!(node.entries(&thread).await.len(), 2);
}

#[tokio::test]
async fn a_lone_node_names_its_damaged_history_unasked_and_serves_the_rest() {
    let mut node = Node::start().await;
    let (damaged, whole) = (node.thread(json!({})).await, node.thread(json!({})).await);
    node.append(&damaged, "x".repeat(50_000)).await;
    assert!(node.stop().await.success());
    let file = largest(history_files(&node));
    flip_a_bit(&file);
    let harmed = std::fs::read(&file).unwrap();
    node.restart().await;
    let names_it = |text: String| text.contains(file.to_str().unwrap()).then_some(());
    until("the scan to name the file", async || names_it(node.output())).await;
    names_it(node.get("/v1/cluster").await.ok()["summary"].to_string()).unwrap();
    node.get(&format!("/v1/threads/{damaged}/entries")).await.refused(500, "damaged");
    assert_eq!(node.append(&whole, 1).await, 2);
    assert_eq!(node.entries(&whole).await.len(), 2);
    assert!(std::fs::read(&file).unwrap() == harmed);
}
