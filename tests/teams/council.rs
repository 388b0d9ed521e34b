//! Council on one node, through each of its doors.

use fascicle_client::SubscribeOptions;
use fascicle_wire::Payload;

use super::*;

const ENTRIES: &str = "/v1/councils/g/entries";

fn saying(content: &str) -> Value {
    json!({"content": content, "kind": "informational"})
}

#[tokio::test]
async fn a_person_publishes_and_pages_over_http_and_subscribes_over_quic_and_sse() {
    let mut node = Node::start().await;
    assert_eq!(node.get(ENTRIES).await.ok(), json!({"entries": [], "after": 0, "has_more": false}));
    node.thread(json!({"agent": "demo", "group": "g"})).await;
    let (client, mut sse) = (node.client().await, node.stream("council:g", "after=1").await);
    let mut quic = client.subscribe("council:g", SubscribeOptions { after: 1, ..Default::default() }).await.unwrap();

    let (_, ada) = node.issue(json!({"name": "ada", "scopes": ["read", "send"]})).await;
    let first = ada.with_key("k").post(ENTRIES, saying("Plan\nin detail")).await.ok();
    assert_eq!(
        field([&first], "author").into_iter().chain(field([&first], "title")).collect::<Vec<_>>(),
        ["ada", "Plan"]
    );
    assert_eq!(ada.with_key("k").post(ENTRIES, saying("Plan\nin detail")).await.ok(), first);
    ada.with_key("k").post(ENTRIES, saying("another")).await.refused(409, "key");
    let more =
        json!({"content": "more", "kind": "coordination", "thread_id": first["entry_id"], "source_ref": {"ticket": 7}});
    let second: Value = client.post(ENTRIES, &more).await.unwrap();
    assert_eq!(
        [sse.entry().await["payload"].take(), sse.entry().await["payload"].take()],
        [first.clone(), second.clone()]
    );
    let Payload::CouncilEntry(streamed) = within("an entry", quic.next()).await.unwrap().unwrap().payload else {
        panic!()
    };
    assert_eq!((json!(streamed), &second["source_ref"]), (first.clone(), &json!({"ticket": 7})));

    node.restart().await;
    let page = node.get(&format!("{ENTRIES}?limit=1&thread_id={}", first["entry_id"])).await.ok();
    assert_eq!(page, json!({"entries": [first], "after": first["entry_id"], "has_more": true}));
    assert_eq!(node.get(&format!("{ENTRIES}/{}", second["entry_id"])).await.ok(), second);
    assert_eq!(field(node.get("/v1/councils/g/threads").await.ok()["entries"].as_array().unwrap(), "title"), ["Plan"]);
}

#[tokio::test]
async fn a_token_reaches_a_group_only_as_it_reaches_the_groups_log() {
    let node = Node::start().await;
    let (_, reader) = node.issue(json!({"scopes": ["read"]})).await;
    reader.get(ENTRIES).await.ok();
    reader.post(ENTRIES, saying("no")).await.refused(403, "send");
    let (_, confined) = node.issue(json!({"scopes": ["read", "send"], "threads": ["council:g"]})).await;
    confined.post(ENTRIES, saying("yes")).await.ok();
    confined.get("/v1/councils/h/entries").await.refused(403, "council:h");
    confined.post("/v1/councils/g/settings", json!({"improve": true})).await.refused(403, "admin");
}

#[tokio::test]
async fn policy_names_the_functions_that_a_member_may_call() {
    let (node, _provider) = obedient_node("[policy]\ncouncil = { allow = [\"read\", \"publish_spawn\"] }\n", &[]).await;
    node.join("g", "bo").await;
    assert_eq!(node.value("bo", "(await council.read()).entries").await, json!([]));
    for call in [
        "council.publish('x', { kind: 'complain' })",
        "read_session('bo')",
        "council.publish_spawn('x')",
        "subagent.request('x')",
    ] {
        assert!(node.ts("bo", &format!("await {call}")).await.contains("denied by policy"), "{call}");
    }
    assert_eq!(
        field(payloads(&node.entries("bo").await, "capsule:denied"), "fn"),
        ["publish", "read_session", "publish_spawn", "request"]
    );
}

#[tokio::test]
async fn the_command_line_joins_publishes_and_lists() {
    let node = Node::start().await;
    let council = async |words: &[&str]| node.cli(&[&["council"], words].concat()).await;
    assert_eq!(council(&["join", "a team", "demo", "--id", "bo"]).await.ok(), "bo\n");
    node.control("bo", "hold").await.ok();
    let id =
        council(&["publish", "a team", "Status?\n\x1b[2J#9 forged", "--ping", "bo", "--reply-required"]).await.ok();
    for n in 0..60 {
        node.post("/v1/councils/a%20team/entries", saying(&n.to_string())).await.ok();
    }
    let shown = council(&["get", "a team", id.trim()]).await.ok();
    assert!(shown.ends_with("pings bo  [bo: pending]\n    Status?\n    \\u{1b}[2J#9 forged\n"), "{shown}");
    assert_eq!(council(&["read", "a team", "--json"]).await.ok().lines().count(), 61);
    assert_eq!(council(&["read", "a team", "--thread-id", id.trim()]).await.ok(), shown);
    assert_eq!(council(&["threads", "a team"]).await.ok().lines().count(), 62);
    assert_eq!(
        council(&["members", "a team", "--json"]).await.ok(),
        "{\"session_id\":\"bo\",\"title\":\"demo\",\"state\":\"held\"}\n"
    );
    council(&["publish", "a team", "x", "--ping", "nobody"]).await.failed("no open member");
    council(&["annotate", "a team", id.trim(), "x"]).await.failed("not in the Improve register");
}

#[tokio::test]
async fn the_command_line_keeps_the_improve_register() {
    let node = Node::start().await;
    let council = async |words: &[&str]| node.cli(&[&["council"], words].concat()).await.ok();
    assert_eq!(council(&["improve", "g"]).await, "off\n");
    assert_eq!(council(&["improve", "g", "ON"]).await, "on\n");
    let id = node.post(ENTRIES, json!({"content": "slow", "kind": "complain"})).await.ok()["entry_id"].to_string();
    council(&["annotate", "g", &id, "on main too"]).await;
    council(&["close", "g", &id]).await;
    let closed: Value = serde_json::from_str(&council(&["complaints", "g", "--closed", "--json"]).await).unwrap();
    assert_eq!(closed["annotations"], 2);
    council(&["reopen", "g", &id, "it is back"]).await;
    assert_eq!(council(&["complaints", "g", "--json"]).await.lines().count(), 1);
}
