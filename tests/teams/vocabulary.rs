//! Every entry type and error kind of the base vocabulary comes from something that a node really does.

use std::collections::BTreeSet;

use super::*;

/// Spelt out, so that a name which the node loses or changes fails the test.
const TYPES: &str = "thread:start thread:end user:message axon:agent:message axon:agent:message:delta \
    axon:agent:thinking axon:agent:thinking:delta pathway:start pathway:complete pathway:abort pathway:error engine:retry \
    capsule:stdin capsule:stdout capsule:stderr capsule:calls capsule:escalating capsule:denied capsule:manifest \
    capsule:module:installed capsule:module:removed capsule:proc:spawned capsule:proc:stdout capsule:proc:stderr \
    capsule:proc:exit capsule:proc:denied subagent:start subagent:entry subagent:complete subagent:error axon:agent:error";
const ERROR_KINDS: &str = "engine:error engine:not-found capsule:error middleware:rejected pathway:not-found \
    pathway:error script:error auth:error rate:error balance:error timeout:error";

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
    let (mut has_failed, model) = (false, Model::default());
    let provider = Provider::answering(move |request| match last_words(request) {
        _ if request["messages"].as_array().unwrap().iter().any(|message| message["content"] == "loop") => {
            typescript("1")
        }
        Some("refuse") => Reply::failure(400, "no"),
        Some("think") if !std::mem::replace(&mut has_failed, true) => Reply::failure(503, "not now"),
        Some("think") => Reply::new().thinking("hm").text("so").finish("stop"),
        _ => model.answer(request),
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

    // A token with a spend limit runs sixteen invocations at once, and none once it is revoked.
    let (token, holder) = node.issue(json!({"scopes": ["send"], "maxSpendUsd": 1})).await;
    for _ in 0..16 {
        let other = holder.thread(json!({"agent": "helper"})).await;
        holder.send(&other, "hang").await;
        node.wait_for(&other, "model:start").await;
    }
    node.ended(&thread, &holder.send(&thread, "one too many").await, "pathway:error").await;
    node.control(&thread, "hold").await.ok();
    let unpaid = holder.send(&thread, "too late").await;
    node.delete(&format!("/v1/tokens/{token}")).await.ok();
    node.control(&thread, "release").await.ok();
    node.ended(&thread, &unpaid, "pathway:error").await;
    node.control(&thread, "close").await.ok();

    // Apart, since `pathway:error` is both a type and a kind.
    let log = node.entries(&thread).await;
    for (wanted, produced) in [(TYPES, kinds(&log)), (ERROR_KINDS, field(payloads(&log, "axon:agent:error"), "kind"))] {
        let missing = &BTreeSet::from_iter(wanted.split(' ')) - &BTreeSet::from_iter(produced);
        assert!(missing.is_empty(), "nothing produced {missing:?}");
    }
}
