//! The agent loop across real kills, sockets and gateways. `actors` tests its rules in one process.

use std::fs;
use std::path::{Path, PathBuf};

use fascicle_client::wire::api::SendMessage;
use fascicle_client::wire::payload::Mode;
use serde_json::{Value, json};

use crate::rig::*;

const SHELL: &str = "[policy]\nproc = true\n";

fn messages(request: &Value) -> &[Value] {
    request["messages"].as_array().unwrap()
}

/// What the user said in a request.
fn said(request: &Value) -> Vec<&str> {
    let users = messages(request).iter().filter(|message| message["role"] == "user");
    users.filter_map(|message| message["content"].as_str()).collect()
}

/// Answers `work NAME` with two turns of calls, each of which adds a line to the file NAME, and then with text.
fn worker(request: &Value) -> Reply {
    let start = messages(request).iter().rposition(|message| message["role"] == "user").unwrap();
    let Some(file) = messages(request)[start]["content"].as_str().unwrap().strip_prefix("work ") else {
        return says(["ok"]);
    };
    let note = |line| ("shell", json!({"code": format!("echo {line} >> {file}")}));
    match messages(request).len() - start {
        1 => calls([note("a"), note("b")]),
        4 => calls([note("c")]),
        _ => says(["all ", "done"]),
    }
}

fn find(dir: &Path, name: &str) -> Option<PathBuf> {
    let mut paths = fs::read_dir(dir).ok()?.flatten().map(|entry| entry.path());
    paths.find_map(|path| if path.ends_with(name) { Some(path) } else { find(&path, name) })
}

/// Checks a thread after a run of [`worker`] was disturbed: no effect came twice, none that is logged is missing, and the
/// next message works.
async fn assert_recovered(node: &Node, thread: &str) {
    let log = node.ask(thread, "again").await;
    assert_sound(&log);
    assert_eq!(answer(&log), "ok");
    let text = find(&node.data(), &format!("{thread}.txt")).map(|file| fs::read_to_string(file).unwrap());
    for (call, result) in payloads(&log, "tool:call").into_iter().map(|call| (call, result_of(&log, call))) {
        let line = call["arguments"]["code"].as_str().unwrap().split(' ').nth(1).unwrap();
        let times = text.iter().flat_map(|text| text.lines()).filter(|written| *written == line).count();
        assert!(times == 1 || (times == 0 && result["status"] != "completed"), "{line} ran {times} times: {result}");
    }
}

fn result_of<'a>(log: &'a [Value], call: &Value) -> &'a Value {
    payloads(log, "tool:result").into_iter().find(|result| result["callId"] == call["callId"]).unwrap()
}

/// Starts a run of [`worker`] in a new thread, and returns once its entry number `point` has been read. `None` if the
/// run has no such entry.
async fn run_to(node: &Node, point: usize) -> Option<(String, String)> {
    let thread = node.thread(json!({"agent": "helper", "id": format!("point-{point}")})).await;
    let mut stream = node.stream(&thread, "after=1").await;
    let invocation = node.send(&thread, format!("work {thread}.txt")).await;
    for _ in 0..point {
        if ENDINGS.contains(&kind(&stream.entry().await)) {
            return None;
        }
    }
    Some((thread, invocation))
}

#[tokio::test]
async fn a_kill_on_reading_any_entry_of_a_run_repeats_no_effect() {
    let provider = Provider::answering(worker).await;
    let mut node = Node::launch().agent(&provider, SHELL, &[]).start().await;
    let mut point = 1;
    while let Some((thread, invocation)) = run_to(&node, point).await {
        node.restart().await;
        assert_eq!(answer(&node.ended(&thread, &invocation, "pathway:complete").await), "all done");
        assert_recovered(&node, &thread).await;
        point += 1;
    }
    assert!(point > 20, "the run had only {point} entries");
}

#[tokio::test]
async fn a_cancel_on_reading_any_entry_of_a_run_leaves_nothing_pending() {
    let provider = Provider::answering(worker).await;
    let node = Node::launch().agent(&provider, SHELL, &[]).start().await;
    let mut point = 1;
    while let Some((thread, _)) = run_to(&node, point).await {
        node.control(&thread, "cancel").await.ok();
        assert_recovered(&node, &thread).await;
        point += 1;
    }
    assert!(point > 20, "the run had only {point} entries");
}

#[tokio::test]
async fn a_cancel_over_either_gateway_closes_the_providers_connection() {
    let arguing = json!({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "shell", "arguments": "{\"co"}}]});
    let half = || Reply::new().delta(arguing.clone()).text("half").hang();
    let provider = Provider::start([half(), half()]).await;
    let node = Node::with_agent(&provider).await;
    let mut thread = String::new();
    for over_quic in [false, true] {
        thread = node.thread(json!({"agent": "helper"})).await;
        let invocation = node.send(&thread, "go").await;
        node.wait_for(&thread, "axon:agent:message:delta").await;
        assert_eq!(provider.open_responses(), 1);
        match over_quic {
            true => node.client().await.cancel(&thread).await.unwrap(),
            false => drop(node.control(&thread, "cancel").await.ok()),
        }
        until("the connection to close", async || (provider.open_responses() == 0).then_some(())).await;
        let log = node.ended(&thread, &invocation, "pathway:abort").await;
        assert_eq!(payloads(&log, "axon:agent:message"), [&json!({"content": "half", "interrupted": true})]);
    }
    assert_sound(&node.ask(&thread, "again").await);
    assert!(messages(&provider.requests()[2]).iter().all(|message| message["tool_calls"].is_null()));
}

