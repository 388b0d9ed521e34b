//! `subagent.request` and `subagent.stream`.

use fascicle_actors::engine::scripted::{fails, hangs};
use fascicle_actors::{Cancel, Delegation, Journal, Subagent};
use fascicle_wire::journal::Table;
use fascicle_wire::payload::{CapsuleEscalating, EndReason, SubagentMode};
use fascicle_wire::{Kind, Payload};

use super::*;
use crate::rig::{endings, payloads};

fn delegation(agent: Option<&str>) -> Delegation {
    Delegation {
        command_id: "command".into(),
        prompt: "count".into(),
        agent: agent.map(Into::into),
        ..Delegation::default()
    }
}

fn start(turn: &Paused, agent: &str) -> Subagent {
    turn.invocation.delegate(delegation(Some(agent))).unwrap()
}

async fn family(change: impl FnOnce(&mut Definition)) -> (Rig, Peer, Peer) {
    let rig = Rig::empty().await;
    let (root, child) = (rig.enrol("root", None, change).await, rig.define("child", |_| {}));
    (rig, root, child)
}

async fn assert_stopped(rig: &Rig, thread: &str) {
    until(async || rig.log_of(thread).await.last().unwrap().kind() == Kind::ThreadEnd).await;
    assert_eq!(endings(&rig.rest(thread).await), [Kind::PathwayAbort]);
}

#[tokio::test]
async fn a_child_of_the_same_agent_starts_empty_answers_and_is_closed() {
    let (rig, root, _) = family(|_| {}).await;
    let turn = rig.run(&root).await;
    root.will_say("seven");
    assert_eq!(soon(turn.invocation.delegate(delegation(None)).unwrap().answer()).await.unwrap(), "seven");
    assert_eq!(texts(&root.model.requests()[1]), ["count"]);
    drop(turn);
    let log = rig.rest("root").await;
    let ([start], [end]) = (&payloads!(log, SubagentStart)[..], &payloads!(log, SubagentComplete)[..]) else {
        panic!()
    };
    assert_eq!((&start.id, &*start.command_id, start.mode), (&end.id, "command", SubagentMode::Request));
    assert!(end.text.as_deref() == Some("seven") && payloads!(log, SubagentEntry).is_empty());
    assert_eq!(rig.rest(&start.id).await.last().unwrap().kind(), Kind::ThreadEnd);
    let kept = rig.journal.notes(Table::State, "root", None, 9).await.unwrap();
    assert_eq!(Vec::from_iter(kept.iter().map(|(key, _)| key)), ["thread"]);
}

#[tokio::test]
async fn a_stream_yields_and_logs_each_of_the_childs_entries() {
    let (rig, root, child) = family(|_| {}).await;
    let turn = rig.run(&root).await;
    child.will_say("one two");
    let mut stream =
        turn.invocation.delegate(Delegation { mode: SubagentMode::Stream, ..delegation(Some("child")) }).unwrap();
    let mut yielded = Vec::new();
    while let Some(entry) = soon(stream.next()).await {
        yielded.push(entry);
    }
    stream.answer().await.unwrap();
    drop(turn);
    let log = rig.rest("root").await;
    let logged: Vec<Entry> = payloads!(log, SubagentEntry).iter().map(|inner| inner.entry.decode().unwrap()).collect();
    let own = rig.log_of(&logged[0].thread_id).await;
    assert!(yielded == logged && logged == own[..own.len() - 1] && logged.iter().any(|entry| entry.kind().is_delta()));
    assert_eq!(payloads!(log, SubagentComplete)[0].text, None);
}

#[tokio::test]
async fn a_child_that_fails_or_cannot_start_is_an_error_and_its_parent_goes_on() {
    let (rig, root, child) = family(|_| {}).await;
    let turn = rig.run(&root).await;
    child.model.push(fails(400));
    assert_refused(soon(start(&turn, "child").answer()).await, Code::Conflict, "scripted failure 400");
    assert_refused(soon(start(&turn, "nobody").answer()).await, Code::NotFound, "no agent");
    drop(turn);
    let log = rig.rest("root").await;
    assert_eq!((payloads!(log, SubagentStart).len(), payloads!(log, SubagentError).len()), (2, 2));
    assert_eq!(endings(&log), [Kind::PathwayComplete]);
    let failed = rig.log_of(&payloads!(log, SubagentError)[0].id).await;
    assert_eq!(payloads!(failed, ThreadEnd)[0].reason, EndReason::Error);
}

