//! Scenes of who pays for the work that a ping starts.

use super::*;

/// Seven answers of the provider's, and a little more.
const LIMIT_USD: f64 = 0.001;

pub fn scenes() -> Vec<Act> {
    acts![DYING:
        a_ping_and_all_that_follows_from_it_is_on_its_tokens_account,
        the_pings_of_a_revoked_token_start_no_work_and_block_no_others,
        a_team_spends_on_the_account_of_its_leaders_message,
    ]
}

fn error_kinds(log: &[Value]) -> Vec<&str> {
    field(payloads(log, "axon:agent:error"), "kind")
}

async fn a_ping_and_all_that_follows_from_it_is_on_its_tokens_account(scene: Scene) {
    let (bo, cy) = (scene.member("bo", DYING).await, scene.member("cy", LIVING).await);
    let (token, holder) = scene.token(json!({ "maxSpendUsd": LIMIT_USD })).await;
    let to_and_fro = format!(
        "ts:await say(ping.content, {{ ping: [ping.author == '{bo}' ? '{bo}' : '{cy}'], idempotency_key: `${{ping.entry_id}}` }})"
    );
    let start = async || scene.publish_as(&holder, &to_and_fro, json!({"ping": [bo], "idempotency_key": "k"})).await;
    scene.tell(&bo, "hold").await;
    let first = start().await.ok();
    scene.publish("from the operator", json!({"ping": [bo]})).await;
    scene.log_when(&bo, "both pings", |log| payloads(log, "council:ping").len() == 2).await;
    scene.kill().await;

    scene.tell(&bo, "release").await;
    let both = async || [scene.at_rest(&bo, "pathway:start").await, scene.at_rest(&cy, "pathway:start").await].concat();
    until("the budget to run out", async || error_kinds(&both().await).contains(&"balance:error").then_some(())).await;
    scene.publish_as(&holder, "more", json!({"ping": [cy]})).await.refused(402, "spent its budget");
    assert_eq!(start().await.ok(), first);
    scene.publish_as(&holder, "this wakes nobody, and is free", json!({})).await.ok();

    scene.heard(&bo, "from the operator").await;
    let (log, mut spent) = (both().await, 0.0);
    for input in log.iter().filter(|entry| kind(entry) == "input:queued") {
        let own = Vec::from_iter(log.iter().filter(|entry| entry["invocationId"] == input["invocationId"]).cloned());
        if input["payload"]["account"] == token {
            assert!(shown(&own).concat().iter().all(|preview| *preview == to_and_fro));
            spent += own.iter().filter_map(|entry| entry["billing"]["cost"]["total"].as_f64()).sum::<f64>();
        } else {
            assert_eq!((shown(&own), endings(&own)), (vec![vec!["from the operator"]], vec!["pathway:complete"]));
        }
    }
    // Two nodes see each other's calls only when an invocation starts.
    assert!((LIMIT_USD..LIMIT_USD * 2.0).contains(&spent), "{spent}");
}

async fn the_pings_of_a_revoked_token_start_no_work_and_block_no_others(scene: Scene) {
    let bo = scene.member("bo", DYING).await;
    let (token, holder) = scene.token(json!({"maxSpendUsd": 1})).await;
    scene.tell(&bo, "hold").await;
    let unpaid = scene.publish_as(&holder, "unpaid", json!({"ping": [bo], "reply_required": true})).await.ok();
    scene.publish("from the operator", json!({"ping": [bo]})).await;
    scene.insist("DELETE", &format!("/v1/tokens/{token}"), None).await.ok();
    scene.kill().await;

    scene.tell(&bo, "release").await;
    let log = scene.heard(&bo, "from the operator").await;
    assert_eq!((error_kinds(&log), shown(&log)), (vec!["auth:error"], vec![vec!["from the operator"]]));
    scene.reaches(&unpaid["entry_id"], &["interrupted"]).await;
}

async fn a_team_spends_on_the_account_of_its_leaders_message(scene: Scene) {
    let lead = scene.member("lead", DYING).await;
    let (_, holder) = scene.token(json!({ "maxSpendUsd": LIMIT_USD * 2.0 })).await;
    let task = format!("wait:{lead} ts:1{}", "\n\nts:1".repeat(30));
    let spawned = holder.value(&lead, &format!("await council.publish_spawn({})", json!(task))).await;
    let member = field([&spawned], "session_id")[0];
    scene.answering(member).await;
    scene.kill().await;

    scene.open(&lead);
    assert_eq!(error_kinds(&scene.at_rest(member, "pathway:error").await), ["balance:error"]);
    // The notice wakes the leader on the same account.
    assert_eq!(error_kinds(&scene.heard(&lead, "its invocation failed").await)[0], "balance:error");
    let message =
        holder.insist("POST", &format!("/v1/threads/{lead}/messages"), Some(json!({"content": "more"}))).await;
    message.refused(402, "spent its budget");
}
