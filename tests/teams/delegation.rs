//! Scenes of children: those of `subagent.request`, and the members that a leader owns.

use super::*;

pub fn scenes() -> Vec<Act> {
    acts![LIVING:
        a_request_resolves_to_the_text_of_a_child_that_starts_empty,
        depth_children_and_the_budget_are_limits_of_the_whole_tree,
        a_childs_escalation_shows_at_the_root_and_is_answered_from_there,
        a_read_only_parent_cannot_delegate_a_write,
        a_child_ends_with_its_parents_node_and_is_not_started_twice,
        a_team_outlives_its_node_keeps_its_policy_and_stops_with_its_leader,
        iterations_are_counted_over_a_members_whole_life,
    ]
}

fn end_reason(log: &[Value]) -> &str {
    field(payloads(log, "thread:end"), "reason")[0]
}

async fn a_request_resolves_to_the_text_of_a_child_that_starts_empty(scene: Scene) {
    let root = scene.create("root", DYING, json!({})).await;
    scene.run(&root, "for the parent alone").await;
    scene.kill().await;

    let both = "await Promise.all([subagent.request('one'), subagent.request('two', { agent: 'reader' })])";
    assert_eq!(scene.value(&root, both).await, json!(["I heard one", "I heard two"]));
    let log = scene.entries(&root).await;
    let command = field(payloads(&log, "capsule:stdin"), "commandId").pop().unwrap();
    for (prompt, agent) in [("one", "helper"), ("two", "reader")] {
        let start = payloads(&log, "subagent:start").into_iter().rfind(|start| start["prompt"] == prompt).unwrap();
        let end = payloads(&log, "subagent:complete").into_iter().find(|end| end["id"] == start["id"]).unwrap();
        assert_eq!([&start["commandId"], &end["commandId"]], [command; 2]);
        let own = scene.entries(field([start], "id")[0]).await;
        assert_eq!(
            [field(payloads(&own, "thread:start"), "agentName"), field(payloads(&own, "user:message"), "content")],
            [[agent], [prompt]]
        );
        assert_eq!(
            (end_reason(&own), &payloads(&own, "thread:end")[0]["billing"]),
            ("axon:agent:shutdown", &end["billing"])
        );
    }
    // Its own two calls, and one of each child's.
    assert!(payloads(&log, "pathway:complete")[1]["billing"]["calls"].as_u64() >= Some(4));
}

async fn depth_children_and_the_budget_are_limits_of_the_whole_tree(scene: Scene) {
    let (root, wary) =
        (scene.create("root", DYING, json!({})).await, scene.create("wary", DYING, json!({"agent": "wary"})).await);
    scene.kill().await;

    let below = |script: &str| format!("ts:{}", delegating(script, "{ agent: 'helper' }"));
    scene.run(&root, &below(&below(&below("too deep")))).await;
    let mut log = scene.entries(&root).await;
    for _ in 0..2 {
        log = scene.entries(child(&log)).await;
    }
    assert!(field(payloads(&log, "subagent:error"), "error").pop().unwrap().contains("at most 2 deep"));

    // The child's own agent would allow 32.
    scene.run(&wary, &below("ts:for (;;) await subagent.request('one more')")).await;
    let log = [scene.entries(child(&scene.entries(&wary).await)).await, scene.entries(&wary).await].concat();
    assert!(payloads(&log, "subagent:complete").len() <= 3 && json!(log).to_string().contains("its 3 subagents"));

    let message = json!({"content": below(&["ts:1"; 30].join("\n\n")), "maxCostUsd": 0.001});
    scene.patiently(&format!("/v1/threads/{root}/messages"), message).await;
    let log = scene.at_rest(&root, "pathway:error").await;
    let spent = payloads(&log, "pathway:error")[0]["billing"]["cost"]["total"].as_f64().unwrap();
    assert!(
        payloads(&log, "axon:agent:error")[0]["kind"] == "balance:error" && (0.001..0.002).contains(&spent),
        "{spent}"
    );
}

async fn a_childs_escalation_shows_at_the_root_and_is_answered_from_there(scene: Scene) {
    let parent = scene.create("parent", DYING, json!({"agent": "wary"})).await;
    let lead = scene.create("lead", DYING, json!({"agent": "wary", "group": scene.group})).await;
    scene.kill().await;

    let line = "sh:echo approved";
    for (root, call) in [(parent, delegating(line, "{}")), (lead, format!("await council.publish_spawn('{line}')"))] {
        scene.order(&root, &format!("ts:{call}")).await;
        // A child that an election ends takes its escalation with it, and the next one asks again.
        let approve = async || {
            let log = scene.entries(&root).await;
            let id = field(payloads(&log, "capsule:escalating"), "escalationId").pop()?;
            scene.insist("POST", &format!("/v1/escalations/{id}"), Some(json!({"allow": true}))).await;
            let answers = payloads(&log, "capsule:escalation:resolved");
            answers.iter().any(|answer| answer["escalationId"] == id && answer["allow"] == true).then_some(())
        };
        until("an approval to show at the root", approve).await;
    }
}

