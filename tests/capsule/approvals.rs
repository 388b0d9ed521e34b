//! Escalations: asking, waiting, answering and expiring.

use serde_json::json;

use super::*;

const POLICY: &str =
    "[policy]\nproc = { allow = [\"cat *\", \"echo *\"], escalate = [\"tee *\"] }\ntools = \"escalate\"\n";

#[tokio::test]
async fn an_escalation_outlives_a_kill_and_its_command_runs_once() {
    let mut desk = Desk::new(POLICY, &[]).await;
    let invocation = desk.begin("shell", "echo once | tee -a lines").await;
    let id = desk.escalation().await;
    assert!(!desk.workspace().exists(), "it holds no capsule while it waits");
    desk.node.restart().await;
    let listed = desk.cli(&["escalations"]).await.ok();
    assert!(listed.contains(&id) && listed.contains("tee -a lines") && listed.lines().count() == 2, "{listed}");
    desk.cli(&["approve", &id]).await.ok();
    desk.cli(&["approve", &id]).await.ok();
    assert_eq!(desk.finish(&invocation).await, "once\n");
    assert_eq!(desk.sh("cat lines").await, "once\n");
    desk.post(&format!("/v1/escalations/{id}"), json!({"allow": false})).await.refused(409, "already approved");
    for unknown in ["nothing", "no.such", &format!("{}.0", desk.thread)] {
        desk.post(&format!("/v1/escalations/{unknown}"), json!({"allow": true}))
            .await
            .refused(404, "no such escalation");
    }
    let log = desk.log().await;
    assert_eq!(
        [payloads(&log, "capsule:escalating").len(), payloads(&log, "capsule:escalation:resolved").len()],
        [1, 1]
    );
    assert!(desk.pending().await.is_empty());
    assert_sound(&log);
}

#[tokio::test]
async fn an_approval_covers_one_call_and_a_denial_tells_the_model_why() {
    let mut desk = Desk::new(POLICY, &[]).await;
    let awkward = desk.node.thread(json!({"agent": "helper", "id": "-my thread/é.1"})).await;
    desk.thread = fascicle_client::path_segment(&awkward);
    let first = desk.begin("shell", "tee a").await;
    desk.cli(&["approve", &desk.escalation().await]).await.ok();
    desk.finish(&first).await;
    let second = desk.begin("shell", "tee a").await;
    desk.cli(&["deny", &desk.escalation().await, "--reason", "not twice"]).await.ok();
    assert!(desk.finish(&second).await.ends_with("not twice"));
    assert_eq!(payloads(&desk.log().await, "capsule:proc:denied").len(), 1);
}

#[tokio::test]
async fn only_a_token_that_may_approve_can() {
    let desk = Desk::new(POLICY, &[]).await;
    let invocation = desk.begin("shell", "tee a").await;
    let path = format!("/v1/escalations/{}", desk.escalation().await);
    let (_, sender) = desk.issue(json!({"scopes": ["read", "send"]})).await;
    let (_, stranger) = desk.issue(json!({"scopes": ["approve"], "threads": ["another"]})).await;
    let (_, approver) = desk.issue(json!({"scopes": ["approve"], "name": "ada"})).await;
    for refused in [&sender, &stranger] {
        assert_eq!(refused.post(&path, json!({"allow": true})).await.status, 403);
    }
    assert_eq!(stranger.get("/v1/escalations").await.ok()["escalations"], json!([]));
    assert_eq!(approver.post(&path, json!({"allow": true})).await.ok()["by"], "ada");
    desk.finish(&invocation).await;
}

#[tokio::test]
async fn an_escalation_is_denied_on_expiry_and_withdrawn_on_cancel() {
    let desk = Desk::new(&format!("[capsule]\nescalation_s = 0.2\n{POLICY}"), &[]).await;
    assert!(desk.sh("tee a").await.contains("nobody answered"));
    let desk = Desk::new(POLICY, &[]).await;
    let invocation = desk.begin("shell", "tee a").await;
    desk.escalation().await;
    desk.control(&desk.thread, "cancel").await.ok();
    let log = desk.ended(&desk.thread, &invocation, "pathway:abort").await;
    assert_eq!(payloads(&log, "capsule:escalation:resolved")[0]["by"], "cancel");
    assert!(desk.pending().await.is_empty());
    assert_sound(&log);
}

#[tokio::test]
async fn an_escalation_inside_a_command_stops_its_clock_and_dies_with_it() {
    let files = [("tools/bank.ts", "export const pay = (sum: number) => `paid ${sum}`")];
    let mut desk = Desk::new(&format!("[capsule]\ntime_s = 3\n{POLICY}"), &files).await;
    // The second call is made only after the time limit would have passed.
    let invocation = desk.begin("typescript", "const first = bank.pay(1)\nawait new Promise((on) => setTimeout(on, 3500));\n[await bank.pay(2), await first].join()").await;
    let both =
        until("both to be asked", async || Some(desk.pending().await).filter(|pending| pending.len() == 2)).await;
    assert_eq!([&both[0]["module"], &both[0]["fn"], &both[0]["args"]], [&json!("bank"), &json!("pay"), &json!([1])]);
    for asked in both {
        desk.cli(&["approve", asked["escalationId"].as_str().unwrap()]).await.ok();
    }
    assert_eq!(desk.finish(&invocation).await, "paid 2,paid 1");

    let invocation = desk.begin("typescript", "await process.run('tee a')").await;
    let id = desk.escalation().await;
    desk.node.restart().await;
    desk.finish(&invocation).await;
    assert!(desk.pending().await.is_empty());
    desk.cli(&["approve", &id]).await.failed("already denied");
}
