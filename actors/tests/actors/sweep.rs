//! Cancel, or kill, after every entry of a run that uses tools.

use std::collections::HashMap;
use std::sync::Arc;

use fascicle_actors::engine::scripted::{Scripted, fails, says, thinks};
use fascicle_actors::engine::{Engine, EventStream, Message, Request};
use fascicle_actors::{Cancel, Control, Definition, Options};
use fascicle_wire::api::CreateThread;
use fascicle_wire::payload::{Mode, ToolStatus};
use fascicle_wire::{Entry, Kind};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde_json::json;

use crate::invariants::is_paired;
use crate::rig::{Rig, THREAD, agent, endings, message, payloads, soon, tool};

/// Answers by the history alone, so that a repeated call gets the same answer. It refuses an invalid history.
#[derive(Clone)]
struct Planner;

impl Engine for Planner {
    fn provider(&self) -> &str {
        "planner"
    }

    fn model(&self) -> &str {
        "planner"
    }

    fn stream(&self, request: Request) -> EventStream {
        let answers = request.messages.iter().filter(|message| matches!(***message, Message::Assistant(_))).count();
        let reply = match answers {
            _ if !is_paired(&request) => fails(400),
            _ if request.messages.last().is_some_and(|last| last.text() == "next") => says("next answer"),
            0 => thinks("two at once")
                .says("I will look")
                .call("a", json!({}))
                .call("b", json!({}))
                .call("missing", json!({})),
            1 => says("now in order").call("first", json!({})).call("second", json!({})),
            _ => says("all is done"),
        };
        // Each event in a write of its own, so that there is a place to stop between any two.
        Scripted::new([reply])
            .stream(request)
            .then(async |event| tokio::task::yield_now().map(|()| event).await)
            .boxed()
    }
}

type Effects = Arc<Mutex<HashMap<String, usize>>>;

fn worker(effects: &Effects) -> Definition {
    ["a", "b", "first", "second"].into_iter().fold(agent(&Planner), |agent, name| {
        let effects = effects.clone();
        let tool = tool(name, move |call| {
            let effects = effects.clone();
            async move {
                call.update("before", None).await;
                call.invocation.thread().committed().await?;
                *effects.lock().entry(call.tool.clone()).or_default() += 1;
                call.update("after", None).await;
                call.invocation.thread().committed().await?;
                Ok("done")
            }
        });
        agent.tool(if name == "first" { tool.sequential() } else { tool })
    })
}

/// A held thread with a prompt, steering, a follow-up and a second prompt waiting.
async fn loaded(effects: &Effects) -> Rig {
    // Deltas that merged by the clock would give each run another number of entries.
    let rig = Rig::coalescing(worker(effects), Options::default(), Some(0)).await;
    rig.control(Control::Hold).await.unwrap();
    rig.send("work").await;
    rig.control(Control::Enqueue(message("steering", Mode::Steer))).await.unwrap();
    rig.control(Control::Enqueue(message("follow-up", Mode::FollowUp))).await.unwrap();
    rig.send("queued").await;
    rig
}

/// Runs `interfere` once for each entry of an undisturbed run, when that entry has just committed.
async fn after_every_entry(interfere: impl AsyncFn(Rig) -> Rig, check: impl Fn(&[Entry])) {
    let whole = loaded(&Effects::default()).await;
    let first = whole.log().await.len() as u64 + 1;
    whole.control(Control::Release).await.unwrap();
    let last = whole.idle().await.len() as u64;
    assert!(last > 50);
    for seq in first..=last {
        let effects = Effects::default();
        let rig = loaded(&effects).await;
        rig.journal.stall_at(seq);
        let _ = rig.actors.control(THREAD, Control::Release, None).now_or_never();
        soon(rig.journal.stalled()).await;
        let rig = interfere(rig).await;

        let log = rig.idle().await;
        check(&log);
        assert!(effects.lock().values().all(|runs| *runs == 1), "an effect ran twice after entry {seq}");
        for result in payloads!(log, ToolResult).iter().filter(|result| result.status == ToolStatus::Completed) {
            assert!(effects.lock().contains_key(&result.tool));
        }
        assert!(!rig.is_noted_busy().await);
        let log = rig.ask("next").await;
        assert_eq!(endings(&log).last(), Some(&Kind::PathwayComplete), "after entry {seq}");
    }
}

fn heard(log: &[Entry]) -> Vec<String> {
    payloads!(log, UserMessage).into_iter().map(|message| message.content).collect()
}

#[tokio::test]
async fn a_kill_after_any_entry_loses_no_input_and_repeats_no_effect() {
    let check = |log: &[Entry]| {
        assert_eq!(endings(log), [Kind::PathwayComplete; 2]);
        assert_eq!(heard(log), ["work", "steering", "follow-up", "queued"]);
        assert_eq!(payloads!(log, ToolResult).len(), 5);
    };
    after_every_entry(Rig::restart, check).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cancel_after_any_entry_leaves_nothing_pending() {
    let cancel = async |rig: Rig| {
        let mut cancelled = Box::pin(rig.actors.control(THREAD, Control::Cancel(Cancel::default()), None));
        assert!((&mut cancelled).now_or_never().is_none());
        rig.journal.go_on();
        soon(cancelled).await.unwrap();
        rig
    };
    after_every_entry(cancel, |log| assert!(endings(log).len() == 2 && !endings(log).contains(&Kind::PathwayError)))
        .await;
}

#[tokio::test]
async fn an_owner_that_thaws_after_any_entry_appends_nothing_and_starts_nothing() {
    let fail_over = async |frozen: Rig| {
        frozen.journal.has_lease.store(false, std::sync::atomic::Ordering::Relaxed);
        let rig = frozen.successor().await;
        let log = rig.idle().await;
        frozen.journal.go_on();
        frozen.create("other", CreateThread { agent: Some("helper".into()), ..CreateThread::default() }).await;
        for thread in [THREAD, "other"] {
            soon(frozen.actors.control(thread, Control::Send("stale".into()), None)).await.unwrap_err();
        }
        assert_eq!(rig.log().await, log);
        rig
    };
    after_every_entry(fail_over, |log| assert_eq!(heard(log), ["work", "steering", "follow-up", "queued"])).await;
}
