//! Tokens: what each allows, and what happens when one ends.

use fascicle::engine::{Message, Request};
use fascicle_client::wire::{Code, NewEntry, Payload};
use fascicle_client::{Access, Client, SubscribeOptions};
use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn every_api_path_needs_a_valid_token() {
    let node = Node::start().await;
    let (prefix, _) = node.token.rsplit_once('_').unwrap();
    for path in ["/v1/threads", "/v1/agents", "/v1/nothing"] {
        let bare = Answer::of(node.bare.get(format!("{}{path}", node.url))).await;
        bare.refused(401, "Authorization: Bearer");
        assert_eq!(bare.headers["www-authenticate"], "Bearer");
        for token in ["wrong", &format!("{prefix}_"), &format!("{}0", node.token)] {
            node.with_token(token).get(path).await.refused(401, "token");
        }
    }
    let wrong = Access { token: format!("{prefix}_wrong"), ..node.access() };
    assert_eq!(Client::connect(&wrong).await.err().unwrap().code, Code::Unauthorized);
    let lower_case =
        node.bare.get(format!("{}/v1/threads", node.url)).header("authorization", format!("bearer  {}", node.token));
    Answer::of(lower_case).await.ok();
}

#[tokio::test]
async fn each_scope_opens_its_own_routes_and_no_others() {
    let node = Node::start().await;
    node.thread(json!({"id": "t"})).await;
    node.thread(json!({"id": "a", "agent": "demo"})).await;
    let routes = [
        ("read", "GET /v1/threads", json!({})),
        ("read", "GET /v1/threads/t", json!({})),
        ("read", "GET /v1/threads/t/entries", json!({})),
        ("read", "GET /v1/threads/t/stream?follow=false", json!({})),
        ("read", "GET /v1/threads/a/state", json!({})),
        ("send", "POST /v1/threads", json!({})),
        ("send", "POST /v1/threads/t/entries", json!([custom(1)])),
        ("send", "POST /v1/threads/a/hold", json!({})),
        ("send", "POST /v1/threads/a/messages", json!({"content": "x"})),
        ("send", "POST /v1/threads/a/cancel", json!({})),
        ("send", "POST /v1/agents/demo/engine", json!({})),
        ("admin", "POST /v1/threads/a/settings", json!({"model": "large"})),
        ("admin", "POST /v1/tokens", json!({"scopes": ["admin"]})),
        ("admin", "GET /v1/tokens", json!({})),
        ("admin", "DELETE /v1/threads/t", json!({})),
    ];
    for scope in ["read", "send", "approve", "admin"] {
        let (_, holder) = node.issue(json!({"scopes": [scope]})).await;
        for (needed, route, body) in &routes {
            let (method, path) = route.split_once(' ').unwrap();
            let answer = Answer::of(holder.request(method, path).json(body)).await;
            if [*needed, "admin"].contains(&scope) { _ = answer.ok() } else { answer.refused(403, needed) }
        }
    }
}

#[tokio::test]
async fn a_confined_token_reaches_only_what_it_names_on_both_gateways() {
    let node = Node::start().await;
    for id in ["mine", "other"] {
        node.thread(json!({"id": id})).await;
    }
    let (_, holder) = node.issue(json!({"scopes": ["read", "send"], "threads": ["new", "mine"]})).await;
    holder.append("mine", 1).await;
    for path in ["other", "other/entries", "other/stream", "missing"] {
        holder.get(&format!("/v1/threads/{path}")).await.refused(403, "does not reach");
    }
    for wish in
        [json!({}), json!({"id": "x"}), json!({"id": "new", "agent": "demo"}), json!({"id": "new", "group": "g"})]
    {
        holder.post("/v1/threads", wish).await.refused(403, "this token");
    }
    holder.post("/v1/agents/demo/engine", json!({})).await.refused(403, "does not reach");
    let listed = holder.get("/v1/threads").await.ok();
    assert_eq!(listed["threads"].as_array().unwrap().iter().map(|thread| &thread["id"]).collect::<Vec<_>>(), ["mine"]);
    holder.thread(json!({"id": "new"})).await;

    let client = node.client_with(&holder.token).await;
    let entry = [NewEntry::new(Payload::MessageDelta("x".into()))];
    assert_eq!(client.append("mine", &entry).await, Ok(3));
    assert_eq!(client.append("other", &entry).await.unwrap_err().code, Code::Forbidden);
    assert_eq!(client.subscribe("other", SubscribeOptions::default()).await.err().unwrap().code, Code::Forbidden);
    assert_eq!(client.page("other", 0, 10).await.unwrap_err().code, Code::Forbidden);
}

