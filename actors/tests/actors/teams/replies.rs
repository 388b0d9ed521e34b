//! Deadlines, and members that ask while they owe an answer.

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
