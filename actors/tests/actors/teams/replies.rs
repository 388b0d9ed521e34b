//! Requests, their answers, and the notices that stand in for answers.

use fascicle_actors::Cancel;
use fascicle_actors::council::ReadQuery;
use fascicle_wire::Kind;

use super::*;
use crate::rig::{endings, payloads};

/// `lead` asks `bo`, and goes idle.
async fn asked(rig: &Rig, lead: &Peer, draft: Draft) -> u64 {
    let request = rig.run(lead).await.publish(draft).await.unwrap().entry_id;
    rig.rest(&lead.id).await;
    request
}

#[tokio::test]
async fn a_reply_passes_through_its_states_once_for_each_recipient_and_wakes_the_asker() {
    use ReplyState::*;
    let rig = Rig::empty().await;
    let [lead, bo, cy, dee] =
        [rig.member("lead").await, rig.member("bo").await, rig.member("cy").await, rig.member("dee").await];
    rig.tell("cy", Control::Hold).await;
    bo.will_pause();
    let request = asked(&rig, &lead, ask("status?", &["bo", "cy"])).await;
    let turn = bo.paused().await;
    until(async || rig.states(request).await == [Delivered, Pending]).await;

    assert_refused(rig.run(&dee).await.publish(reply("me too", request)).await, Code::Forbidden, "no request to you");
    assert_refused(turn.publish(within(99, reply("green", request))).await, Code::BadRequest, "not in thread_id");
    assert_refused(turn.publish(reply("green", 99)).await, Code::NotFound, "reply_to");
    let (one, other) = tokio::join!(turn.publish(reply("green", request)), turn.publish(reply("green", request)));
    let (answer, repeat) = if let Ok(answer) = one { (answer, other) } else { (other.unwrap(), one) };
    assert_refused(repeat, Code::Conflict, "already answered");
    assert_eq!((answer.thread_id, answer.reply_to), (request, Some(request)));
    assert_eq!(rig.states(request).await, [Replied, Pending]);
    lead.hears("green").await;

    cy.will_pause();
    rig.tell("cy", Control::Release).await;
    cy.paused().await.publish(reply("amber", request)).await.unwrap();
    lead.hears("amber").await;
    assert_eq!(rig.states(request).await, [Replied, Replied]);
}

#[tokio::test]
async fn a_continuation_without_pings_answers_the_newest_open_request_in_its_thread() {
    let rig = Rig::empty().await;
    let (lead, bo, _cy) = (rig.member("lead").await, rig.member("bo").await, rig.member("cy").await);
    let (asker, turn) = (rig.run(&lead).await, rig.run(&bo).await);
    let older = asker.publish(ask("older", &["bo"])).await.unwrap().entry_id;
    let newer = asker.publish(within(older, ping("newer, and optional", &["bo"]))).await.unwrap().entry_id;
    let elsewhere = asker.publish(ask("another thread", &["bo"])).await.unwrap().entry_id;
    asker.publish(within(older, ask("to another member", &["cy"]))).await.unwrap();

    assert_eq!(turn.publish(within(older, ping("aside", &["cy"]))).await.unwrap().reply_to, None);
    for answered in [Some(newer), Some(older), None] {
        assert_eq!(turn.publish(within(older, note("so"))).await.unwrap().reply_to, answered);
    }
    assert_eq!(rig.states(elsewhere).await, [ReplyState::Pending]);
    let answers = async || {
        Vec::from_iter(payloads!(rig.log_of("lead").await, CouncilPing).iter().filter_map(|ping| ping.reply_to))
    };
    until(async || answers().await == [newer, older]).await;
}

#[tokio::test]
async fn a_member_may_use_tools_but_not_end_its_turn_while_it_owes_a_reply() {
    let rig = Rig::empty().await;
    let bo = rig.member("bo").await;
    bo.will_pause();
    bo.will_say("later");
    bo.will_pause();
    let request = rig.publish(ask("status?", &["bo"])).await.unwrap().entry_id;
    drop(bo.paused().await);
    bo.paused().await.publish(reply("green", request)).await.unwrap();
    assert_eq!(endings(&rig.rest("bo").await), [Kind::PathwayComplete]);
    let reminded = Vec::from_iter(bo.heard().iter().map(|heard| heard.contains("cannot end your turn")));
    assert_eq!(reminded, [false, false, true, false]);
}

#[tokio::test]
async fn after_three_reminders_the_asker_is_told_and_the_log_has_none_of_them() {
    let rig = Rig::empty().await;
    let (lead, bo) = (rig.member("lead").await, rig.member("bo").await);
    let request = asked(&rig, &lead, ask("status?", &["bo"])).await;
    lead.hears("no reply after 3 reminders").await;
    assert_eq!((endings(&rig.rest("bo").await), bo.heard().len()), (vec![Kind::PathwayComplete], 4));
    assert_eq!(rig.states(request).await, [ReplyState::Unavailable]);
    assert_eq!(rig.council().read(ReadQuery::default()).await.unwrap().entries.len(), 1);
    // The asker has had its one word.
    assert_refused(rig.run(&bo).await.publish(reply("late", request)).await, Code::Conflict, "given up");
}

