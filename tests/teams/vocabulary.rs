//! Every entry type and error kind of the base vocabulary comes from something that a node really does.

use std::collections::BTreeSet;

use fascicle_wire::Kind;
use fascicle_wire::payload::AgentError;

use super::*;

const TOML: &str = "[limits]\nturns = 3\n[policy]\nsubagents = true\ntools = { math = { allow = [\"add\"] } }\n\
    proc = { allow = [\"echo *\"], escalate = [\"printf *\"] }\n";

const FILES: &[(&str, &str)] = &[
    ("tools/math.ts", "export const add = (a: number, b: number) => a + b\nexport const erase = () => {}"),
    ("node_modules/left-pad/index.js", "export const pad = (text) => text"),
    ("pathways/broken.ts", "export default () => { throw new Error('boom') }"),
    ("pathways/lost.ts", "export default () => $engine('absent').request('x')"),
    ("middleware/gate.ts", "export default (request) => { if (request.input?.shut) throw new Error('shut') }"),
    ("scripts/fail.ts", "throw new Error('boom')"),
];

const TOUR: &str = "
    console.log(await math.add(1, 2)); console.error('aside')
    await math.erase().catch(() => {})
    await process.spawn('echo out; echo err >&2').exited
    await axon.run('fail').catch(() => {})
    for await (const _ of subagent.stream('hello'));
    await subagent.request('refuse').catch(() => {})";

#[tokio::test]
async fn every_type_and_error_kind_is_produced() {
    let mut has_failed = false;
    let provider = Provider::answering(move |request| match last_words(request) {
        _ if request["messages"].as_array().unwrap().iter().any(|message| message["content"] == "loop") => {
            typescript("1")
        }
        Some("refuse") => Reply::failure(400, "no"),
        Some("think") if !std::mem::replace(&mut has_failed, true) => Reply::failure(503, "not now"),
        Some("think") => Reply::new().thinking("hm").text("so").finish("stop"),
        _ => obey(request),
    })
    .await;
    let node = Node::launch().agent(&provider, TOML, FILES).start().await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let route = |rest: &str| format!("/v1/threads/{thread}/{rest}");

    for message in ["think", &format!("ts:{TOUR}"), "sh:rm anything"] {
        node.ask(&thread, message).await;
    }
    node.post(&route("modules"), json!({"npmPackage": "left-pad"})).await.ok();
    node.delete(&route("modules/left_pad")).await.ok();
    let waiting = node.send(&thread, "sh:printf approved").await;
    node.wait_for(&thread, "capsule:escalating").await;
    node.control(&thread, "cancel").await.ok();
    node.ended(&thread, &waiting, "pathway:abort").await;
    for failing in [
        json!("refuse"),
        json!({"content": "too dear", "maxCostUsd": 0}),
        json!({"pathway": "broken"}),
        json!({"pathway": "broken", "input": {"shut": true}}),
        json!({"pathway": "lost"}),
        json!({"pathway": "absent"}),
        json!("loop"),
    ] {
        node.ended(&thread, &node.send(&thread, failing).await, "pathway:error").await;
    }

    // These two concern one reader, and so are in no log.
    let (token, holder) = node.issue(json!({"scopes": ["read"], "requestsPerMinute": 1})).await;
    let stream = holder.stream(&thread, &format!("after={}", node.entries(&thread).await.len())).await;
    let over_rate =
        until("a refusal", async || Some(holder.get(&route("entries")).await).filter(|answer| answer.status == 429))
            .await;
    node.delete(&format!("/v1/tokens/{token}")).await.ok();
    let mut log =
        Vec::from_iter(stream.rest().await.into_iter().map(|event| event.data).filter(|data| data["type"].is_string()));
    node.control(&thread, "close").await.ok();
    log.extend(node.entries(&thread).await);

    let errors = payloads(&log, "axon:agent:error").into_iter().chain([&over_rate.body["error"]]);
    let produced = BTreeSet::from_iter(kinds(&log).into_iter().chain(field(errors, "kind")));
    let types = Vec::from_iter(Kind::ALL.iter().filter(|kind| **kind <= Kind::AgentError).map(|kind| kind.name()));
    assert_eq!((types.len(), AgentError::KINDS.len()), (31, 11));
    let missing = Vec::from_iter(types.iter().chain(AgentError::KINDS).filter(|name| !produced.contains(**name)));
    assert!(missing.is_empty(), "nothing produced {missing:?}");
}
