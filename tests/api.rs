//! The thread routes, when they are used as intended.

use fascicle_client::wire::api::CreateThread;
use fascicle_client::wire::{NewEntry, Payload};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn a_thread_is_created_appended_to_closed_and_deleted() {
    let node = Node::start().await;
    let thread = node.thread(json!({"name": "notes", "group": "g", "context": {"user": 7}})).await;
    assert_eq!([node.append(&thread, "a").await, node.append(&thread, "b").await], [2, 3]);
    let path = format!("/v1/threads/{thread}");
    let info = node.get(&path).await.ok();
    assert_eq!([&info["name"], &info["group"], &info["seq"]], [&json!("notes"), &json!("g"), &json!(3)]);

    node.control(&thread, "close").await.ok();
    node.control(&thread, "close").await.ok();
    let log = node.entries(&thread).await;
    assert_eq!(kinds(&log), ["thread:start", "custom", "custom", "thread:end"]);
    assert_eq!(log[0]["payload"]["context"], json!({"user": 7}));
    node.post(&format!("{path}/entries"), json!([custom(1)])).await.refused(409, "closed");

    node.delete(&path).await.ok();
    for answer in [node.get(&path).await, node.get(&format!("{path}/stream")).await, node.delete(&path).await] {
        answer.refused(410, "deleted");
    }
    node.post("/v1/threads", json!({"id": thread})).await.refused(410, "deleted");
}

#[tokio::test]
async fn a_name_finds_its_agents_thread_and_an_id_is_taken_once() {
    let node = Node::start().await;
    let named = json!({"agent": "demo", "name": "main"});
    let ids = join_all((0..8).map(|_| node.thread(named.clone()))).await;
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    assert_ne!(node.thread(json!({"name": "main"})).await, ids[0]);
    assert_ne!(node.thread(json!({})).await, node.thread(json!({})).await);

    let id = "team/α b?#%";
    assert_eq!(node.thread(json!({"id": id})).await, id);
    node.post("/v1/threads", json!({"id": id})).await.refused(409, "exists");
    assert_eq!(node.entries(&fascicle_client::path_segment(id)).await[0]["threadId"], id);
    assert_eq!(node.client().await.thread(id).await.unwrap().id, id);
}

#[tokio::test]
async fn a_listing_pages_through_every_thread_once() {
    let node = Node::start().await;
    let mut created = join_all((0..25).map(|_| node.thread(json!({})))).await;
    created.sort();
    let (mut listed, mut query) = (Vec::new(), String::new());
    for has_more in [true, true, false] {
        let page = node.get(&format!("/v1/threads?limit=10{query}")).await.ok();
        assert_eq!(page["hasMore"], has_more);
        listed.extend(page["threads"].as_array().unwrap().iter().map(|thread| thread["id"].clone()));
        query = format!("&after={}", page["nextCursor"].as_str().unwrap_or_default());
    }
    assert_eq!(listed, created);
}

#[tokio::test]
async fn pages_have_a_default_size_and_filters() {
    let node = Node::start().await;
    let thread = node.thread(json!({})).await;
    let path = format!("/v1/threads/{thread}/entries");
    node.post(&path, (0..1200).map(custom).collect()).await.ok();
    for (query, count, cursor, more) in [("", 100, 100, true), ("limit=1000&after=1000", 201, 1201, false)] {
        let page = node.get(&format!("{path}?{query}")).await.ok();
        assert_eq!(page["entries"].as_array().unwrap().len(), count);
        assert_eq!([&page["nextCursor"], &page["hasMore"]], [&json!(cursor), &json!(more)]);
    }

    let thread = node.thread(json!({"agent": "demo"})).await;
    node.ask(&thread, "one").await;
    let second = node.send(&thread, "two").await;
    let log = node.ended(&thread, &second, "pathway:complete").await;
    let only = |keep: &dyn Fn(&Value) -> bool| log.iter().filter(|entry| keep(entry)).cloned().collect::<Vec<_>>();
    assert_eq!(node.pages(&thread, "deltas=false&limit=3").await, only(&|entry| !kind(entry).ends_with(":delta")));
    let query = format!("invocationId={second}&limit=3");
    assert_eq!(node.pages(&thread, &query).await, only(&|entry| entry["invocationId"] == second));
}