#[tokio::test]
async fn a_deadline_outlives_a_restart() {
    let rig = Rig::empty().await;
    let (lead, _bo) = (rig.member("lead").await, rig.member("bo").await);
    rig.tell("bo", Control::Hold).await;
    let request = asked(&rig, &lead, Draft { reply_within_s: Some(1), ..ask("status?", &["bo"]) }).await;
    let rig = rig.restart().await;
    lead.hears("by the deadline").await;
    assert_eq!(rig.states(request).await, [ReplyState::Unavailable]);
}

#[tokio::test]
async fn the_asker_gets_one_notice_if_the_recipient_is_cancelled_closed_or_deleted() {
    use ReplyState::*;
    for (control, state) in [
        (Control::Cancel(Cancel::default()), Interrupted),
        (Control::Close, Unavailable),
        (Control::Delete, Unavailable),
    ] {
        let rig = Rig::empty().await;
        let (lead, bo) = (rig.member("lead").await, rig.member("bo").await);
        bo.will_pause();
        if state == Unavailable {
            rig.tell("bo", Control::Hold).await;
        }
        let request = asked(&rig, &lead, ask("status?", &["bo"])).await;
        let _turn = if state == Interrupted { Some(bo.paused().await) } else { None };
        rig.tell("bo", control).await;
        lead.hears("no_reply_to").await;
        assert_eq!(rig.states(request).await, [state]);
        let notices = payloads!(rig.rest("lead").await, CouncilPing);
        assert_eq!(
            Vec::from_iter(notices.iter().map(|notice| (notice.entry_id, notice.state))),
            [(request, Some(state))]
        );
    }
}

#[tokio::test]
async fn what_a_member_owes_outlives_a_restart() {
    let rig = Rig::empty().await;
    let bo = rig.member("bo").await;
    bo.will_pause();
    let request = rig.publish(ask("status?", &["bo"])).await.unwrap().entry_id;
    let _lost = bo.paused().await;
    bo.will_say("forgot");
    bo.will_pause();
    let rig = rig.restart().await;
    bo.paused().await.publish(reply("green", request)).await.unwrap();
    assert_eq!((bo.times_shown("status?"), bo.times_shown("cannot end your turn")), (1, 1));
    assert_eq!(rig.states(request).await, [ReplyState::Replied]);
}

#[tokio::test]
async fn a_member_that_has_asked_a_peer_waits_for_it_instead_of_being_reminded() {
    let rig = Rig::empty().await;
    let (bo, cy) = (rig.member("bo").await, rig.member("cy").await);
    bo.will_pause();
    cy.will_pause();
    let task = rig.publish(ask("the task", &["bo"])).await.unwrap().entry_id;
    let question = bo.paused().await.publish(ask("a question", &["cy"])).await.unwrap().entry_id;
    until(async || payloads!(rig.log_of("bo").await, TurnEnd).len() == 2).await;
    bo.will_pause();
    cy.paused().await.publish(reply("the answer", question)).await.unwrap();
    bo.paused().await.publish(reply("the result", task)).await.unwrap();
    assert_eq!((bo.times_shown("the answer"), bo.times_shown("cannot end your turn")), (1, 0));
    assert_eq!(endings(&rig.rest("bo").await), [Kind::PathwayComplete]);
}

#[tokio::test]
async fn two_members_that_ask_each_other_do_not_wait_for_each_other() {
    let rig = Rig::empty().await;
    let (bo, cy) = (rig.member("bo").await, rig.member("cy").await);
    let turns = [rig.run(&bo).await, rig.run(&cy).await];
    let first = turns[0].publish(ask("you first", &["cy"])).await.unwrap().entry_id;
    let second = turns[1].publish(ask("no, you", &["bo"])).await.unwrap().entry_id;
    rig.pinged("bo", 1).await;
    rig.pinged("cy", 1).await;
    drop(turns);
    rig.reaches(second, ReplyState::Unavailable).await;
    rig.reaches(first, ReplyState::Unavailable).await;
}

#[tokio::test]
async fn an_answer_can_require_one_back_and_nothing_else_can_without_a_ping() {
    let rig = Rig::empty().await;
    let (lead, bo) = (rig.member("lead").await, rig.member("bo").await);
    bo.will_pause();
    let request = asked(&rig, &lead, ask("paint it", &["bo"])).await;
    let (turn, required) = (bo.paused().await, |draft| Draft { reply_required: Some(true), ..draft });
    assert_eq!(turn.publish(required(reply("which colour?", request))).await.unwrap().ping, ["lead"]);
    assert_refused(
        turn.publish(required(within(request, note("anyone?")))).await,
        Code::BadRequest,
        "needs a recipient",
    );
}
