//! Who is woken, and when a model sees a ping.

use std::sync::atomic::{AtomicUsize, Ordering};

use fascicle_actors::council::{MAX_HOPS, ReadQuery, log_id};
use fascicle_actors::{Cancel, Halt, Hooks, Journal, async_trait};
use fascicle_wire::Kind;
use fascicle_wire::journal::Table;
use fascicle_wire::payload::InputQueued;

use super::*;
use crate::rig::{endings, payloads};

#[tokio::test]
async fn an_id_wakes_an_idle_member_with_its_context_and_as_a_peer() {
    let rig = Rig::empty().await;
    let (bo, cy) = (rig.member("bo").await, rig.member("cy").await);
    rig.tell("bo", Control::Send("remember me".into())).await;
    rig.rest("bo").await;
    let rig = rig.restart().await;
    // The kind chooses nobody.
    rig.publish(Draft::new("unheard", CouncilKind::Complain)).await.unwrap();
    rig.publish(ping("wake up", &["bo"])).await.unwrap();
    bo.hears("wake up").await;
    assert_eq!((bo.times_shown("remember me"), bo.times_shown("unheard")), (1, 0));
    assert!(bo.heard()[1].starts_with("<council>") && bo.heard()[1].contains("no user's authority"));
    assert_eq!(payloads!(rig.rest("bo").await, UserMessage).len(), 1);
    assert!(rig.rest("cy").await.len() == 1 && cy.heard().is_empty());
}

#[tokio::test]
async fn a_long_ping_is_cut_between_characters_and_the_entry_stays_whole() {
    let rig = Rig::empty().await;
    let _bo = rig.member("bo").await;
    let content = "é".repeat(2000);
    let entry = rig.publish(ping(&content, &["bo"])).await.unwrap();
    rig.pinged("bo", 1).await;
    let [ping] = &payloads!(rig.rest("bo").await, CouncilPing)[..] else { panic!() };
    assert_eq!((ping.entry_id, ping.truncated, ping.preview.clone()), (entry.entry_id, true, "é".repeat(510) + "…"));
    assert_eq!(rig.council().get(entry.entry_id).await.unwrap().content, content);
}

#[tokio::test]
async fn members_are_the_active_ones_and_all_takes_those_with_work() {
    use MemberState::*;
    let rig = Rig::empty().await;
    let (author, busy) = (rig.member("author").await, rig.member("busy").await);
    for id in ["held", "idle", "waiting"] {
        rig.member(id).await;
    }
    rig.tell("held", Control::Hold).await;
    rig.tell("waiting", Control::Hold).await;
    rig.tell("waiting", Control::Send("later".into())).await;
    let (turn, _busy) = (rig.run(&author).await, rig.run(&busy).await);
    let named =
        |members: &[(&str, MemberState)]| Vec::from_iter(members.iter().map(|(id, state)| (id.to_string(), *state)));
    let active = [("author", Running), ("busy", Running), ("held", Held), ("waiting", Held)];
    assert_eq!(rig.roll(false).await, named(&active));
    assert_eq!(rig.roll(true).await[3], ("idle".into(), Idle));
    let listed = serde_json::json!(rig.council().members(MembersQuery::default()).await.unwrap()[0]);
    assert_eq!(listed, serde_json::json!({"session_id": "author", "title": "author", "state": "running"}));

    let entry = turn.publish(Draft { ping: Some(Audience::All), ..note("everyone") }).await.unwrap();
    assert_eq!(entry.ping, ["busy", "waiting"]);
    rig.tell("held", Control::Close).await;
    rig.tell("idle", Control::Delete).await;
    assert_eq!(rig.roll(true).await, named(&[active[0], active[1], active[3]]));
}

#[tokio::test]
async fn a_held_member_keeps_its_pings_until_it_is_released_and_reading_consumes_none() {
    let rig = Rig::empty().await;
    let bo = rig.member("bo").await;
    rig.tell("bo", Control::Hold).await;
    let request = rig.publish(ask("urgent", &["bo"])).await.unwrap().entry_id;
    for n in 0..44 {
        rig.publish(ping(&format!("news {n}."), &["bo"])).await.unwrap();
    }
    rig.pinged("bo", 45).await;
    rig.council().read(ReadQuery::default()).await.unwrap();
    assert!(endings(&rig.log_of("bo").await).is_empty() && bo.heard().is_empty());
    assert_eq!(rig.states(request).await, [ReplyState::Pending]);

    let rig = rig.restart().await;
    rig.tell("bo", Control::Release).await;
    bo.hears("news 43.").await;
    let shown = bo.heard().into_iter().map(|block| block.matches("\"entry_id\"").count());
    assert_eq!(Vec::from_iter(shown.filter(|count| *count > 0)), [20, 20, 5]);
    assert!((0..44).all(|n| bo.times_shown(&format!("news {n}.")) == 1));
}

#[tokio::test]
async fn a_running_member_sees_a_ping_within_its_turn_only_if_a_reply_is_required() {
    let rig = Rig::empty().await;
    let bo = rig.member("bo").await;
    let turn = rig.run(&bo).await;
    rig.publish(ping("no hurry", &["bo"])).await.unwrap();
    let request = rig.publish(ask("now please", &["bo"])).await.unwrap().entry_id;
    rig.pinged("bo", 2).await;
    let first = turn.invocation.id().to_owned();
    bo.will_pause();
    drop(turn);

    let turn = bo.paused().await;
    assert_eq!((turn.invocation.id(), bo.times_shown("now please"), bo.times_shown("no hurry")), (&*first, 1, 0));
    turn.publish(reply("here", request)).await.unwrap();
    drop(turn);
    bo.hears("no hurry").await;
    assert_eq!(endings(&rig.rest("bo").await), [Kind::PathwayComplete; 2]);
}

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
async fn two_polite_members_stop_at_the_hop_limit() {
    let rig = Rig::empty().await;
    let peers = [rig.member("bo").await, rig.member("cy").await];
    let mut turn = rig.run(&peers[0]).await;
    for hop in 1..=MAX_HOPS as usize {
        let (speaker, listener) = (&peers[(hop + 1) % 2], &peers[hop % 2]);
        listener.will_pause();
        turn.publish(ping("thank you", &[&listener.id])).await.unwrap();
        turn = listener.paused().await;
        rig.rest(&speaker.id).await;
    }
    assert_refused(turn.publish(ping("thank you", &["cy"])).await, Code::Conflict, "hop limit");
    turn.publish(note("saying it to nobody is fine")).await.unwrap();
    drop(turn);
    rig.rest("bo").await;
    // A user's message starts a new chain.
    rig.run(&peers[0]).await.publish(ping("again", &["cy"])).await.unwrap();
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