#[tokio::test]
async fn every_write_repeated_with_its_key_gives_its_first_answer_also_after_a_kill() {
    let mut node = Node::start().await;
    let (plain, hosted) = (node.thread(json!({})).await, node.thread(json!({"agent": "demo"})).await);
    let (merging, doomed) = (node.thread(json!({"coalesceMs": 5})).await, node.thread(json!({})).await);
    let writes = [
        ("POST", "/v1/threads".to_owned(), json!({}), Some(json!({"group": "other"}))),
        ("POST", format!("/v1/threads/{plain}/entries"), json!([custom(1)]), Some(json!([custom(2)]))),
        ("POST", format!("/v1/threads/{merging}/entries"), json!([custom(1)]), Some(json!([custom(2)]))),
        ("POST", format!("/v1/threads/{hosted}/hold"), json!({}), None),
        ("POST", format!("/v1/threads/{hosted}/messages"), json!({"content": "a"}), Some(json!({"content": "b"}))),
        ("POST", format!("/v1/threads/{plain}/close"), json!({}), None),
        ("POST", "/v1/tokens".to_owned(), json!({"scopes": ["read"]}), Some(json!({"scopes": ["send"]}))),
        ("DELETE", format!("/v1/threads/{doomed}"), json!({}), None),
    ];
    let write = async |node: &Node, index: usize, body: &Value| {
        let (method, path, ..) = &writes[index];
        Answer::of(node.with_key(&format!("key-{index}")).request(method, path).json(body)).await
    };
    let mut first = Vec::new();
    for (index, (_, _, body, _)) in writes.iter().enumerate() {
        first.push(write(&node, index, body).await.ok());
    }
    let before = node.get("/v1/threads").await.ok();
    for _ in 0..2 {
        for (index, (_, path, body, other)) in writes.iter().enumerate() {
            assert_eq!(write(&node, index, body).await.ok(), first[index], "{path}");
            if let Some(other) = other {
                write(&node, index, other).await.refused(409, "key");
            }
        }
        assert_eq!(node.get("/v1/threads").await.ok(), before);
        node.restart().await;
    }
}

#[tokio::test]
async fn a_window_merges_appended_deltas_and_each_append_learns_its_seq() {
    let node = Node::start().await;
    let client = node.client().await;
    let thread = client.create_thread(&CreateThread { coalesce_ms: Some(200), ..Default::default() }).await.unwrap();
    let delta = |index| [NewEntry::new(Payload::MessageDelta(format!("{index} ").into())).with_id("m")];
    let seqs = join_all((0..300).map(|index| client.append(&thread, &delta(index)))).await;
    let log = node.entries(&thread).await;
    assert!(log.len() < 100, "{} entries", log.len());
    let text = |entry: &Value| entry["payload"]["content"].as_str().unwrap().to_owned();
    assert_eq!(log[1..].iter().map(text).collect::<String>(), (0..300).map(|i| format!("{i} ")).collect::<String>());
    for (index, seq) in seqs.into_iter().enumerate() {
        assert!(text(&log[seq.unwrap() as usize - 1]).split(' ').any(|word| word == index.to_string()));
    }
}

#[tokio::test]
async fn a_held_thread_queues_and_its_queue_can_be_seen_cleared_and_released() {
    let provider = Provider::start([]).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let path = format!("/v1/threads/{thread}");
    node.control(&thread, "hold").await.ok();
    let accepted = node.post(&format!("{path}/messages"), json!({"content": "dropped"})).await;
    assert_eq!(accepted.status, 202);
    assert_eq!(node.get(&format!("{path}/state")).await.ok()["queued"][0]["seq"], accepted.body["seq"]);
    node.control(&thread, "queues/clear").await.ok();
    node.send(&thread, "kept").await;
    assert!(provider.requests().is_empty());

    node.control(&thread, "release").await.ok();
    node.get(&format!("{path}/idle")).await.ok();
    let log = node.entries(&thread).await;
    assert_sound(&log);
    assert_eq!(answer(&log), "ok");
    assert_eq!(provider.requests()[0]["messages"], json!([{"role": "user", "content": "kept"}]));
}

#[tokio::test]
async fn settings_reset_and_continue_reach_the_loop() {
    let provider = Provider::start([says(["first"]), Reply::failure(400, "no"), says(["second"])]).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    node.ask(&thread, "old").await;
    node.control(&thread, "reset").await.ok();
    node.post(&format!("/v1/threads/{thread}/settings"), json!({"systemPrompt": "Be brief."})).await.ok();
    node.ended(&thread, &node.send(&thread, "new").await, "pathway:error").await;

    let continued = node.control(&thread, "continue").await.ok();
    let log = node.ended(&thread, continued["invocationId"].as_str().unwrap(), "pathway:complete").await;
    assert_eq!(answer(&log), "second");
    let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "new"}]);
    assert_eq!(provider.requests()[2]["messages"], messages);
}

#[tokio::test]
async fn cancel_closes_the_provider_request_and_ends_a_wait_for_idle() {
    let provider = Provider::start([Reply::new().text("partial").hang()]).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let invocation = node.send(&thread, "go").await;
    node.wait_for(&thread, "axon:agent:message:delta").await;
    let idle = format!("/v1/threads/{thread}/idle");
    let (idle, cancelled) = tokio::join!(node.get(&idle), node.control(&thread, "cancel"));
    let log = node.ended(&thread, &invocation, "pathway:abort").await;
    assert_eq!([&idle.ok()["seq"], &cancelled.ok()["seq"]], [log.len(); 2]);
    assert_eq!(answer(&log), "partial");
    until("the provider request to close", async || (provider.open_responses() == 0).then_some(())).await;
    assert_sound(&node.ask(&thread, "again").await);
}

#[tokio::test]
async fn an_ephemeral_thread_ends_with_the_reader_that_is_attached_to_it() {
    let node = Node::start().await;
    let thread = node.thread(json!({"agent": "demo", "ephemeral": true})).await;
    drop(node.stream(&thread, "").await);
    let attached = node.stream(&thread, "attach=true").await;
    node.ask(&thread, "still open").await;
    drop(attached);
    let log = node.wait_for(&thread, "thread:end").await;
    assert_eq!(payloads(&log, "thread:end")[0]["reason"], "client:disconnect");
}