#[tokio::test]
async fn revoking_ends_that_tokens_streams_and_no_others() {
    let mut node = Node::start().await;
    let thread = node.thread(json!({})).await;
    let (id, holder) = node.issue(json!({"scopes": ["read"]})).await;
    let (revoked, mut spared) = (holder.stream(&thread, "after=1").await, node.stream(&thread, "after=1").await);
    let options = SubscribeOptions { after: 1, ..Default::default() };
    let mut subscription = node.client_with(&holder.token).await.subscribe(&thread, options).await.unwrap();

    node.delete(&format!("/v1/tokens/{id}")).await.ok();
    assert_ends_with_auth_error(revoked, "revoked").await;
    assert_eq!(within("the end", subscription.next()).await.unwrap().unwrap_err().code, Code::Unauthorized);
    node.append(&thread, "after").await;
    assert_eq!(kind(&spared.entry().await), "custom");
    node.delete(&format!("/v1/tokens/{id}")).await.refused(404, "no token");

    node.restart().await;
    node.with_token(&holder.token).get("/v1/threads").await.refused(401, "revoked");
}

#[tokio::test]
async fn a_token_that_expires_serves_an_event_source_until_then() {
    let node = Node::start().await;
    let thread = node.thread(json!({})).await;
    let in_query =
        |token: &str| node.bare.get(format!("{}/v1/threads/{thread}/stream?after=1&access_token={token}", node.url));
    Answer::of(in_query(&node.token)).await.refused(401, "only a token that expires");

    // On a slow machine a token can expire before its first use.
    for life in [1, 4, 30] {
        let (_, holder) = node.issue(json!({"scopes": ["read", "send"], "expiresInS": life})).await;
        let post = node.bare.post(format!("{}/v1/threads?access_token={}", node.url, holder.token));
        Answer::of(post).await.refused(401, "Authorization");
        let response = in_query(&holder.token).send().await.unwrap();
        if response.status() == 200 {
            assert_ends_with_auth_error(Sse::of(response).await, "expired").await;
            return holder.get("/v1/threads").await.refused(401, "expired");
        }
    }
    panic!("no token opened a stream");
}

async fn assert_ends_with_auth_error(stream: Sse, cause: &str) {
    let [entry, fault] = &stream.rest().await[..] else { panic!("expected two last events") };
    assert_eq!((&entry.id, kind(&entry.data)), (&None, "axon:agent:error"));
    assert_eq!(entry.data["payload"]["kind"], "auth:error");
    assert!(fault.data["error"]["message"].as_str().unwrap().contains(cause), "{fault:?}");
}

#[tokio::test]
async fn the_root_token_outlasts_restarts_until_it_is_replaced() {
    let mut node = Node::start().await;
    let (root, (_, issued)) = (node.token.clone(), node.issue(json!({"scopes": ["read"]})).await);
    node.restart().await;
    assert_eq!(node.token, root);

    node.delete("/v1/tokens/root").await.ok();
    node.get("/v1/threads").await.refused(401, "revoked");
    let replaced = until("client.json", async || Some(node.access().token).filter(|token| *token != root)).await;
    node.with_token(&replaced).get("/v1/tokens").await.ok();
    node.with_token(&issued.token).get("/v1/threads").await.ok();
}

#[tokio::test]
async fn an_issued_token_is_nowhere_on_disk_in_a_listing_or_in_the_log() {
    let node = Node::launch().flags(["--log", "fascicle=trace"]).start().await;
    let (id, holder) = node.with_key("k").issue(json!({"scopes": ["read"], "name": "dashboard"})).await;
    assert_eq!(holder.get("/v1/whoami").await.ok()["name"], "dashboard");
    let secret = holder.token.rsplit('_').next().unwrap();
    let listing = node.get("/v1/tokens").await.ok().to_string();
    assert!(listing.contains(&id) && !listing.contains(secret) && !node.output().contains(secret));
    let is_on_disk = |text: &str| files_under(&node.data()).iter().any(|file| holds(file, text));
    assert!(is_on_disk("dashboard") && !is_on_disk(secret));
}

fn holds(file: &std::path::Path, text: &str) -> bool {
    use std::io::Read;
    // Journals are made at their full size, and filled from the start.
    let mut start = Vec::new();
    std::fs::File::open(file).and_then(|file| file.take(1 << 20).read_to_end(&mut start)).ok();
    String::from_utf8_lossy(&start).contains(text)
}

