//! Scenes of requests, their answers, and the notices that stand in for answers.

use super::*;

pub fn scenes() -> Vec<Act> {
    let with_the_group = acts![DYING:
        each_recipient_answers_once_and_that_wakes_the_asker,
        a_continuation_without_pings_answers_the_newest_open_request_in_its_thread,
        the_asker_gets_one_notice_if_the_recipient_is_cancelled_closed_deleted_or_late,
    ];
    let peer_alone = acts![LIVING:
        a_member_may_use_tools_but_not_end_its_turn_before_it_answers,
        the_asker_gets_one_notice_after_three_reminders,
        a_member_that_has_asked_a_peer_waits_for_it_instead_of_being_reminded,
    ];
    [with_the_group, peer_alone].concat()
}

/// Gives the request's `entry_id`.
async fn ask(scene: &Scene, asker: &str, content: &str, recipients: &[&str]) -> Value {
    scene.say(asker, content, json!({"ping": recipients, "reply_required": true})).await["entry_id"].take()
}

fn is_reminder(entry: &Value) -> bool {
    kind(entry) == "custom" && entry["payload"]["name"] == "council:reminder"
}

async fn each_recipient_answers_once_and_that_wakes_the_asker(scene: Scene) {
    let (lead, bo) = (scene.member("lead", LIVING).await, scene.member("bo", DYING).await);
    let cy = scene.member("cy", LIVING).await;
    scene.tell(&cy, "hold").await;
    let task = format!("wait:{bo} ts:await say('green', {{ reply_to: ping.entry_id, title: 7 }})");
    let request = ask(&scene, &lead, &task, &[&bo, &cy]).await;
    scene.reaches(&request, &["delivered", "pending"]).await;
    scene.assert_throw(&lead, &[(&format!("say('me too', {{ reply_to: {request} }})"), "no request to you")]).await;
    scene.kill().await;

    scene.open(&bo);
    scene.reaches(&request, &["replied", "pending"]).await;
    scene.heard(&lead, "green").await;
    let refusals = [
        (&*format!("say('again', {{ reply_to: {request} }})"), "conflict: request"),
        (&format!("say('astray', {{ reply_to: {request}, thread_id: 99 }})"), "not in thread_id"),
        ("say('astray', { reply_to: 99 })", "not_found: reply_to"),
    ];
    scene.assert_throw(&bo, &refusals).await;
    scene.tell(&cy, "release").await;
    scene.reaches(&request, &["replied"; 2]).await;
    scene.log_when(&lead, "both answers", |log| shown(log).concat().len() == 2).await;
    assert_eq!(field(payloads(&scene.at_rest(&lead, "council:ping").await, "council:ping"), "author"), [&bo, &cy]);
    let entries = scene.council(&scene.group, 3).await;
    for answer in &entries[1..] {
        assert_eq!(
            [&answer["thread_id"], &answer["reply_to"], &answer["title"]],
            [&request, &request, &entries[0]["title"]]
        );
    }
}

async fn a_continuation_without_pings_answers_the_newest_open_request_in_its_thread(scene: Scene) {
    let (lead, bo) = (scene.member("lead", DYING).await, scene.member("bo", LIVING).await);
    let cy = scene.member("cy", LIVING).await;
    let older = scene.say(&lead, "older", json!({"ping": [bo]})).await["entry_id"].take();
    let newer = scene.say(&lead, "newer", json!({"ping": [bo], "thread_id": older})).await["entry_id"].take();
    scene.say(&lead, "in another thread", json!({"ping": [bo]})).await;
    scene.say(&lead, "to another member", json!({"ping": [cy], "thread_id": older})).await;
    scene.heard(&bo, "in another thread").await;
    scene.kill().await;

    let aside = scene.say(&bo, "an aside", json!({"ping": [cy], "thread_id": older})).await;
    assert_eq!(aside.get("reply_to"), None);
    for (content, answered) in [("first", &newer), ("second", &older), ("third", &Value::Null)] {
        assert_eq!(scene.say(&bo, content, json!({ "thread_id": older })).await["reply_to"], *answered);
    }
    let log = scene.heard(&lead, "second").await;
    assert_eq!(Vec::from_iter(payloads(&log, "council:ping").iter().map(|ping| &ping["reply_to"])), [&newer, &older]);

    // An answer can require one back. Nothing else can without a ping.
    let back = scene.say(&cy, "which colour?", json!({"thread_id": older, "reply_required": true})).await;
    assert_eq!(json!([back["reply_to"], back["ping"]]), json!([aside["entry_id"], [bo]]));
    let to_nobody = format!("say('anyone?', {{ thread_id: {older}, reply_required: true }})");
    scene.assert_throw(&bo, &[(&to_nobody, "needs a recipient")]).await;
}

