use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fascicle_actors::engine::scripted::{Scripted, calls, hangs, says};
use fascicle_actors::{ContextMessage, Control, Definition, Halt, Hooks, Invocation, async_trait};
use fascicle_wire::api::CreateThread;
use fascicle_wire::payload::{EndReason, Mode, ToolStatus};
use fascicle_wire::{Code, Entry, Fault, Kind};
use futures_util::FutureExt;

use crate::rig::{Rig, THREAD, agent, echo, endings, hanging, key, message, payloads, soon, texts, tool, until};

#[tokio::test]
async fn a_new_owner_takes_up_a_run_and_its_steering_unasked() {
    let model = Scripted::new([says("lost").then_hangs()]);
    let rig = Rig::new(agent(&model)).await;
    rig.send("go").await;
    let lost = rig.wait_for(Kind::MessageDelta).await.pop().unwrap().id;
    rig.send(message("left", Mode::Steer)).await;
    let rig = rig.restart().await;
    let log = rig.wait_for(Kind::PathwayComplete).await;
    assert_eq!(payloads!(log, EngineRetry)[0].discards, Some(vec![lost]));
    assert_eq!(texts(model.requests().last().unwrap()), ["go", "ok", "left"]);
    until(async || model.open_streams() == 0).await;
}

#[tokio::test]
async fn a_tool_that_had_started_is_unknown_unless_idempotent() {
    let model = Scripted::new([calls(["done", "risky", "safe"])]);
    let rig = Rig::new(agent(&model).tool(echo("done")).tool(hanging("risky")).tool(hanging("safe"))).await;
    rig.send("go").await;
    rig.wait_for(Kind::ToolResult).await;
    let never = |name| tool(name, |_| async { Err::<String, _>("it ran again".into()) });
    rig.agents.register(agent(&model).tool(never("done")).tool(never("risky")).tool(echo("safe").idempotent()));
    let results = payloads!(rig.restart().await.idle().await, ToolResult);
    let statuses: Vec<_> = results.iter().map(|result| (&*result.tool, result.status)).collect();
    assert_eq!(
        statuses,
        [("done", ToolStatus::Completed), ("risky", ToolStatus::Unknown), ("safe", ToolStatus::Completed)]
    );
}

#[tokio::test]
async fn an_interrupt_that_committed_holds_after_a_kill() {
    let model = Scripted::new([calls(["slow"])]);
    let slow = hanging("slow").cancel_grace(std::time::Duration::from_secs(600));
    let rig = Rig::new(agent(&model).tool(slow)).await;
    rig.send("go").await;
    rig.wait_for(Kind::ToolUpdate).await;
    rig.send(message("stop that", Mode::Interrupt)).await;
    let log = rig.restart().await.idle().await;
    assert_eq!(endings(&log), [Kind::PathwayAbort, Kind::PathwayComplete]);
    assert_eq!(payloads!(log, ToolResult)[0].status, ToolStatus::Unknown);
}

#[tokio::test]
async fn nothing_starts_without_a_lease() {
    let model = Scripted::default();
    let rig = Rig::new(agent(&model)).await;
    rig.journal.has_lease.store(false, Ordering::Relaxed);
    rig.send("go").await;
    rig.state().await;
    assert!(model.requests().is_empty());
    rig.journal.has_lease.store(true, Ordering::Relaxed);
    assert_eq!(endings(&rig.idle().await), [Kind::PathwayComplete]);
}

struct Panics;

#[async_trait]
impl Hooks for Panics {
    async fn transform_context(&self, _: &Invocation, messages: &mut Vec<ContextMessage>) -> Result<(), Halt> {
        assert!(messages.len() > 1, "a bug in a hook");
        Ok(())
    }
}

#[tokio::test]
async fn a_panic_is_an_error_entry_and_harms_no_sibling() {
    let rig = Rig::new(agent(&Scripted::default()).hooks(Panics)).await;
    let calm = Scripted::new([hangs()]);
    rig.agents.register(Definition::new("calm", calm.clone()));
    rig.create("sibling", CreateThread { agent: Some("calm".into()), ..CreateThread::default() }).await;
    rig.actors.control("sibling", Control::Send("go".into()), None).await.unwrap();

    assert!(payloads!(rig.ask("go").await, PathwayError)[0].error.contains("a bug in a hook"));
    assert_eq!(endings(&rig.ask("again").await), [Kind::PathwayError, Kind::PathwayComplete]);
    assert_eq!((calm.requests().len(), calm.open_streams()), (1, 1));
}

#[tokio::test]
async fn a_failed_write_rebuilds_the_thread_and_its_request_can_be_repeated() {
    let model = Scripted::new([says("lost").then_hangs()]);
    let rig = Rig::new(agent(&model)).await;
    rig.send("go").await;
    rig.wait_for(Kind::MessageDelta).await;
    // More than it takes to park a thread, but a lost quorum is no fault of the thread's.
    rig.journal.faults.lock().extend(vec![Fault::unavailable("no quorum"); 6]);
    let send = async || rig.actors.control(THREAD, Control::Send("more".into()), key("k", 1)).await;
    assert_eq!(send().await.unwrap_err().code, Code::Unavailable);
    until(async || send().await.is_ok()).await;
    assert_eq!(endings(&rig.idle().await), [Kind::PathwayComplete; 2]);
}

