//! Members that a leader owns.

use fascicle_actors::Cancel;
use fascicle_actors::council::{Spawn, Spawned};
use fascicle_wire::Kind;

use super::*;
use crate::rig::{endings, payloads};

async fn spawn(turn: &Paused, iteration_budget: Option<u32>) -> Result<Spawned, Fault> {
    let spawn =
        Spawn { content: "Dig here".into(), agent: Some("digger".into()), iteration_budget, ..Spawn::default() };
    soon(turn.seat().publish_spawn(spawn)).await
}

#[tokio::test]
async fn a_spawned_member_outlives_its_leaders_turn_and_a_restart_and_its_cost_goes_up() {
    let rig = Rig::empty().await;
    let (lead, digger) = (rig.member("lead").await, rig.define("digger", |_| {}));
    digger.will_pause();
    let Spawned { session_id, entry } = spawn(&rig.run(&lead).await, None).await.unwrap();
    assert!(entry.reply_required && entry.ping == [session_id.clone()] && entry.author == "lead");
    let _lost = digger.paused().await;
    assert_eq!(payloads!(rig.rest("lead").await, SubagentSpawn)[0].id, session_id);
    assert_eq!(rig.roll(false).await, [(session_id.clone(), MemberState::Running)]);

    digger.will_pause();
    digger.will_say("that cost a dollar");
    let rig = rig.restart().await;
    digger.paused().await.publish(reply("gold", entry.entry_id)).await.unwrap();
    lead.hears("gold").await;
    rig.rest(&session_id).await;
    let [cost] = &payloads!(rig.rest("lead").await, SubagentCost)[..] else { panic!() };
    let Outcome::State(state) = rig.restart().await.tell("lead", Control::State).await else { panic!() };
    assert!(cost.billing.cost.total == 1.0 && state.billing.cost.total >= 1.0);
}

#[tokio::test]
async fn a_team_spends_the_budget_of_the_invocation_that_made_it() {
    let rig = Rig::empty().await;
    let lead = rig.enrol("lead", Some(GROUP), |agent| agent.limits.cost_usd = Some(1.5)).await;
    let digger = rig.define("digger", |_| {});
    (0..4).for_each(|_| digger.will_say("a dollar each"));
    let Spawned { session_id, entry } = spawn(&rig.run(&lead).await, None).await.unwrap();
    rig.reaches(entry.entry_id, ReplyState::Interrupted).await;
    rig.rest(&session_id).await;
    let rig = rig.restart().await;
    rig.tell(&session_id, Control::Send("go on".into())).await;
    let errors = payloads!(rig.rest(&session_id).await, AgentError);
    assert_eq!(
        (digger.heard().len(), Vec::from_iter(errors.iter().map(|error| error.kind()))),
        (2, vec!["balance:error"; 2])
    );
}

#[tokio::test]
async fn stopping_the_leader_stops_the_team_and_does_not_wake_the_leader() {
    for (control, is_running) in [
        (Control::Cancel(Cancel::default()), true),
        (Control::Cancel(Cancel::default()), false),
        (Control::Close, true),
        (Control::Delete, false),
    ] {
        let rig = Rig::empty().await;
        let (lead, digger, _peer) = (rig.member("lead").await, rig.define("digger", |_| {}), rig.member("peer").await);
        let turn = rig.run(&lead).await;
        (0..2).for_each(|_| digger.will_pause());
        let child = spawn(&turn, None).await.unwrap();
        let working = digger.paused().await;
        let grandchild = spawn(&working, None).await.unwrap();
        let deepest = digger.paused().await;
        assert_refused(spawn(&deepest, None).await, Code::TooLarge, "at most 2 deep");
        let _turn = is_running.then_some(turn);
        if !is_running {
            rig.rest("lead").await;
        }
        let (calls, is_cancel) = (lead.heard().len(), matches!(control, Control::Cancel(_)));
        rig.tell("lead", control).await;
        for Spawned { session_id, .. } in [child, grandchild] {
            let log = rig.log_of(&session_id).await;
            assert_eq!((endings(&log), log.last().unwrap().kind()), (vec![Kind::PathwayAbort], Kind::ThreadEnd));
        }
        if is_cancel {
            rig.pinged("lead", 1).await;
            rig.rest("lead").await;
        }
        assert_eq!(lead.heard().len(), calls);
        // A peer of the group is no part of the team.
        assert_eq!(rig.roll(true).await.pop(), Some(("peer".into(), MemberState::Idle)));
    }
}
