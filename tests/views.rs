//! Each view is the same on every interface, and from every cursor.

use fascicle_client::wire::{Projection, View};
use fascicle_client::{SubscribeOptions, Update};
use serde_json::{Value, json};

use crate::rig::*;

const VIEWS: [(&str, View); 2] = [("events", View::Events), ("agent", View::Agent)];

/// A run with reasoning, two calls and a retry.
async fn provider() -> Provider {
    let asks = Reply::new().thinking("SECRET").text("Looking").delta(json!({"tool_calls": [
        {"index": 0, "id": "a", "function": {"name": "SECRET", "arguments": "{}"}},
        {"index": 1, "id": "b", "function": {"name": "other", "arguments": "{}"}},
    ]}));
    Provider::start([asks.finish("tool_calls"), Reply::new().text("lost"), says(["Do", "ne"])]).await
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn data(events: &[SseEvent]) -> Vec<Value> {
    events.iter().map(|event| event.data.clone()).collect()
}

async fn over_quic(node: &Node, thread: &str, view: View) -> Vec<Value> {
    let projection = Projection { view, ..Default::default() };
    let options = SubscribeOptions { follow: false, projection, ..Default::default() };
    let (mut subscription, mut values) = (node.client().await.subscribe(thread, options).await.unwrap(), Vec::new());
    while let Some(update) = within("lines", subscription.next_update()).await {
        let Update::Lines(lines) = update.unwrap() else { panic!("a view comes as lines") };
        values.extend(json_lines(str::from_utf8(&lines).unwrap()));
        assert!(values.last().unwrap()["seq"].as_u64() <= Some(subscription.cursor()));
    }
    values
}

#[tokio::test]
async fn live_and_stored_readers_agree_on_every_interface() {
    let provider = provider().await;
    let mut node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let live = [node.stream(&thread, "view=events").await, node.stream(&thread, "view=agent").await];
    node.ask(&thread, "go").await;
    node.control(&thread, "close").await.ok();
    let live = futures_util::future::join_all(live.map(Sse::rest)).await;
    node.restart().await;
    for ((name, view), live) in VIEWS.into_iter().zip(live) {
        let expected = data(&live);
        assert!(expected.len() > 20 && !json!(expected).to_string().contains("omitted"), "{}", json!(expected));
        assert_eq!(node.stream(&thread, &format!("view={name}")).await.rest().await, live);
        assert_eq!(node.pages(&thread, &format!("view={name}")).await, expected);
        assert_eq!(node.pages(&thread, &format!("view={name}&limit=1")).await, expected);
        assert_eq!(over_quic(&node, &thread, view).await, expected);
        assert_eq!(json_lines(&node.cli(&["tail", &thread, "--view", name]).await.ok()), expected);
    }
}

#[tokio::test]
async fn resuming_after_any_event_neither_skips_nor_repeats() {
    let provider = provider().await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let head = node.ask(&thread, "go").await.len();
    for (name, _) in VIEWS {
        let query = format!("view={name}&follow=false");
        let all = node.stream(&thread, &query).await.rest().await;
        assert!(all.iter().any(|event| event.id.as_ref().unwrap().ends_with(".0")));
        for (at, event) in all.iter().enumerate().take(all.len() - 1) {
            let resumed = node.with_header("last-event-id", event.id.as_ref().unwrap());
            assert_eq!(resumed.stream(&thread, &query).await.rest().await, all[at + 1..]);
        }
    }
    for cursor in ["3.x".into(), "3.".into(), ".1".into(), format!("{}.0", head + 1)] {
        let refusal = node.get(&format!("/v1/threads/{thread}/stream?view=agent&after={cursor}")).await;
        refusal.refused(400, &format!("0 to {head}"));
    }
}

#[tokio::test]
async fn an_end_user_sees_no_reasoning_or_tools_in_repeated_messages() {
    let provider = provider().await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    node.ask(&thread, "go").await;
    let (_, user) = node.issue(json!({"scopes": ["read"], "conversationOnly": true})).await;
    for (name, _) in VIEWS {
        let query = format!("view={name}&follow=false");
        assert!(json!(node.pages(&thread, &query).await).to_string().contains("SECRET"));
        let seen = user.pages(&thread, &query).await;
        assert_eq!(data(&user.stream(&thread, &query).await.rest().await), seen);
        let text = json!(seen).to_string();
        assert!(text.contains("Looking") && !text.contains("SECRET") && !text.contains("scripted"), "{text}");
    }
}

#[tokio::test]
async fn small_entries_that_name_a_large_one_come_in_bounded_pieces() {
    let node = Node::start().await;
    let thread = node.thread(json!({})).await;
    let mut entries = vec![json!({"type": "user:message", "payload": {"content": "x".repeat(1 << 20)}})];
    entries.resize(9, json!({"type": "turn:end", "payload": {"results": [2, 2, 99]}}));
    node.post(&format!("/v1/threads/{thread}/entries"), json!(entries)).await.ok();

    let page = node.get(&format!("/v1/threads/{thread}/entries?view=agent")).await.ok();
    assert!(
        page["hasMore"] == true && page["entries"].as_array().unwrap().last().unwrap()["seq"] == page["nextCursor"]
    );
    let all = node.pages(&thread, "view=agent").await;
    assert_eq!(all.iter().map(|event| &event["seq"]).collect::<Vec<_>>(), [2, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
    assert_eq!(all[9]["toolResults"][1], json!({"role": "omitted", "seq": 2}));
    assert!(over_quic(&node, &thread, View::Agent).await == all);
}
