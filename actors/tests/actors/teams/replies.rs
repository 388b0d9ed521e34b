//! Deadlines, and members that owe each other an answer.

use super::*;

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