async fn a_read_only_parent_cannot_delegate_a_write(scene: Scene) {
    let root = scene.create("root", DYING, json!({"agent": "reader"})).await;
    scene.kill().await;

    let deeper = format!("ts:{}", delegating("sh:touch written", "{}"));
    for (script, options, is_denied) in [
        ("sh:echo fine", "{ agent: 'helper' }", false),
        ("sh:touch written", "{ agent: 'helper' }", true),
        ("sh:touch written", "{ agent: 'helper', policy: { proc: true } }", true),
        ("sh:echo narrowed", "{ policy: { proc: { allow: ['ls *'] } } }", true),
        (deeper.as_str(), "{ agent: 'helper' }", true),
    ] {
        scene.ts(&root, &delegating(script, options)).await;
        let mut log = scene.entries(child(&scene.entries(&root).await)).await;
        if script == deeper {
            log = scene.entries(child(&log)).await;
        }
        let outcome = ["capsule:proc:denied", "capsule:stdout"].map(|kind| kinds(&log).contains(&kind));
        assert_eq!(outcome, [is_denied, !is_denied], "{script} with {options}");
    }
}

async fn a_child_ends_with_its_parents_node_and_is_not_started_twice(scene: Scene) {
    let root = scene.create("root", DYING, json!({})).await;
    // The model asks for another child whenever it has lost one.
    scene.order(&root, &format!("ts:{}", delegating("hang", "{}"))).await;
    let working_child = async |other_than: &str| {
        let working = async || {
            let id = field(payloads(&scene.entries(&root).await, "subagent:start"), "id").pop()?.to_owned();
            let is_answering = kinds(&scene.entries(&id).await).pop() == Some("axon:agent:message:delta");
            (id != other_than && is_answering).then_some(id)
        };
        until("a child to answer", working).await
    };
    let lost = working_child("").await;
    scene.kill().await;

    working_child(&lost).await;
    let log = scene.at_rest(&lost, "thread:end").await;
    assert_eq!((end_reason(&log), payloads(&log, "model:start").len()), ("error", 1));
    scene.tell(&root, "cancel").await;
    let log = scene.at_rest(&root, "pathway:abort").await;
    let children = field(payloads(&log, "subagent:start"), "id");
    assert_eq!(field(payloads(&log, "subagent:error"), "id"), children);
    for id in children {
        assert_eq!(kinds(&scene.entries(id).await).pop(), Some("thread:end"));
    }
}

async fn a_team_outlives_its_node_keeps_its_policy_and_stops_with_its_leader(scene: Scene) {
    let (lead, peer) = (scene.member("lead", DYING).await, scene.member("peer", LIVING).await);
    let task = format!("wait:{lead} ts:await say('accepted', {{ reply_to: ping.entry_id }})");
    let spawn =
        format!("await council.publish_spawn({}, {{ policy: {{ proc: {{ allow: ['ls *'] }} }} }})", json!(task));
    let spawned = scene.value(&lead, &spawn).await;
    let member = field([&spawned], "session_id")[0];
    assert_eq!(json!([spawned["author"], spawned["ping"], spawned["reply_required"]]), json!([lead, [member], true]));
    scene.answering(member).await;
    scene.kill().await;

    scene.open(&lead);
    scene.reaches(&spawned["entry_id"], &["replied"]).await;
    scene.heard(&lead, "accepted").await;
    let is_its_cost = |entry: &Value| kind(entry) == "subagent:cost" && entry["payload"]["id"] == member;
    scene.log_with(&lead, "the member's cost", is_its_cost).await;
    scene.say(&lead, "sh:touch written", json!({"ping": [member]})).await;
    scene.at_rest(member, "capsule:proc:denied").await;
    scene.tell(&lead, "cancel").await;
    assert_eq!(end_reason(&scene.at_rest(member, "thread:end").await), "axon:agent:shutdown");
    // A peer of the group is no part of the team.
    assert_eq!(scene.entries(&peer).await.len(), 1);
}

async fn iterations_are_counted_over_a_members_whole_life(scene: Scene) {
    let lead = scene.member("lead", DYING).await;
    scene.assert_throw(&lead, &[("council.publish_spawn('x', { iteration_budget: 0 })", "at least 1")]).await;
    let task = "ts:await say('accepted', { reply_to: ping.entry_id })";
    let spawned =
        scene.value(&lead, &format!("await council.publish_spawn({}, {{ iteration_budget: 6 }})", json!(task))).await;
    let member = field([&spawned], "session_id")[0];
    scene.at_rest(member, "pathway:complete").await;
    scene.kill().await;

    let more = scene.say(&lead, &["ts:1"; 30].join("\n\n"), json!({"ping": [member], "reply_required": true})).await;
    scene.reaches(&more["entry_id"], &["interrupted"]).await;
    assert_eq!(payloads(&scene.at_rest(member, "thread:end").await, "turn:start").len(), 6);
}
