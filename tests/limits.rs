//! The limits of a connection and of memory, each from both sides. Those of a request are in `bad_input`.

use std::pin::pin;
use std::time::Duration;

use fascicle_client::SubscribeOptions;
use fascicle_client::wire::{Code, NewEntry};
use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use serde_json::{Value, json};

use crate::rig::*;

/// The most memory that the node has held so far.
fn peak_mib(node: &Node) -> u64 {
    node.memory_kib("VmHWM") >> 10
}

#[tokio::test]
async fn a_lowered_json_depth_holds_for_entries_on_both_gateways_messages_and_context() {
    let node = Node::launch().flags(["--json-depth", "3"]).start().await;
    let (client, plain, talk) =
        (node.client().await, node.thread(json!({})).await, node.thread(json!({"agent": "demo"})).await);
    let (within, past) = (json!({"a": [["\\\"[[[{{{"], []]}), json!({"a": [[[]]]}));
    let requests = |data: &Value| {
        [
            (format!("/v1/threads/{plain}/entries"), json!([custom(data.clone())])),
            (format!("/v1/threads/{talk}/messages"), json!({"custom": {"name": "n", "data": data}})),
            ("/v1/threads".to_owned(), json!({"context": data})),
        ]
    };
    for ((path, within), (_, past)) in requests(&within).into_iter().zip(requests(&past)) {
        node.post(&path, within).await.ok();
        node.post(&path, past).await.refused(413, "3 levels");
    }
    let entry = |data: Value| [serde_json::from_str::<NewEntry>(&custom(data).to_string()).unwrap()];
    assert_eq!(client.append(&plain, &entry(past)).await.unwrap_err().code, Code::TooLarge);
    assert_eq!(client.append(&plain, &entry(within)).await, Ok(3));
    run(Node::launch().flags(["--json-depth", "129"]).command()).await.failed("from 1 to 128");
}

#[tokio::test]
async fn a_requests_head_may_take_64_kib_in_either_version_of_http() {
    let node = Node::start().await;
    for http in [Http::clone(&node), node.over_http2()] {
        let padded = |bytes: usize| http.request("GET", "/v1/threads").header("padding", "x".repeat(bytes));
        Answer::of(padded(63 << 10)).await.ok();
        // The node may hang up before the client has read its answer.
        assert!(Answer::try_of(padded(256 << 10)).await.ok().is_none_or(|answer| answer.status == 431));
    }
}

#[tokio::test]
async fn a_connection_has_16384_subscriptions_and_one_more_once_one_ends() {
    let node = Node::start().await;
    let (client, thread) = (node.client().await, node.thread(json!({})).await);
    let subscribe = || client.subscribe(&thread, SubscribeOptions { after: 1, ..Default::default() });
    let mut open = Vec::new();
    for _ in 0..64 {
        open.extend(
            within("subscriptions", join_all((0..256).map(|_| subscribe()))).await.into_iter().map(Result::unwrap),
        );
    }
    let fault = subscribe().await.err().unwrap();
    assert!(fault.code == Code::TooLarge && fault.message.contains("16384"), "{fault}");
    open.pop();
    subscribe().await.unwrap();
}

#[tokio::test]
async fn a_connections_257th_call_is_repeated_until_an_earlier_one_has_its_answer() {
    let gate = Gate::default();
    let provider = Provider::start([Reply::new().wait(&gate).text("done").finish("stop")]).await;
    let node = Node::with_agent(&provider).await;
    let (client, thread) = (node.client().await, node.thread(json!({"agent": "helper"})).await);
    node.send(&thread, "hello").await;
    let (path, quick) = (format!("/v1/threads/{thread}/idle"), || client.get::<Value>("/v1/whoami"));
    // A call is sent when it is first polled.
    let start = |_| {
        let mut call = Box::pin(client.get::<Value>(&path));
        assert!(call.as_mut().now_or_never().is_none());
        call
    };
    let mut waiting: Vec<_> = (0..255).map(start).collect();
    quick().await.unwrap();
    waiting.push(start(255));
    let mut last = pin!(quick());
    assert!(tokio::time::timeout(Duration::from_millis(500), &mut last).await.is_err());
    gate.open();
    within("the calls", try_join_all(waiting)).await.unwrap();
    last.await.unwrap();
}

/// Each body has the most values, or the most nesting, that fit its size.
#[tokio::test]
async fn a_body_of_tiny_values_takes_memory_in_proportion_to_its_size() {
    const BODY_MIB: usize = 4;
    let node = Node::start().await;
    let (plain, talk) = (node.thread(json!({})).await, node.thread(json!({"agent": "demo"})).await);
    let many = |item: &str| format!("[{}{item}]", format!("{item},").repeat((BODY_MIB << 20) / (item.len() + 1)));
    let (entries, messages) = (format!("/v1/threads/{plain}/entries"), format!("/v1/threads/{talk}/messages"));
    let in_an_entry = |data: &str| format!(r#"[{{"type": "custom", "payload": {{"name": "n", "data": {data}}}}}]"#);
    let bodies = [
        (&entries, many(r#"{"type":"turn:start","payload":{"turn":1}}"#), 200),
        (&entries, in_an_entry(&many("{}")), 200),
        (&entries, in_an_entry(&"[".repeat(BODY_MIB << 20)), 400),
        (&entries, many("0"), 400),
        (&messages, format!(r#"{{"custom": {{"name": "n", "data": {}}}}}"#, many("{}")), 202),
    ];
    let before = peak_mib(&node);
    for (path, body, status) in bodies {
        assert_eq!(Answer::of(node.request("POST", path).body(body)).await.status, status);
    }
    let grown = peak_mib(&node) - before;
    assert!(grown < 32 * BODY_MIB as u64, "it took {grown} MiB");
}

#[tokio::test]
async fn large_bodies_of_tiny_values_are_parsed_two_at_a_time_and_the_next_is_told_to_retry() {
    let provider = Provider::answering(|_| Reply::new().hang()).await;
    let flags = ["--request-bytes=2000000", "--bodies-bytes=20000000"];
    let node = Node::launch().agent(&provider, "", &[]).flags(flags).start().await;
    let chat = |filler: &str| {
        let start = r#"{"model": "helper", "messages": [{"role": "user", "content": "hi"}], "metadata": {"a": ["#;
        Answer::try_of(
            node.request("POST", "/v1/chat/completions").body(format!("{start}{}0]}}}}", filler.repeat(600_000))),
        )
    };
    let hold = async |filler: &str, calls: usize| {
        let request = tokio::spawn(chat(filler)).abort_handle();
        until("the model call", async || (provider.open_responses() == calls).then_some(())).await;
        request
    };
    let (first, _second) = (hold("0,", 1).await, hold("0,", 2).await);
    assert_eq!(chat("0,").await.unwrap().status, 503);
    first.abort();
    until("room", async || (provider.open_responses() == 1).then_some(())).await;
    // Bodies of that size with few values count as their bytes.
    for calls in 2..6 {
        hold("  ", calls).await;
    }
}