#[tokio::test]
async fn a_wish_that_would_not_mean_what_it_says_is_refused() {
    let node = Node::start().await;
    let names = |count: usize| (0..count).map(|index| index.to_string()).collect::<Value>();
    node.issue(json!({"scopes": ["read"], "threads": names(1000)})).await;
    for (wish, cause) in [
        (json!({"scopes": ["read"], "threads": names(1001)}), "1000"),
        (json!({"scopes": []}), "scopes"),
        (json!({"scopes": ["write"]}), "write"),
        (json!({"scopes": ["admin"], "threads": ["t"]}), "admin"),
        (json!({"scopes": ["read"], "thread": ["t"]}), "thread"),
        (json!({"scopes": ["read"], "expiresInS": 0}), "expiresInS"),
        (json!({"scopes": ["read"], "expiresInS": u64::MAX}), "expiresInS"),
        (json!({"scopes": ["send"], "maxSpendUsd": -1}), "maxSpendUsd"),
    ] {
        node.post("/v1/tokens", wish).await.refused(400, cause);
    }

    let (_, deputy) = node.issue(json!({"scopes": ["admin"], "expiresInS": 3600})).await;
    let (_, heir) = deputy.issue(json!({"scopes": ["admin"]})).await;
    assert_eq!(heir.get("/v1/whoami").await.ok()["expiresMs"], deputy.get("/v1/whoami").await.ok()["expiresMs"]);
}

#[tokio::test]
async fn a_token_over_its_rate_is_told_when_to_retry() {
    let node = Node::start().await;
    let thread = node.thread(json!({})).await;
    let (_, holder) = node.issue(json!({"scopes": ["read", "send"], "requestsPerMinute": 2})).await;
    let client = node.client_with(&holder.token).await;
    holder.append(&thread, 1).await;
    client.append(&thread, &[NewEntry::new(Payload::MessageDelta("x".into()))]).await.unwrap();

    let over = holder.post(&format!("/v1/threads/{thread}/entries"), json!([custom(3)])).await;
    over.refused(429, "2 requests a minute");
    assert_eq!(over.body["error"]["kind"], "rate:error");
    assert!(over.body["error"]["retryAfterMs"].as_u64().unwrap() <= 30_001 && over.headers.contains_key("retry-after"));
    let over = holder.post("/v1/chat/completions", json!({"model": "any", "messages": []})).await;
    assert!(over.body["error"]["type"] == "rate_limit_error" && over.headers.contains_key("retry-after"));
    assert_eq!(node.append(&thread, "another token").await, 4);
}

#[tokio::test]
async fn a_spend_limit_holds_across_threads_and_a_kill() {
    let provider = Provider::start([]).await;
    let mut node = Node::with_agent(&provider).await;
    // An answer costs 0.00014, so the second passes the limit.
    let (_, holder) = node.issue(json!({"scopes": ["read", "send"], "maxSpendUsd": 0.0002})).await;
    let (first, second) =
        (node.thread(json!({"agent": "helper"})).await, node.thread(json!({"agent": "helper"})).await);
    holder.ask(&first, "one").await;
    holder.with_key("k").ask(&second, "two").await;

    node.restart().await;
    let holder = node.with_token(&holder.token);
    let refused = holder.post(&format!("/v1/threads/{first}/messages"), json!({"content": "three"})).await;
    refused.refused(402, "budget");
    assert_eq!(refused.body["error"]["kind"], "balance:error");
    holder.post("/v1/agents/helper/engine", json!({})).await.refused(402, "budget");
    holder.with_key("k").ask(&second, "two").await;
    assert_eq!(provider.requests().len(), 2);
}

#[tokio::test]
async fn a_spend_limit_stops_a_run_that_would_go_on() {
    let provider = Provider::answering(|_| calls([("missing", json!({}))])).await;
    let node = Node::with_agent(&provider).await;
    let (_, holder) = node.issue(json!({"scopes": ["send"], "maxSpendUsd": 0.0003})).await;
    let thread = holder.thread(json!({"agent": "helper"})).await;
    let invocation = holder.send(&thread, json!({"content": "go", "maxCostUsd": 100})).await;
    let log = node.ended(&thread, &invocation, "pathway:error").await;
    assert_eq!(payloads(&log, "axon:agent:error")[0]["kind"], "balance:error");
    assert_eq!(provider.requests().len(), 3);
}

