//! Pings at a cancel, at a crash and at their bound.

use std::sync::atomic::{AtomicUsize, Ordering};

use fascicle_actors::council::log_id;
use fascicle_actors::{Cancel, Halt, Hooks, Journal, async_trait};
use fascicle_wire::Kind;
use fascicle_wire::journal::Table;
use fascicle_wire::payload::InputQueued;

use super::*;
use crate::rig::{endings, payloads};

#[tokio::test]
async fn a_cancel_loses_no_ping_that_the_model_had_not_seen() {
    let rig = Rig::empty().await;
    let bo = rig.member("bo").await;
    let _turn = rig.run(&bo).await;
    let request = rig.publish(ask("still wanted", &["bo"])).await.unwrap().entry_id;
    rig.pinged("bo", 1).await;
    bo.will_pause();
    rig.tell("bo", Control::Cancel(Cancel::default())).await;
    bo.paused().await.publish(reply("done", request)).await.unwrap();
    assert_eq!(bo.times_shown("still wanted"), 1);
}

#[tokio::test]
async fn a_ping_is_shown_once_wherever_a_crash_falls() {
    for stall_at in 2..=12 {
        let rig = Rig::empty().await;
        let bo = rig.member("bo").await;
        // A write that reaches this `seq`, in the group's log or in the member's, is stored and never answered.
        rig.journal.stall_at(stall_at);
        let draft = Draft { idempotency_key: Some("key".into()), ..ping("exactly once", &["bo"]) };
        tokio::select! {
            () = rig.journal.stalled() => {}
            () = async { drop(rig.publish(draft.clone()).await); std::future::pending().await } => {}
        }
        let rig = rig.restart().await;
        rig.publish(draft).await.unwrap();
        until(async || rig.journal.notes(Table::Outbox, &log_id(GROUP), None, 1).await.unwrap().is_empty()).await;
        let log = rig.rest("bo").await;
        assert_eq!((payloads!(log, CouncilPing).len(), bo.times_shown("exactly once")), (1, 1), "at {stall_at}");
        assert_eq!(endings(&log), [Kind::PathwayComplete], "at {stall_at}");
    }
}

#[tokio::test]
async fn a_member_whose_middleware_refuses_is_woken_once_and_the_asker_is_told() {
    struct Refusing(Arc<AtomicUsize>);
    #[async_trait]
    impl Hooks for Refusing {
        async fn before_invocation(&self, _: &Invocation, _: &InputQueued) -> Result<(), Halt> {
            self.0.fetch_add(1, Ordering::Relaxed);
            Err(Halt::failed("no"))
        }
    }
    let (rig, tries) = (Rig::empty().await, Arc::new(AtomicUsize::new(0)));
    rig.enrol("bo", Some(GROUP), |agent| agent.hooks.push(Arc::new(Refusing(tries.clone())))).await;
    rig.reaches(rig.publish(ask("hello", &["bo"])).await.unwrap().entry_id, ReplyState::Interrupted).await;
    rig.rest("bo").await;
    assert_eq!(tries.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn pings_for_a_member_that_never_reads_are_refused_at_a_bound_and_none_is_dropped() {
    let rig = Rig::empty().await;
    let (_bo, cy) = (rig.member("bo").await, rig.member("cy").await);
    rig.tell("bo", Control::Hold).await;
    let mut accepted = 0;
    // The outbox can be full for a moment before the inbox is.
    while accepted < 2048 - 64 {
        accepted += usize::from(rig.publish(ping("hello", &["bo"])).await.is_ok());
    }
    rig.pinged("bo", 1024).await;
    let refusal = loop {
        match rig.publish(ping("hello", &["bo"])).await {
            Ok(_) => accepted += 1,
            refusal => break refusal,
        }
    };
    assert_refused(refusal, Code::Busy, "too many pings wait for bo");
    assert!(accepted <= 2048);
    rig.publish(ping("others are not delayed", &["cy"])).await.unwrap();
    cy.hears("others are not delayed").await;
    rig.tell("bo", Control::Release).await;
    rig.pinged("bo", accepted).await;
}
