//! Following subagents as they work, on one node.

use super::*;

#[tokio::test]
async fn a_stream_yields_the_childs_entries_and_leaving_it_stops_the_child() {
    let (node, _provider) = obedient_node(POLICY, &[]).await;
    let root = node.thread(json!({"agent": "helper"})).await;
    let code = "let text = ''\nfor await (const e of subagent.stream('three')) if (e.type.endsWith(':delta')) text += e.payload.content\ntext";
    assert_eq!(node.ts(&root, code).await, "I heard three");
    let entries = node.entries(&root).await.into_iter().map(|entry| serde_json::from_str(&entry.to_string()).unwrap());
    let events = Vec::from_iter(entries.flat_map(fascicle_wire::view::events::of).map(|logged| json!(logged.event)));
    assert!(
        events
            .iter()
            .any(|event| event["source"] == "subagent" && event["update"].to_string().contains("assistant.delta"))
    );
    node.ts(&root, "for await (const e of subagent.stream('hang')) if (e.type.endsWith(':delta')) break").await;
    let log = node.at_rest(&root, "subagent:error").await;
    assert_eq!(kinds(&node.entries(child(&log)).await).last_chunk(), Some(&["pathway:abort", "thread:end"]));
}

#[tokio::test]
async fn one_subscription_follows_a_tree_and_resumes_anywhere() {
    let (node, _provider) = obedient_node(POLICY, &[]).await;
    let root = node.thread(json!({"agent": "helper"})).await;
    let (_, holder) = node.issue(json!({"scopes": ["read"], "threads": [root]})).await;
    let path = format!("/v1/threads/{root}/tree");
    let live = Sse::open(holder.request("GET", &path)).await;
    let nested = delegating(&format!("ts:{}", delegating("deep", "{}")), "{}");
    node.ts(
        &root,
        &format!(
            "{nested}; for await (const _ of subagent.stream('wide')); await subagent.request('x', {{ agent: 'no' }})"
        ),
    )
    .await;
    node.control(&root, "close").await.ok();

    let events = live.rest().await;
    let all: Vec<_> = events.iter().map(|event| event.data.clone()).collect();
    let threads = std::collections::BTreeSet::from_iter(field(&all, "threadId"));
    assert_eq!(threads.len(), 4);
    let of = |entries: &[Value], thread: &str| {
        Vec::from_iter(entries.iter().filter(|entry| entry["threadId"] == thread).cloned())
    };
    let place = |wanted: &dyn Fn(&Value) -> bool| all.iter().position(wanted).unwrap();
    for &thread in &threads {
        let mut own = node.entries(thread).await;
        own.retain(|entry| kind(entry) != "subagent:entry");
        assert_eq!(of(&all, thread), own);
        if thread != root {
            let announced = |of_kind| place(&|entry| kind(entry) == of_kind && entry["payload"]["id"] == thread);
            assert!(announced("subagent:start") < place(&|entry| *entry == own[0]));
            assert!(announced("subagent:complete") > place(&|entry| Some(entry) == own.last()));
        }
    }
    for (at, event) in events.iter().enumerate().step_by(3) {
        let resumed = holder.request("GET", &path).header("last-event-id", event.id.as_ref().unwrap());
        let rest: Vec<_> = Sse::open(resumed).await.rest().await.into_iter().map(|event| event.data).collect();
        assert!(threads.iter().all(|thread| of(&rest, thread) == of(&all[at + 1..], thread)), "after {:?}", event.id);
    }
    for cursor in ["x", "9999", "5,1:0", "5,0:0", "5,"] {
        holder.get(&format!("{path}?after={cursor}")).await.refused(400, "cursor");
    }
    let printed = node.cli(&["tail", &root, "--tree", "--json"]).await.ok();
    let tailed: Vec<Value> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(threads.iter().all(|thread| of(&tailed, thread) == of(&all, thread)));
    node.get(&format!("/v1/threads/{}/tree", node.thread(json!({})).await)).await.refused(409, "no agent");
}