async fn a_member_may_use_tools_but_not_end_its_turn_before_it_answers(scene: Scene) {
    let (lead, bo) = (scene.member("lead", LIVING).await, scene.member("bo", DYING).await);
    let task =
        format!("ts:1\n\nts:2\n\nsay:later\n\nwait:{bo} ts:await say('accepted', {{ thread_id: ping.thread_id }})");
    let request = ask(&scene, &lead, &task, &[&bo]).await;
    scene.log_with(&bo, "a reminder", is_reminder).await;
    scene.kill().await;

    scene.open(&bo);
    scene.reaches(&request, &["replied"]).await;
    let log = scene.at_rest(&bo, "pathway:complete").await;
    let [before, _] = log.split(is_reminder).collect::<Vec<_>>()[..] else { panic!("{}", json!(log)) };
    assert_eq!((answer(before), endings(&log), shown(&log).len()), ("later", vec!["pathway:complete"], 1));
    // The acceptance was its one answer. The result is a ping of its own.
    scene.say(&bo, "the result", json!({"thread_id": request, "ping": [lead]})).await;
    assert_eq!(shown(&scene.heard(&lead, "the result").await).concat(), ["accepted", "the result"]);
}

async fn the_asker_gets_one_notice_after_three_reminders(scene: Scene) {
    let (lead, bo) = (scene.member("lead", LIVING).await, scene.member("bo", DYING).await);
    let request = ask(&scene, &lead, &format!("say:no\n\nwait:{bo} say:still no"), &[&bo]).await;
    scene.log_with(&bo, "a reminder", is_reminder).await;
    scene.kill().await;

    scene.open(&bo);
    scene.reaches(&request, &["unavailable"]).await;
    let log = scene.at_rest(&bo, "pathway:complete").await;
    assert_eq!((log.iter().filter(|entry| is_reminder(entry)).count(), endings(&log).len()), (3, 1));
    scene.assert_throw(&bo, &[(&format!("say('late', {{ reply_to: {request} }})"), "given up")]).await;
    assert_eq!(shown(&scene.heard(&lead, "no reply").await), [["it gave no reply after 3 reminders"]]);
    assert_eq!(scene.council(&scene.group, 0).await.len(), 1);
}

async fn a_member_that_has_asked_a_peer_waits_for_it_instead_of_being_reminded(scene: Scene) {
    let (bo, cy) = (scene.member("bo", DYING).await, scene.member("cy", LIVING).await);
    let question = json!(format!("wait:{cy} ts:await say('the answer', {{ reply_to: ping.entry_id }})"));
    let task = format!(
        "ts:await say({question}, {{ ping: ['{cy}'], reply_required: true }})\n\nsay:I have asked\n\n\
         ts:await say('the result', {{ reply_to: ping.entry_id }})"
    );
    let request = json!(scene.publish(&task, json!({"ping": [bo], "reply_required": true})).await);
    scene.wait_for(&bo, "axon:agent:message").await;
    scene.kill().await;

    scene.open(&cy);
    scene.reaches(&request, &["replied"]).await;
    let log = scene.heard(&bo, "the answer").await;
    assert!(!log.iter().any(is_reminder) && endings(&log) == ["pathway:complete"], "{}", json!(log));
}

async fn the_asker_gets_one_notice_if_the_recipient_is_cancelled_closed_deleted_or_late(scene: Scene) {
    let (lead, cancelled) = (scene.member("lead", DYING).await, scene.member("cancelled", DYING).await);
    let (closed, deleted) = (scene.member("closed", LIVING).await, scene.member("deleted", DYING).await);
    let late = scene.member("late", LIVING).await;
    for held in [&closed, &deleted, &late] {
        scene.tell(held, "hold").await;
    }
    let request = ask(&scene, &lead, "hang", &[&cancelled, &closed, &deleted]).await;
    scene.reaches(&request, &["delivered", "pending", "pending"]).await;
    scene.kill().await;

    scene.tell(&cancelled, "cancel").await;
    scene.tell(&closed, "close").await;
    scene.insist("DELETE", &format!("/v1/threads/{deleted}"), None).await.ok();
    scene.reaches(&request, &["interrupted", "unavailable", "unavailable"]).await;
    scene.say(&lead, "quickly", json!({"ping": [late], "reply_required": true, "reply_within_s": 1})).await;
    let log = scene.heard(&lead, "by the deadline").await;
    let mut about = field(payloads(&log, "council:ping"), "author");
    about.sort_unstable();
    assert_eq!(about, [&cancelled, &closed, &deleted, &late]);
}
