//! A slow reader delays nobody, loses nothing, and costs no memory that grows.

use fascicle_client::SubscribeOptions;
use fascicle_client::wire::{NewEntry, Payload};
use futures_util::future::join_all;
use serde_json::json;

use crate::rig::*;

fn deltas(count: usize, bytes: usize) -> Vec<NewEntry> {
    vec![NewEntry::new(Payload::MessageDelta("x".repeat(bytes).into())); count]
}

#[tokio::test]
async fn readers_that_never_read_hold_little_and_delay_nobody() {
    const STALLED: usize = 20;
    const MIB: u64 = 48;
    let node = Node::launch().flags(["--checkpoint-bytes", "4194304"]).start().await;
    let (client, thread) = (node.client().await, node.thread(json!({})).await);
    let options = SubscribeOptions { after: 1, ..Default::default() };
    let mut over_sse = join_all((0..STALLED).map(|_| node.stream(&thread, "after=1"))).await;
    // They share a connection with the reader that keeps up.
    let mut over_quic = join_all((0..STALLED).map(|_| client.subscribe(&thread, options.clone()))).await;
    let mut prompt = client.subscribe(&thread, options).await.unwrap();
    let before = node.metric("resident_bytes").await;

    let mebibyte = deltas(64, 16 << 10);
    for _ in 0..MIB {
        let seq = within("an append", client.append(&thread, &mebibyte)).await.unwrap();
        while prompt.cursor() < seq {
            within("the prompt reader", prompt.next_update()).await.unwrap().unwrap();
        }
    }
    // The log's own buffers and caches take tens of MiB. A queue for each reader would take nearly 2,000.
    let grown_mib = (node.metric("resident_bytes").await - before) as i64 >> 20;
    assert!(grown_mib < 256, "the node grew by {grown_mib} MiB");

    let (stream, subscription) = (&mut over_sse[0], over_quic[0].as_mut().unwrap());
    // Far enough to pass what their buffers held.
    for expected in 2..=16 * 64 {
        assert_eq!(seq(&stream.entry().await), expected);
        assert_eq!(within("an entry", subscription.next()).await.unwrap().unwrap().time.seq, expected);
    }
}

#[tokio::test]
async fn a_reader_that_pauses_during_ten_thousand_entries_catches_up() {
    // With tails this small, the readers must go through history to get back.
    let node = Node::launch().flags(["--tails-bytes", "65536"]).start().await;
    let (client, thread) = (node.client().await, node.thread(json!({})).await);
    let mut stream = node.stream(&thread, "").await;
    let options = SubscribeOptions { buffer_bytes: 4096, ..Default::default() };
    let mut subscription = client.subscribe(&thread, options).await.unwrap();

    let hundred = deltas(100, 500);
    for appended in within("the appends", join_all((0..100).map(|_| client.append(&thread, &hundred)))).await {
        appended.unwrap();
    }
    for expected in 1..=10_002 {
        if expected == 10_002 {
            node.append(&thread, "live again").await;
        }
        assert_eq!(seq(&stream.entry().await), expected);
        assert_eq!(within("an entry", subscription.next()).await.unwrap().unwrap().time.seq, expected);
    }
}

#[tokio::test]
async fn a_reader_that_leaves_is_forgotten() {
    let node = Node::start().await;
    let thread = node.thread(json!({})).await;
    let streams = join_all((0..10).map(|_| node.stream(&thread, ""))).await;
    assert_eq!(node.metric("sse_streams").await, 10.0);
    drop(streams);
    until("the streams to close", async || (node.metric("sse_streams").await == 0.0).then_some(())).await;
}
