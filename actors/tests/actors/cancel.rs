use fascicle_actors::engine::scripted::{Scripted, calls, fails_with, hangs, says};
use fascicle_actors::engine::{EngineError, Event, ToolCall};
use fascicle_actors::{Cancel, Control, ToolOutput};
use fascicle_wire::Kind;
use fascicle_wire::payload::{Mode, ToolStatus};

use crate::rig::{Rig, agent, echo, endings, hanging, message, payloads, texts, tool};

#[tokio::test]
async fn a_cancel_closes_the_request_and_keeps_the_partial_answer() {
    let model = Scripted::new([says("half an").then_hangs(), says("again")]);
    let rig = Rig::new(agent(&model)).await;
    rig.send("go").await;
    rig.wait_for(Kind::MessageDelta).await;
    assert_eq!(rig.state().await.streaming_message.as_deref(), Some("half an"));
    rig.cancel().await;

    assert_eq!(model.open_streams(), 0);
    let log = rig.log().await;
    assert_eq!(endings(&log), [Kind::PathwayAbort]);
    let partial = log.iter().find(|entry| entry.kind() == Kind::AgentMessage).unwrap();
    assert_eq!(payloads!([partial], AgentMessage)[0].interrupted, Some(true));
    assert_eq!(partial.billing.as_ref().unwrap().estimated, Some(true));
    rig.ask("more").await;
    assert_eq!(texts(&model.requests()[1]), ["go", "half an", "more"]);
}

#[tokio::test]
async fn a_cancel_in_the_second_of_three_calls_never_starts_the_third() {
    let model = Scripted::new([calls(["one", "two", "three"])]);
    let three = tool("three", |_| async { Err::<String, _>("it started".into()) });
    let rig = Rig::new(agent(&model).tool(echo("one").sequential()).tool(hanging("two")).tool(three)).await;
    rig.send("go").await;
    rig.wait_for(Kind::ToolUpdate).await;
    assert_eq!(rig.state().await.pending_tool_calls, ["call_2", "call_3"]);
    rig.cancel().await;

    let results = payloads!(rig.idle().await, ToolResult);
    let statuses: Vec<_> = results.iter().map(|result| result.status).collect();
    assert_eq!(statuses, [ToolStatus::Completed, ToolStatus::Cancelled, ToolStatus::Cancelled]);
    assert!(results[2].content.contains("before it started"));
}

#[tokio::test]
async fn a_call_whose_answer_never_finished_is_neither_call_nor_result() {
    let model = Scripted::new([says("let me").event(Event::ToolCall(ToolCall::new("c", "one", "{}"))).then_hangs()]);
    let rig = Rig::new(agent(&model).tool(echo("one"))).await;
    rig.send("go").await;
    rig.wait_for(Kind::MessageDelta).await;
    rig.cancel().await;
    assert!(payloads!(rig.ask("more").await, ToolCall).is_empty());
    assert!(!serde_json::to_string(&model.requests()[1].messages).unwrap().contains("calls"));
}

#[tokio::test]
async fn a_cancelled_tool_can_return_what_it_has() {
    let slow = tool("slow", |call| async move {
        call.update("started", None).await;
        call.cancelled().await;
        Ok(ToolOutput::error("3 of 10 done"))
    });
    let slow = slow.cancel_grace(std::time::Duration::from_secs(60));
    let rig = Rig::new(agent(&Scripted::new([calls(["slow"])])).tool(slow)).await;
    rig.send("go").await;
    rig.wait_for(Kind::ToolUpdate).await;
    rig.cancel().await;
    let result = &payloads!(rig.idle().await, ToolResult)[0];
    assert_eq!((result.status, &*result.content), (ToolStatus::Cancelled, "3 of 10 done"));
}

#[tokio::test]
async fn a_cancel_does_not_wait_for_a_backoff() {
    let limited = EngineError { retry_after_ms: Some(200_000), ..EngineError::http(429, "slow down") };
    let rig = Rig::new(agent(&Scripted::new([fails_with(limited)]))).await;
    rig.send("go").await;
    assert!(payloads!(rig.wait_for(Kind::EngineRetry).await, EngineRetry)[0].delay_ms >= 200_000);
    rig.cancel().await;
    assert_eq!(endings(&rig.idle().await), [Kind::PathwayAbort]);
}

#[tokio::test]
async fn a_cancel_withdraws_steering_and_lets_the_queue_go_on() {
    let model = Scripted::new([hangs()]);
    let rig = Rig::new(agent(&model)).await;
    rig.send("go").await;
    rig.send(message("steer", Mode::Steer)).await;
    rig.send("later").await;
    rig.cancel().await;
    let log = rig.idle().await;
    assert_eq!(endings(&log), [Kind::PathwayAbort, Kind::PathwayComplete]);
    assert_eq!(payloads!(log, InputWithdrawn).len(), 1);
    assert_eq!(texts(&model.requests()[1]), ["go", "later"]);
}

#[tokio::test]
async fn cancelling_by_id_touches_no_other_invocation() {
    let rig = Rig::new(agent(&Scripted::new([says("one"), hangs()]))).await;
    let ended = rig.send("one").await;
    rig.idle().await;
    let running = rig.send("two").await;
    let queued = rig.send("three").await;
    for id in [ended, queued.clone()] {
        rig.control(Control::Cancel(Cancel { invocation_id: Some(id), reason: Some("no".into()) })).await.unwrap();
    }
    assert_eq!(rig.state().await.invocation_id, Some(running));
    let aborted = payloads!(rig.log().await, PathwayAbort);
    assert_eq!((aborted.len(), &aborted[0].invocation_id, aborted[0].reason.as_deref()), (1, &queued, Some("no")));
}