#[tokio::test]
async fn input_of_every_kind_from_both_gateways_outlives_a_kill_in_order() {
    let provider = Provider::start([Reply::new().text("lost").hang()]).await;
    let mut node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let first = node.send(&thread, "first").await;
    node.wait_for(&thread, "axon:agent:message:delta").await;
    let quic = node.client().await;
    let queued = quic.send(&thread, &"queued".into()).await.unwrap();
    assert_eq!(node.send(&thread, json!({"content": "follow-up", "mode": "followUp"})).await, first);
    let steering = SendMessage { mode: Some(Mode::Steer), .."steering".into() };
    assert_eq!(quic.send(&thread, &steering).await.unwrap().invocation_id, first);
    let rejected = json!({"content": "rejected", "mode": "reject"});
    node.post(&format!("/v1/threads/{thread}/messages"), rejected).await.refused(409, "busy");

    node.restart().await;
    let log = node.ended(&thread, &queued.invocation_id, "pathway:complete").await;
    assert_sound(&log);
    let last = provider.requests().pop().unwrap();
    assert_eq!(said(&last), ["first", "steering", "follow-up", "queued"]);
    assert!(!last.to_string().contains("lost"));
}

#[tokio::test]
async fn the_controls_work_over_quic_as_over_http() {
    let provider = Provider::start([Reply::new().text("half").hang(), Reply::failure(400, "no")]).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let (quic, path) = (node.client().await, |action| format!("/v1/threads/{thread}/{action}"));
    let post = async |action, body: Value| quic.post::<Value>(&path(action), &body).await;

    node.send(&thread, "first").await;
    node.wait_for(&thread, "axon:agent:message:delta").await;
    let state: Value = quic.get(&path("state")).await.unwrap();
    assert_eq!((&state["streamingMessage"], &state), (&json!("half"), &node.get(&path("state")).await.ok()));
    assert!(post("reset", json!({})).await.unwrap_err().message.contains("while an invocation runs"));
    post("queues", json!({"content": "withdrawn", "mode": "steer"})).await.unwrap();
    post("queues/clear", json!({})).await.unwrap();

    let second = node.send(&thread, json!({"content": "second", "mode": "interrupt"})).await;
    node.ended(&thread, &second, "pathway:error").await;
    post("settings", json!({"systemPrompt": "Be brief."})).await.unwrap();
    post("continue", json!({})).await.unwrap();
    quic.get::<Value>(&path("idle")).await.unwrap();
    let continued = provider.requests().pop().unwrap();
    assert_eq!(said(&continued), ["first", "second"]);
    assert!(messages(&continued)[0]["content"].as_str().unwrap().contains("Be brief."));

    post("reset", json!({})).await.unwrap();
    assert_sound(&node.ask(&thread, "third").await);
    assert_eq!(said(&provider.requests().pop().unwrap()), ["third"]);
}

#[tokio::test]
async fn a_signature_goes_back_to_its_model_after_a_restart_and_to_no_other() {
    let signature = json!({"google": {"thought_signature": "c2lnbmVk"}});
    let call =
        json!({"index": 0, "id": "c", "function": {"name": "none", "arguments": "{}"}, "extra_content": signature});
    let signed = Reply::new().delta(json!({"tool_calls": [call]})).finish("tool_calls");
    let provider = Provider::start([signed, Reply::new().text("lost").hang()]).await;
    let mut node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let invocation = node.send(&thread, "go").await;
    node.wait_for(&thread, "axon:agent:message:delta").await;
    node.restart().await;
    node.ended(&thread, &invocation, "pathway:complete").await;
    node.post(&format!("/v1/threads/{thread}/settings"), json!({"model": "another"})).await.ok();
    node.ask(&thread, "more").await;

    let sent = |request: &Value| {
        let asking = messages(request).iter().find(|message| message["role"] == "assistant").unwrap();
        asking["tool_calls"][0]["extra_content"].clone()
    };
    assert_eq!(
        provider.requests()[1..].iter().map(sent).collect::<Vec<_>>(),
        [signature.clone(), signature, json!(null)]
    );
}

#[tokio::test]
async fn a_broken_connection_is_retried_and_an_answer_may_be_split_anywhere() {
    let (cut, answer_bytes) = (Gate::default(), says(["né", "e 👩‍💻"]).split(1));
    let provider = Provider::start([Reply::new().text("lost").wait(&cut).reset(), answer_bytes]).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let invocation = node.send(&thread, "go").await;
    let lost = node.wait_for(&thread, "axon:agent:message:delta").await.pop().unwrap();
    cut.open();
    let log = node.ended(&thread, &invocation, "pathway:complete").await;
    assert_eq!(payloads(&log, "engine:retry")[0]["discards"], json!([lost["id"]]));
    assert_eq!(answer(&log), "née 👩‍💻");
}
