//! The agent loop across real kills, sockets and gateways. `actors` tests its rules in one process.

use std::fs;
use std::path::{Path, PathBuf};

use fascicle_client::SubscribeOptions;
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

#[tokio::test]
async fn a_run_whose_node_dies_each_time_is_given_up_and_the_next_message_works() {
    let script = |request: &Value| if said(request) == ["go"] { Reply::new().hang() } else { says(["ok"]) };
    let provider = Provider::answering(script).await;
    let mut node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let invocation = node.send(&thread, "go").await;
    for tries in 1..=9 {
        until("the model call", async || (provider.requests().len() == tries).then_some(())).await;
        node.restart().await;
    }
    let log = node.ended(&thread, &invocation, "pathway:error").await;
    assert!(payloads(&log, "pathway:error")[0]["error"].as_str().unwrap().contains("resumed 8 times in a row"));
    assert_eq!(provider.requests().len(), 9);
    assert_sound(&node.ask(&thread, "again").await);
}

#[tokio::test]
async fn a_run_that_waits_for_a_person_outlives_any_number_of_kills_and_its_events_name_its_call() {
    let provider = Provider::start([calls([("shell", json!({"code": "echo approved"}))])]).await;
    let mut node = Node::launch().agent(&provider, "[policy]\nproc = \"escalate\"\n", &[]).start().await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let invocation = node.send(&thread, "go").await;
    let asked = node.wait_for(&thread, "capsule:escalating").await.pop().unwrap()["payload"].take();
    for _ in 0..10 {
        node.restart().await;
        node.insist("GET", &format!("/v1/threads/{thread}/state"), None).await.ok();
    }
    node.cli(&["approve", asked["escalationId"].as_str().unwrap()]).await.ok();
    let log = node.ended(&thread, &invocation, "pathway:complete").await;

    let events = node.pages(&thread, "view=events").await;
    let events = events.iter().map(|logged| &logged["event"]["event"]);
    let notified = events.filter(|event| event["type"] == "tool.notification").map(|event| &event["payload"]);
    let ids = Vec::from_iter(notified.map(|payload| [&payload["call_id"], &payload["command_id"]]));
    assert_eq!(ids, [[&payloads(&log, "tool:call")[0]["callId"], &asked["commandId"]]; 2]);
}

#[tokio::test]
async fn settings_name_only_tools_that_the_thread_has() {
    let provider = Provider::start([]).await;
    let tool = "export const add = { parameters: { type: 'object' }, execute: ({ n }) => n + 1 }";
    let node = Node::launch().agent(&provider, SHELL, &[("tools/math.ts", tool)]).start().await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let path = format!("/v1/threads/{thread}/settings");
    let refusal = node.post(&path, json!({"tools": ["add", "shel"]})).await;
    refusal.refused(400, "no tool \"shel\"; it has add, shell, typescript");
    assert_eq!(node.entries(&thread).await.len(), 1);
    node.post(&path, json!({"tools": ["shell"]})).await.ok();
    node.ask(&thread, "go").await;
    let offered = provider.requests()[0]["tools"].take();
    assert_eq!((&offered[0]["function"]["name"], offered.get(1)), (&json!("shell"), None));
}

#[tokio::test]
async fn a_cancel_may_come_too_late_but_may_not_name_an_invocation_that_never_was() {
    let node = Node::start().await;
    let (with_agent, plain) = (node.thread(json!({"agent": "demo"})).await, node.thread(json!({})).await);
    let ended = node.send(&with_agent, "hello").await;
    node.ended(&with_agent, &ended, "pathway:complete").await;
    let mut entries = vec![custom(0); 1500];
    entries[0]["invocationId"] = json!(ended);
    node.post(&format!("/v1/threads/{plain}/entries"), json!(entries)).await.ok();
    for thread in [with_agent, plain] {
        let path = format!("/v1/threads/{thread}/cancel");
        node.post(&path, json!({"invocationId": ended})).await.ok();
        for unknown in ["mistyped", ""] {
            node.post(&path, json!({"invocationId": unknown})).await.refused(404, "has no invocation");
        }
    }
}

#[tokio::test]
async fn an_ephemeral_thread_ends_with_the_quic_client_that_is_attached_to_it() {
    let node = Node::start().await;
    let attached = SubscribeOptions { attach: true, ..Default::default() };
    let (_, reader) = node.issue(json!({"scopes": ["read"]})).await;
    let (reader, stays) = (node.client_with(&reader.token).await, node.client().await);
    for keeps_connection in [true, false] {
        let thread = node.thread(json!({"agent": "demo", "ephemeral": true})).await;
        drop(stays.subscribe(&thread, SubscribeOptions::default()).await.unwrap());
        let refused = async {
            let mut subscription = reader.subscribe(&thread, attached.clone()).await?;
            while subscription.next().await.transpose()?.is_some() {}
            Ok::<_, fascicle_wire::Fault>(())
        };
        assert!(within("a refusal", refused).await.unwrap_err().message.contains("send"));

        let client = if keeps_connection { stays.clone() } else { node.client().await };
        let subscription = client.subscribe(&thread, attached.clone()).await.unwrap();
        node.ask(&thread, "still open").await;
        drop((subscription, client));
        let log = node.wait_for(&thread, "thread:end").await;
        assert_eq!(payloads(&log, "thread:end")[0]["reason"], "client:disconnect");
    }
}