#[tokio::test]
async fn depth_and_children_are_limits_of_the_whole_tree_and_outlive_a_restart() {
    let (rig, root, child) = family(|root| root.limits.subagent_children = 3).await;
    let turn = rig.run(&root).await;
    (0..2).for_each(|_| child.will_pause());
    let _first = start(&turn, "child");
    let middle = child.paused().await;
    let _second = start(&middle, "child");
    let deepest = child.paused().await;
    assert_refused(soon(start(&deepest, "child").answer()).await, Code::TooLarge, "at most 2 deep");
    soon(start(&middle, "child").answer()).await.unwrap();
    assert_refused(soon(start(&turn, "child").answer()).await, Code::TooLarge, "its 3 subagents");

    root.will_pause();
    let rig = rig.restart().await;
    let resumed = root.paused().await;
    assert_refused(soon(start(&resumed, "child").answer()).await, Code::TooLarge, "its 3 subagents");
    drop(resumed);
    rig.rest("root").await;
    soon(start(&rig.run(&root).await, "child").answer()).await.ok();
    assert!(
        !payloads!(rig.rest("root").await, SubagentError)
            .iter()
            .skip(3)
            .any(|ending| ending.error.contains("subagents"))
    );
}

#[tokio::test]
async fn cost_goes_up_and_the_whole_tree_has_one_budget() {
    let (rig, root, child) = family(|root| root.limits.cost_usd = Some(2.0)).await;
    let turn = rig.run(&root).await;
    child.will_pause();
    let first = start(&turn, "child");
    let middle = child.paused().await;
    (0..2).for_each(|_| child.will_say("a dollar"));
    soon(start(&middle, "child").answer()).await.unwrap();
    drop(middle);
    soon(first.answer()).await.unwrap();
    assert_refused(soon(start(&turn, "child").answer()).await, Code::Conflict, "the budget of $2 is spent");
    drop(turn);
    let log = rig.rest("root").await;
    let billing = payloads!(log, PathwayError)[0].billing.clone().unwrap();
    assert_eq!((billing.cost.total, billing.calls, payloads!(log, AgentError)[0].kind()), (2.0, 4, "balance:error"));
    assert_eq!(log.iter().filter(|entry| entry.billing.is_some()).count(), 1);
    let Outcome::State(state) = rig.restart().await.tell("root", Control::State).await else { panic!() };
    assert_eq!(state.billing, billing);
}

#[tokio::test]
async fn a_cancel_goes_down_and_so_does_dropping_the_call() {
    for is_cancel in [true, false] {
        let (rig, root, child) = family(|_| {}).await;
        let turn = rig.run(&root).await;
        child.will_pause();
        child.model.push(hangs());
        let first = start(&turn, "child");
        let middle = child.paused().await;
        let _second = start(&middle, "child");
        until(async || child.model.open_streams() == 1).await;
        if is_cancel {
            rig.tell("root", Control::Cancel(Cancel::default())).await;
        } else {
            drop((first, turn));
        }
        let child_id = &payloads!(rig.rest("root").await, SubagentError)[0].id;
        assert_eq!(child.model.open_streams(), 0);
        assert_stopped(&rig, child_id).await;
        assert_stopped(&rig, &payloads!(rig.log_of(child_id).await, SubagentError)[0].id).await;
    }
}

#[tokio::test]
async fn a_grandchilds_escalation_shows_at_the_root() {
    let (rig, root, child) = family(|_| {}).await;
    let turn = rig.run(&root).await;
    (0..2).for_each(|_| child.will_pause());
    let _first = start(&turn, "child");
    let middle = child.paused().await;
    let _second = start(&middle, "child");
    let asked = CapsuleEscalating { command_id: "deep".into(), escalation_id: "e1".into(), ..Default::default() };
    child.paused().await.invocation.write(Payload::CapsuleEscalating(asked.clone())).await.unwrap();
    let at_root = [CapsuleEscalating { command_id: "command".into(), ..asked }];
    until(async || payloads!(rig.log_of("root").await, CapsuleEscalating) == at_root).await;
}

#[tokio::test]
async fn after_a_crash_no_child_runs_on_or_starts_twice() {
    let (rig, root, child) = family(|_| {}).await;
    let turn = rig.run(&root).await;
    child.will_pause();
    child.model.push(hangs());
    let _first = start(&turn, "child");
    let middle = child.paused().await;
    let _second = start(&middle, "child");
    until(async || child.model.open_streams() == 1).await;

    root.will_pause();
    let rig = rig.restart().await;
    // The same call again, as an idempotent tool would make it.
    let resumed = root.paused().await;
    assert_refused(soon(start(&resumed, "child").answer()).await, Code::Conflict, "started its subagent before");
    drop(resumed);
    let lost = &payloads!(rig.rest("root").await, SubagentError)[0];
    assert!(lost.error.contains("the node stopped") && lost.billing.as_ref().unwrap().calls == 2);
    assert_stopped(&rig, &lost.id).await;
    assert_stopped(&rig, &payloads!(rig.log_of(&lost.id).await, SubagentError)[0].id).await;
    assert_eq!((child.heard().len(), child.model.open_streams()), (2, 0));
}
