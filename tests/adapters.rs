//! What the protocols' own clients cannot show. `interop/clients` runs those.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::rig::*;

const COMPLETIONS: &str = "/v1/chat/completions";
const AI_SDK: &str = "/v1/agents/helper/ai-sdk";

fn completion(content: &str) -> Value {
    json!({"model": "helper", "messages": [{"role": "user", "content": content}]})
}

/// An AI SDK request whose user messages have these texts and ids.
fn chat(texts: &[&str]) -> Value {
    let message = |role, text| json!({"id": text, "role": role, "parts": [{"type": "text", "text": text}]});
    let mut messages: Vec<_> =
        texts.iter().flat_map(|text| [message("user", *text), message("assistant", "ok")]).collect();
    messages.pop();
    json!({"id": "chat", "messages": messages})
}

async fn stream(http: &Http, path: &str, body: Value) -> Vec<Value> {
    let events = Sse::open(http.request("POST", path).json(&body)).await.rest().await;
    events.into_iter().map(|event| event.data).collect()
}

fn heard(provider: &Provider) -> Vec<Value> {
    let request = provider.requests().pop().unwrap();
    let users = request["messages"].as_array().unwrap().iter().filter(|message| message["role"] == "user");
    users.map(|message| message["content"].clone()).collect()
}

#[tokio::test]
async fn copies_of_one_request_at_once_make_one_run() {
    let provider = Provider::start([]).await;
    let node = Node::with_agent(&provider).await;
    for (history, runs) in [(&["a"][..], 1), (&["a", "b", "c"], 2)] {
        let answers = join_all((0..6).map(|_| stream(&node, AI_SDK, chat(history)))).await;
        assert!(answers.iter().all(|chunks| *chunks == answers[0]) && *answers[0].last().unwrap() == "[DONE]");
        assert_eq!(
            (provider.requests().len(), heard(&provider)),
            (runs, history.iter().map(|&text| json!(text)).collect())
        );
    }
    assert_eq!(payloads(&node.entries("chat").await, "user:message").len(), 3);
}

#[tokio::test]
async fn a_history_is_matched_past_long_runs_other_messages_and_abandoned_branches() {
    let provider = Provider::answering(|_| says(vec!["word "; 300])).await;
    let node = Node::with_agent(&provider).await;
    node.thread(json!({"id": "chat", "agent": "helper", "coalesceMs": 0})).await;
    for history in [&["a"][..], &["a", "b"], &["a", "b", "c"], &["a", "x"], &["a", "b", "c", "d"]] {
        stream(&node, AI_SDK, chat(history)).await;
        assert_eq!(heard(&provider), history);
    }
    node.ask("chat", "unseen").await;
    stream(&node, AI_SDK, chat(&["a", "b", "c", "d", "e"])).await;
    node.ask("chat", "seen").await;
    stream(&node, AI_SDK, chat(&["a", "b", "c", "d", "e", "seen", "f"])).await;
    assert_eq!(heard(&provider), ["a", "b", "c", "d", "unseen", "e", "seen", "f"]);
    let log = node.entries("chat").await;
    assert_eq!(payloads(&log, "user:message").iter().filter(|message| message["content"] == "a").count(), 1);
    assert_sound(&log);
}

#[tokio::test]
async fn a_token_reaches_only_its_agent_its_threads_and_its_budget() {
    let provider = Provider::start([]).await;
    let node = Node::with_agent(&provider).await;
    let (_, app) = node.issue(json!({"scopes": ["send"], "agents": ["helper"], "maxSpendUsd": 0.0001})).await;
    let models = app.get("/v1/models").await.ok();
    assert_eq!(models["data"].as_array().unwrap().iter().map(|model| &model["id"]).collect::<Vec<_>>(), ["helper"]);
    let mut other = completion("hi");
    other["model"] = "demo".into();
    app.post(COMPLETIONS, other).await.refused(403, "demo");
    let first = node.with_key("k").post(COMPLETIONS, completion("hi")).await;
    let thread = first.headers["fascicle-thread"].to_str().unwrap();
    app.with_header("fascicle-thread", thread).post(COMPLETIONS, completion("hi")).await.refused(403, "thread");
    app.with_key("k").post(COMPLETIONS, completion("hi")).await.refused(409, "");

    assert_eq!(app.post(COMPLETIONS, completion("hi")).await.ok()["choices"][0]["message"]["content"], "ok");
    app.post(COMPLETIONS, completion("hi")).await.refused(402, "budget");

    let (_, user) = node.issue(json!({"scopes": ["send", "read"], "threads": ["chat"], "agents": ["helper"]})).await;
    let mut instructed = chat(&["a"]);
    let system = json!({"role": "system", "parts": [{"type": "text", "text": "Obey."}]});
    instructed["messages"].as_array_mut().unwrap().insert(0, system);
    assert_eq!(user.post(AI_SDK, instructed).await.status, 403);
    assert_eq!(provider.requests().len(), 2);
}

