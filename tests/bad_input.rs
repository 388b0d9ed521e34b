//! Bad requests, and each stated limit from both sides.

use fascicle_client::wire::{Code, NewEntry, Payload};
use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn each_refusal_has_the_error_form_names_its_cause_and_stores_nothing() {
    let node = Node::start().await;
    node.thread(json!({"id": "t"})).await;
    node.thread(json!({"id": "a", "agent": "demo"})).await;
    let before = node.get("/v1/threads").await.ok();
    let good = custom(1).to_string();
    let cases: &[(&str, &str, u16, &str)] = &[
        ("GET /v1/nothing", "", 404, "no route GET /v1/nothing"),
        ("GET /nothing", "", 404, "no route"),
        ("PUT /v1/threads", "", 405, "PUT"),
        ("GET /v1/threads/missing", "", 404, "missing"),
        ("GET /v1/threads/%ff", "", 400, "UTF-8"),
        ("POST /v1/threads/missing/messages", r#"{"content": "x"}"#, 404, "missing"),
        ("POST /v1/threads/missing/cancel", "", 404, "missing"),
        ("POST /v1/threads", "{", 400, "line 1"),
        ("POST /v1/threads", "{} {}", 400, "trailing"),
        ("POST /v1/threads", r#"{"agnet": "demo"}"#, 400, "agnet"),
        ("POST /v1/threads", r#"{"agent": "nobody"}"#, 404, "one of: demo"),
        ("POST /v1/threads", r#"{"id": ""}"#, 400, "blank"),
        ("POST /v1/threads", r#"{"id": ".."}"#, 400, "dots"),
        ("POST /v1/threads", r#"{"name": "a\u0000b"}"#, 400, "control"),
        ("POST /v1/threads", r#"{"context": 1}"#, 400, "object"),
        ("POST /v1/threads", r#"{"coalesceMs": 10001}"#, 400, "coalesceMs"),
        ("POST /v1/threads/t/entries", "[]", 400, "at least one"),
        ("POST /v1/threads/t/entries", &good, 400, "sequence"),
        ("POST /v1/threads/t/entries", &format!(r#"[{good}, {{"type": "no:such", "payload": {{}}}}]"#), 400, "no:such"),
        ("POST /v1/threads/t/entries", r#"[{"type": "user:message", "payload": {}}]"#, 400, "content"),
        ("POST /v1/threads/a/entries", &format!("[{good}]"), 409, "agent"),
        ("POST /v1/threads/t/messages", r#"{"content": "x"}"#, 409, "agent"),
        ("POST /v1/threads/a/messages", r#"{"content": " "}"#, 400, "empty"),
        ("POST /v1/threads/a/messages", r#"{"content": "x", "mode": "now"}"#, 400, "steer"),
        ("POST /v1/threads/a/hold", r#"{"for": 3}"#, 400, "for"),
        ("GET /v1/threads/t/entries?limit=0", "", 400, "1 to 1000"),
        ("GET /v1/threads/t/entries?limit=1001", "", 400, "1 to 1000"),
        ("GET /v1/threads/t/entries?limit=many", "", 400, "limit"),
        ("GET /v1/threads/t/entries?view=all", "", 400, "events"),
        ("GET /v1/threads/t/entries?afetr=1", "", 400, "afetr"),
    ];
    for (route, body, status, cause) in cases {
        let (method, path) = route.split_once(' ').unwrap();
        println!("{route} {body}");
        Answer::of(node.request(method, path).body(body.to_string())).await.refused(*status, cause);
    }
    Answer::of(node.request("POST", "/v1/threads").body(b"{\"id\": \"\xff\"}".to_vec())).await.refused(400, "unicode");
    assert_eq!(node.get("/v1/threads").await.ok(), before);
}

#[tokio::test]
async fn a_body_is_read_as_people_send_it() {
    let node = Node::start().await;
    for body in ["", " \r\n", "\u{feff}{\r\n}\r\n"] {
        let request = node.request("POST", "/v1/threads").header("content-type", "application/x-www-form-urlencoded");
        Answer::of(request.body(body)).await.ok();
    }
}

#[tokio::test]
async fn ids_keys_and_nesting_pass_at_their_limit_and_not_past_it() {
    let node = Node::start().await;
    for field in ["id", "name"] {
        node.thread(json!({field: "é".repeat(100)})).await;
        node.post("/v1/threads", json!({field: "é".repeat(100) + "x"})).await.refused(413, "200 bytes");
    }
    node.thread(json!({"group": "é".repeat(64)})).await;
    node.post("/v1/threads", json!({"group": "é".repeat(64) + "x"})).await.refused(400, "128 bytes");
    node.get(&format!("/v1/threads/{}/stream", "x".repeat(201))).await.refused(413, "200 bytes");
    node.with_key(&"k".repeat(255)).thread(json!({})).await;
    node.with_key(&"k".repeat(256)).post("/v1/threads", json!({})).await.refused(400, "255 bytes");

    let thread = node.thread(json!({})).await;
    let nested = async |depth: usize| {
        let (open, close) = ("[".repeat(depth), "]".repeat(depth));
        let body = format!(r#"[{{"type": "custom", "payload": {{"name": "n", "data": {open}{close}}}}}]"#);
        Answer::of(node.request("POST", &format!("/v1/threads/{thread}/entries")).body(body)).await
    };
    assert_eq!(nested(128).await.ok()["seq"], 2);
    nested(129).await.refused(400, "128 levels");
    nested(1_000_000).await.refused(400, "128 levels");
}

#[tokio::test]
async fn the_default_request_limit_is_32_mib() {
    let node = Node::start().await;
    let padded = |bytes: usize| node.request("POST", "/v1/threads").body("{}".to_owned() + &" ".repeat(bytes - 2));
    Answer::of(padded(32 << 20)).await.ok();
    Answer::of(padded((32 << 20) + 1)).await.refused(413, "33554432 bytes");
}

#[tokio::test]
async fn a_body_of_unknown_length_is_held_to_the_same_limit() {
    let node = Node::launch().flags(["--request-bytes", "2048"]).start().await;
    let chunked = |last: &'static str| {
        let chunks = [" ".repeat(2046), last.to_owned()].map(Ok::<_, std::io::Error>);
        node.request("POST", "/v1/threads").body(reqwest::Body::wrap_stream(futures_util::stream::iter(chunks)))
    };
    Answer::of(chunked("{}")).await.ok();
    Answer::of(chunked("{ }")).await.refused(413, "2048 bytes");
    let fault = node.client().await.post::<Value>("/v1/threads", &json!({"id": "x".repeat(2048)})).await.unwrap_err();
    assert_eq!(fault.code, Code::TooLarge);
}

#[tokio::test]
async fn the_default_entry_limit_is_16_mib_on_both_gateways() {
    let node = Node::start().await;
    let (client, thread) = (node.client().await, node.thread(json!({})).await);
    let delta = |bytes: usize| [NewEntry::new(Payload::MessageDelta("x".repeat(bytes).into()))];
    // The rest of the record takes 21 bytes.
    let most = (16 << 20) - 21;
    assert_eq!(client.append(&thread, &delta(most)).await, Ok(2));
    let fault = client.append(&thread, &delta(most + 1)).await.unwrap_err();
    assert!(fault.code == Code::TooLarge && fault.message.contains("16777216"), "{fault}");
    node.post(&format!("/v1/threads/{thread}/entries"), json!(delta(most + 1))).await.refused(413, "16777216");
    assert_eq!(node.append(&thread, "next").await, 3);
}

#[tokio::test]
async fn the_entry_limit_covers_messages_and_context() {
    let node = Node::launch().flags(["--entry-bytes", "4096"]).start().await;
    let thread = node.thread(json!({"agent": "demo", "context": {"text": "x".repeat(3000)}})).await;
    node.post("/v1/threads", json!({"context": {"text": "x".repeat(4096)}})).await.refused(413, "4096");
    let path = format!("/v1/threads/{thread}/messages");
    node.post(&path, json!({"content": "x".repeat(3000)})).await.ok();
    node.post(&path, json!({"content": "x".repeat(4096)})).await.refused(413, "4096");
}