#[tokio::test]
async fn messages_queued_while_there_was_money_do_not_each_get_all_of_it() {
    let provider = Provider::start([]).await;
    let node = Node::with_agent(&provider).await;
    let (_, holder) = node.issue(json!({"scopes": ["send"], "maxSpendUsd": 0.0002})).await;
    let thread = holder.thread(json!({"agent": "helper"})).await;
    holder.control(&thread, "hold").await.ok();
    for _ in 0..5 {
        holder.send(&thread, "go").await;
    }
    let path = format!("/v1/threads/{thread}/messages");
    holder.post(&path, json!({"content": "go", "account": "root"})).await.refused(400, "unknown field `account`");
    assert!(!holder.post(&path, json!({"contnet": "go"})).await.body.to_string().contains("account"));
    holder.control(&thread, "continue").await.refused(403, "spend limit");
    holder.control(&thread, "release").await.ok();
    node.get(&format!("/v1/threads/{thread}/idle")).await.ok();
    assert_eq!((provider.requests().len(), payloads(&node.entries(&thread).await, "pathway:error").len()), (2, 3));
    node.ask(&thread, "the operator has no limit").await;
}

#[tokio::test]
async fn a_token_with_a_spend_limit_runs_sixteen_at_once_and_no_more() {
    let provider = Provider::answering(|_| Reply::new().hang()).await;
    let node = Node::with_agent(&provider).await;
    let (_, holder) = node.issue(json!({"scopes": ["send"], "maxSpendUsd": 1})).await;
    let (path, request) = ("/v1/agents/helper/engine", json!(Request::new([Message::user("go")])));
    let mut calls = Vec::new();
    for _ in 0..16 {
        holder.send(&holder.thread(json!({"agent": "helper"})).await, "go").await;
        calls.push(Sse::open(holder.request("POST", path).json(&request)).await);
    }
    until("all the calls", async || (provider.open_responses() == 32).then_some(())).await;
    holder.post(path, request).await.refused(429, "16 engine calls");
    let thread = holder.thread(json!({"agent": "helper"})).await;
    let log = node.ended(&thread, &holder.send(&thread, "go").await, "pathway:error").await;
    assert_eq!(payloads(&log, "axon:agent:error")[0]["kind"], "rate:error");
}

#[tokio::test]
async fn only_listed_origins_may_call_from_a_browser() {
    let node =
        Node::launch().env("FASCICLE_CORS_ORIGIN", "https://App.example.com:443/,http://localhost:5173").start().await;
    let preflight = |origin| {
        let request = node.bare.request(reqwest::Method::OPTIONS, format!("{}/v1/threads", node.url));
        Answer::of(request.header("origin", origin).header("access-control-request-method", "POST"))
    };
    for origin in ["https://app.example.com", "http://localhost:5173"] {
        assert_eq!(preflight(origin).await.headers["access-control-allow-origin"], origin);
        let refusal = node.with_token("wrong").with_header("origin", origin).get("/v1/threads").await;
        assert_eq!(refusal.headers["access-control-allow-origin"], origin);
    }
    for origin in ["http://app.example.com", "https://app.example.com.example", "null"] {
        preflight(origin).await.refused(403, "--cors-origin");
        let answer = node.with_header("origin", origin).get("/v1/threads").await;
        assert!(!answer.headers.contains_key("access-control-allow-origin"));
    }
}

#[tokio::test]
async fn a_conversation_only_token_sees_no_reasoning_command_or_cost_by_any_way() {
    let thinks = Reply::new().thinking("PRIVATE thought").text("Hello").finish("stop");
    let provider = Provider::start([calls([("PRIVATE_tool", json!({"code": "PRIVATE"}))]), thinks]).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper", "context": {"plan": "PRIVATE"}})).await;
    let wish = json!({"scopes": ["read", "send"], "threads": [thread], "conversationOnly": true, "maxSpendUsd": 1});
    let (_, holder) = node.issue(wish).await;
    // This reader's rendering of the tail must not be shared with the other's.
    let (whole, live) = (node.stream(&thread, "").await, holder.stream(&thread, "").await);
    node.ended(&thread, &holder.send(&thread, "hi").await, "pathway:complete").await;
    holder.control(&thread, "close").await.ok();
    let text_of = |events: Vec<SseEvent>| events.into_iter().map(|event| event.data.to_string()).collect::<String>();
    assert!(text_of(whole.rest().await).contains("PRIVATE thought"));

    let mut seen = vec![text_of(live.rest().await)];
    for view in ["entries", "events", "agent"] {
        let query = format!("view={view}");
        seen.push(json!(holder.pages(&thread, &query).await).to_string());
        seen.push(text_of(holder.stream(&thread, &query).await.rest().await));
        seen.push(node.cli(&["tail", &thread, "--json", "--view", view, "--token", &holder.token]).await.ok());
    }
    for text in seen {
        let shows = |hidden| text.contains(hidden);
        assert!(shows("Hello") && !["PRIVATE", "0.000", "maxCostUsd", "scripted"].into_iter().any(shows), "{text}");
    }
    for route in ["state", "context"] {
        holder.get(&format!("/v1/threads/{thread}/{route}")).await.refused(403, "only the conversation");
    }
}