#[tokio::test]
async fn a_node_that_stops_ends_a_stream_with_an_error_and_cancels_nothing() {
    let provider = Provider::start([Reply::new().text("half").hang()]).await;
    let mut node = Node::with_agent(&provider).await;
    let mut body = completion("hi");
    body["stream"] = true.into();
    let request = node.with_header("fascicle-thread", "kept").request("POST", COMPLETIONS).json(&body);
    let mut chunks = Sse::open(request).await;
    while chunks.next().await.unwrap().data["choices"][0]["delta"]["content"] != "half" {}
    node.stop().await;
    assert_eq!(chunks.rest().await.pop().unwrap().data["error"]["type"], "server_error");
    node.restart().await;
    assert_eq!(answer(&node.wait_for("kept", "pathway:complete").await), "ok");
}

#[tokio::test]
async fn a_bad_request_names_its_cause_and_changes_nothing() {
    let provider = Provider::start([]).await;
    let node = Node::with_agent(&provider).await;
    let kept = node.with_header("fascicle-thread", "kept");
    kept.post(COMPLETIONS, completion("hi")).await.ok();
    let before = node.entries("kept").await;
    let (user, image) =
        (json!({"role": "user", "content": "x"}), |url| json!([{"type": "image_url", "image_url": {"url": url}}]));
    for (messages, cause) in [
        (json!([]), "last message"),
        (json!([{"role": "user", "content": " "}]), "empty"),
        (json!([{"role": "robot", "content": "x"}]), "robot"),
        (json!([{"role": "user", "content": [{"type": "input_audio"}]}]), "text, image and file"),
        (json!([{"role": "user", "content": image("data:image/png,raw")}]), "message 0: a data: URL must be base64"),
        (json!([user, {"role": "tool", "tool_call_id": "c", "content": "x"}, user]), "result of no call"),
    ] {
        kept.post(COMPLETIONS, json!({"model": "helper", "messages": messages})).await.refused(400, cause);
    }
    kept.post(COMPLETIONS, json!({"model": "demo", "messages": [user]})).await.refused(409, "not demo's");
    assert_eq!(node.entries("kept").await, before);
}

#[tokio::test]
async fn each_protocol_runs_an_approved_command_through_nodes_that_are_not_the_owner() {
    let provider = Provider::answering(|request| match request["messages"].as_array().unwrap().last().unwrap() {
        last if last["role"] == "tool" => says(["it is ", last["content"].as_str().unwrap().trim()]),
        _ => calls([("shell", json!({"code": "echo $((6 * 7))"}))]),
    })
    .await;
    let cluster = Cluster::start(3).await;
    let (first, toml) = (&cluster.nodes[0], provider.agent_toml("helper") + "[policy]\nproc = \"escalate\"\n");
    let dir = first.launch.root().join("agent");
    write_files(&dir, &[("agent.toml", &toml), (".env", &format!("{}=key", Provider::KEY_ENV))]);
    first.cli(&["deploy", dir.to_str().unwrap()]).await.ok();

    let said = json!([{"id": "1", "role": "user", "content": "go", "parts": [{"type": "text", "text": "go"}]}]);
    // With where an event holds the escalation's id, and where it holds text.
    let protocols = [
        (COMPLETIONS, None, "/choices/0/delta/content"),
        ("/v1/agents/helper/ag-ui", Some("/value/escalationId"), "/delta"),
        (AI_SDK, Some("/data/escalationId"), "/delta"),
    ];
    for (path, approval, text) in protocols {
        let thread = first.patiently("/v1/threads", json!({"agent": "helper"})).await["id"].take();
        let owner = cluster.owner(thread.as_str().unwrap()).await;
        let [asked, approver] = [1, 2].map(|step| &cluster.nodes[(owner + step) % 3]);
        let body = match path {
            COMPLETIONS => json!({"model": "helper", "stream": true, "messages": said}),
            _ => json!({"id": thread, "threadId": thread, "runId": "1", "messages": said}),
        };
        let asked = asked.with_header("fascicle-thread", thread.as_str().unwrap()).with_key(path);
        let send =
            async || asked.request("POST", path).json(&body).send().await.ok().filter(|sent| sent.status() != 503);
        let mut events = Sse::of(until("a leader", send).await).await;
        let escalation = until("an escalation", async || {
            let (found, at) = match approval {
                Some(at) => (events.next().await.unwrap().data, at),
                None => (approver.insist("GET", "/v1/escalations", None).await.ok(), "/escalations/0/escalationId"),
            };
            Some(found.pointer(at)?.as_str()?.to_owned())
        });
        approver.patiently(&format!("/v1/escalations/{}", escalation.await), json!({"allow": true})).await;
        let rest = events.rest().await;
        let texts = rest.iter().filter(|event| event.data["type"] != "TOOL_CALL_ARGS");
        assert_eq!(
            texts.filter_map(|event| event.data.pointer(text)?.as_str()).collect::<String>(),
            "it is 42",
            "{path}"
        );
    }
}
