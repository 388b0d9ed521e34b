//! A reader that comes back gets exactly what it missed, over SSE and over QUIC.

use fascicle_client::wire::{Code, Entry};
use fascicle_client::{SubscribeOptions, Subscription};
use serde_json::{Value, json};

use crate::rig::*;

fn after(after: u64) -> SubscribeOptions {
    SubscribeOptions { after, ..Default::default() }
}

async fn next(subscription: &mut Subscription) -> Value {
    let entry: Entry = within("an entry", subscription.next()).await.unwrap().unwrap();
    serde_json::to_value(entry).unwrap()
}

#[tokio::test]
async fn readers_that_reconnect_during_appends_see_no_gap_and_no_repeat() {
    const LAST: u64 = 200;
    let node = Node::start().await;
    let thread = node.thread(json!({})).await;
    let write = async { while node.append(&thread, "x").await < LAST {} };
    let over_sse = async {
        let mut seen = Vec::new();
        while seen.len() < LAST as usize {
            // The header wins over the query, as an EventSource needs.
            let mut stream =
                node.with_header("last-event-id", &seen.len().to_string()).stream(&thread, "after=1").await;
            for _ in 0..10 {
                seen.push(stream.entry().await);
            }
        }
        seen
    };
    let over_quic = async {
        let mut seen = Vec::new();
        while seen.len() < LAST as usize {
            let mut subscription = node.client().await.subscribe(&thread, after(seen.len() as u64)).await.unwrap();
            for _ in 0..10 {
                seen.push(next(&mut subscription).await);
            }
        }
        seen
    };
    let ((), over_sse, over_quic) = tokio::join!(write, over_sse, over_quic);
    let log = node.entries(&thread).await;
    assert!(over_sse == log && over_quic == log);
}

#[tokio::test]
async fn keep_alives_carry_no_id_and_keep_a_silent_stream_open() {
    let node = Node::launch().flags(["--idle-s", "2", "--stall-s", "2"]).start().await;
    let thread = node.thread(json!({})).await;
    let mut response = node.request("GET", &format!("/v1/threads/{thread}/stream")).send().await.unwrap();
    let mut text = String::new();
    // They come at a third of the idle limit, so these outlast both limits together.
    while text.matches(": keep-alive\n\n").count() < 8 {
        text += str::from_utf8(&within("a keep-alive", response.chunk()).await.unwrap().unwrap()).unwrap();
    }
    assert_eq!(text.lines().filter(|line| line.starts_with("id:")).collect::<Vec<_>>(), ["id: 1"]);
}

#[tokio::test]
async fn a_bad_cursor_is_refused_with_the_valid_range() {
    let node = Node::start().await;
    let thread = node.thread(json!({})).await;
    node.append(&thread, 1).await;
    for cursor in ["abc", "-1", "1.x", "3", "99999999999999999999"] {
        let (stream, page) = (format!("/v1/threads/{thread}/stream"), format!("/v1/threads/{thread}/entries"));
        node.get(&format!("{stream}?after={cursor}")).await.refused(400, "0 to 2");
        node.get(&format!("{page}?after={cursor}")).await.refused(400, "0 to 2");
        node.with_header("last-event-id", cursor).get(&stream).await.refused(400, "0 to 2");
    }
    let fault = node.client().await.subscribe(&thread, after(3)).await.err().unwrap();
    assert!(fault.code == Code::BadRequest && fault.message.contains("0 to 2"), "{fault}");
}

#[tokio::test]
async fn history_loaded_in_mid_answer_and_then_the_stream_give_each_word_once() {
    let gate = Gate::default();
    let provider = Provider::start([Reply::new().text("one ").wait(&gate).text("twö").finish("stop").split(7)]).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    node.send(&thread, "go").await;
    let mut seen = node.wait_for(&thread, "axon:agent:message:delta").await;
    let mut stream = node.stream(&thread, &format!("after={}", seen.len())).await;
    let mut subscription = node.client().await.subscribe(&thread, after(seen.len() as u64)).await.unwrap();
    gate.open();
    while kind(seen.last().unwrap()) != "pathway:complete" {
        seen.push(stream.entry().await);
        assert_eq!(seen.last(), Some(&next(&mut subscription).await));
    }
    let deltas = payloads(&seen, "axon:agent:message:delta");
    assert_eq!(deltas.iter().map(|delta| delta["content"].as_str().unwrap()).collect::<String>(), "one twö");
}

#[tokio::test]
async fn a_subscription_goes_on_by_itself_across_a_kill_and_a_stop() {
    let mut node = Node::start().await;
    let thread = node.thread(json!({})).await;
    let mut subscription = node.client().await.subscribe(&thread, after(1)).await.unwrap();
    for is_graceful in [false, true] {
        let before = node.append(&thread, "before").await;
        if is_graceful {
            assert!(node.stop().await.success());
        }
        node.restart().await;
        let since = node.append(&thread, "since").await;
        assert_eq!([seq(&next(&mut subscription).await), seq(&next(&mut subscription).await)], [before, since]);
    }
}

#[tokio::test]
async fn a_stream_ends_with_its_thread_and_says_why() {
    let node = Node::start().await;
    let (closed, deleted) = (node.thread(json!({})).await, node.thread(json!({})).await);
    let (of_closed, of_deleted) = (node.stream(&closed, "after=1").await, node.stream(&deleted, "after=1").await);
    node.control(&closed, "close").await.ok();
    node.delete(&format!("/v1/threads/{deleted}")).await.ok();

    assert_eq!(of_closed.rest().await.iter().map(|event| kind(&event.data)).collect::<Vec<_>>(), ["thread:end"]);
    let again = node.with_header("last-event-id", "2").get(&format!("/v1/threads/{closed}/stream")).await;
    assert_eq!(again.status, 204);
    let [last] = &of_deleted.rest().await[..] else { panic!("expected one event") };
    assert_eq!((&last.id, last.name.as_deref(), &last.data["error"]["code"]), (&None, Some("fault"), &json!("gone")));
}

#[tokio::test]
async fn an_invocation_left_open_by_a_kill_goes_on_and_ends_once() {
    let provider = Provider::start([Reply::new().text("lost").hang(), says(["whole"]), says(["next"])]).await;
    let mut node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let (open, queued) = (node.send(&thread, "first").await, node.send(&thread, "second").await);
    let before = node.wait_for(&thread, "axon:agent:message:delta").await;
    node.restart().await;

    node.ended(&thread, &open, "pathway:complete").await;
    let log = node.ended(&thread, &queued, "pathway:complete").await;
    assert_sound(&log);
    assert!(log.starts_with(&before));
    let lost = before.iter().find(|entry| kind(entry) == "axon:agent:message:delta").unwrap();
    assert!(payloads(&log, "engine:retry")[0]["discards"].as_array().unwrap().contains(&lost["id"]));

    node.restart().await;
    assert_eq!(node.entries(&thread).await, log, "a restart adds nothing to an idle thread");
}