#[tokio::test]
async fn a_thread_that_keeps_crashing_is_parked_until_it_is_released() {
    let rig = Rig::new(agent(&Scripted::new([hangs()]))).await;
    rig.send("go").await;
    rig.send("queued").await;
    let crashes = Arc::new(AtomicUsize::new(0));
    let counted = crashes.clone();
    rig.actors.shutdown();
    let crashing: fascicle_actors::Attach = Arc::new(move |_| Arc::new(Crashes(counted.clone())));
    let options = fascicle_actors::Options { extensions: vec![crashing], ..Default::default() };
    let actors = fascicle_actors::Actors::new(rig.journal.clone(), rig.agents.clone(), options);
    actors.gain(0, rig.journal.memory.claim()).await;

    let log = rig.wait_for(Kind::ThreadSettings).await;
    assert!(payloads!(log, PathwayError)[0].error.contains("cannot recover"));
    assert_eq!((crashes.load(Ordering::Relaxed), endings(&log).len()), (5, 1));
    soon(actors.control(THREAD, Control::Release, None)).await.unwrap();
    crate::invariants::check(&rig.wait_for(Kind::PathwayComplete).await);
}

#[tokio::test]
async fn a_thread_that_cannot_even_be_parked_is_closed_with_an_error() {
    struct CannotWake;
    #[async_trait]
    impl fascicle_actors::Extension for CannotWake {
        async fn wake(&self) -> Result<(), Fault> {
            Err(Fault::internal("its note makes no sense"))
        }
    }
    let rig = Rig::new(agent(&Scripted::new([hangs()]))).await;
    rig.send("go").await;
    rig.send("queued").await;
    rig.actors.shutdown();
    let options =
        fascicle_actors::Options { extensions: vec![Arc::new(|_| Arc::new(CannotWake))], ..Default::default() };
    let actors = fascicle_actors::Actors::new(rig.journal.clone(), rig.agents.clone(), options);
    actors.gain(0, rig.journal.memory.claim()).await;

    let log = rig.wait_for(Kind::ThreadEnd).await;
    crate::invariants::check(&log);
    assert!(payloads!(log, PathwayError)[0].error.contains("its note makes no sense"));
    assert_eq!(endings(&log), [Kind::PathwayError, Kind::PathwayAbort]);
    assert_eq!(payloads!(log, ThreadEnd)[0].reason, EndReason::Error);
}

/// Restarts each time that the log has another `tool:update`, until the invocation ends or it has done so `limit` times.
async fn crash_in_each_slow_call(model: &Scripted, limit: usize) -> Vec<Kind> {
    let mut rig = Rig::new(agent(model).tool(hanging("slow")).tool(echo("quick"))).await;
    rig.send("go").await;
    for crashes in 0..limit {
        let is_due = |log: &[Entry]| payloads!(log, ToolUpdate).len() > crashes || !endings(log).is_empty();
        until(async || is_due(&rig.log().await)).await;
        rig = rig.restart().await;
    }
    endings(&rig.idle().await)
}

#[tokio::test]
async fn a_run_is_given_up_if_every_turn_takes_the_node_down_but_not_if_it_gets_on_in_between() {
    let stuck = Scripted::new((0..12).map(|_| calls(["slow"])));
    assert_eq!((crash_in_each_slow_call(&stuck, 12).await, stuck.requests().len()), (vec![Kind::PathwayError], 9));
    let unlucky = Scripted::new((0..12).flat_map(|_| [calls(["quick"]), calls(["slow"])]));
    assert_eq!(crash_in_each_slow_call(&unlucky, 12).await, [Kind::PathwayComplete]);
}

struct Crashes(Arc<AtomicUsize>);

#[async_trait]
impl fascicle_actors::Extension for Crashes {
    async fn recover(&self) -> Result<(), Fault> {
        self.0.fetch_add(1, Ordering::Relaxed);
        panic!("cannot recover")
    }
}

#[tokio::test]
async fn losing_a_shard_answers_those_who_wait() {
    let rig = Rig::new(agent(&Scripted::new([hangs()]))).await;
    rig.send("go").await;
    let mut waiting = Box::pin(rig.actors.control(THREAD, Control::WaitIdle, None));
    assert!((&mut waiting).now_or_never().is_none());
    rig.actors.lose(0);
    assert_eq!(soon(waiting).await.unwrap_err().code, Code::Unavailable);
    assert_eq!(rig.control(Control::State).await.unwrap_err().code, Code::NotOwner);
}

#[tokio::test]
async fn a_restart_adds_nothing_to_an_idle_thread_and_does_not_wake_it() {
    let rig = Rig::new(agent(&Scripted::default())).await;
    let log = rig.ask("go").await;
    assert!(!rig.is_noted_busy().await);
    assert_eq!(rig.restart().await.idle().await, log);
}
