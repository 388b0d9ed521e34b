//! Scenes of children: those of `subagent.request`, and the members that a leader owns.

use super::*;

pub fn scenes() -> Vec<Act> {
    acts![LIVING:
        a_read_only_parent_cannot_delegate_a_write,
        a_child_ends_with_its_parents_node_and_is_not_started_twice,
        a_team_outlives_its_node_keeps_its_policy_and_stops_with_its_leader,
    ]
}

fn end_reason(log: &[Value]) -> &str {
    field(payloads(log, "thread:end"), "reason")[0]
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
