use std::sync::Arc;
use std::sync::atomic::Ordering;

use fascicle_actors::engine::scripted::{Scripted, call, calls, says, thinks};
use fascicle_actors::engine::{Event, Message, Part, ToolCall};
use fascicle_actors::{BoxError, Hooks, Tool, ToolContext, ToolOutput, async_trait};
use fascicle_wire::payload::{Attachment, AttachmentKind, ToolStatus};
use fascicle_wire::{Kind, Payload};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::invariants::is_paired;
use crate::rig::{Rig, agent, echo, endings, payloads, texts, tool, types};

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Sum {
    numbers: Vec<i64>,
}

fn sum() -> Tool {
    Tool::typed("sum", "Adds.", |sum: Sum, _| async move { Ok(sum.numbers.iter().sum::<i64>().to_string()) })
}

#[tokio::test]
async fn a_run_with_a_tool_tells_its_story_in_order() {
    let model = Scripted::new([thinks("add them").call("sum", json!({ "numbers": [1, 2] })), says("It is 3.")]);
    let rig = Rig::new(agent(&model).tool(sum())).await;
    let log = rig.ask("1 + 2?").await;
    assert_eq!(
        types(&log),
        "thread:start input:queued pathway:start \
         turn:start user:message model:start axon:agent:thinking model:end tool:call tool:result turn:end \
         turn:start model:start axon:agent:message model:end turn:end pathway:complete"
    );
    let named = payloads!(log, PathwayComplete)[0].messages.clone().unwrap();
    let kinds: Vec<_> = named.iter().map(|seq| log[*seq as usize - 1].kind()).collect();
    assert_eq!(kinds, [Kind::UserMessage, Kind::ModelEnd, Kind::ToolResult, Kind::ModelEnd]);
    assert_eq!(texts(&model.requests()[1]), ["1 + 2?", "", "3"]);
    assert_eq!(model.requests()[0].tools[0].parameters["required"], json!(["numbers"]));
    // One write before each model call, one before the tool, and one for the ending.
    assert_eq!(rig.journal.writes.load(Ordering::Relaxed), 4);
}

#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<String>>>);

#[async_trait]
impl Hooks for Recorder {
    async fn before_tool_call(&self, call: &ToolContext, _: &mut Value) -> Result<(), BoxError> {
        self.0.lock().push(format!("before {}", call.tool));
        if call.tool == "blocked" { Err("not allowed".into()) } else { Ok(()) }
    }

    async fn after_tool_call(&self, call: &ToolContext, _: &Value, output: &mut ToolOutput) -> Result<(), BoxError> {
        self.0.lock().push(format!("after {}", call.tool));
        output.content.push('!');
        Ok(())
    }
}

#[tokio::test]
async fn every_failure_is_an_error_result_and_only_calls_that_ran_reach_the_after_hook() {
    let reply =
        calls(["missing", "blocked", "throws", "panics"]).call("sum", json!({ "numbers": ["x"] })).cut_call("sum");
    let (model, hooks) = (Scripted::new([reply, says("sorry")]), Recorder::default());
    let throws = tool("throws", |_| async { Err::<String, _>("it broke".into()) });
    let panics = tool("panics", |call| async move { if call.tool == "panics" { panic!("boom") } else { Ok("") } });
    let rig =
        Rig::new(agent(&model).tool(echo("blocked")).tool(throws).tool(panics).tool(sum()).hooks(hooks.clone())).await;
    let log = rig.ask("go").await;

    assert!(payloads!(log, ToolResult).iter().all(|result| result.status == ToolStatus::Failed));
    let seen = texts(&model.requests()[1]);
    let expected =
        ["no tool named \"missing\"", "not allowed", "it broke!", "panicked: boom!", "arguments/numbers/0", "cut off"];
    assert!(seen[2..].iter().zip(expected).all(|(seen, part)| seen.contains(part)), "{seen:?}");
    assert_eq!(*hooks.0.lock(), ["before blocked", "before throws", "before panics", "after throws", "after panics"]);
    assert_eq!(endings(&log), [Kind::PathwayComplete]);
}

#[tokio::test]
async fn parallel_results_are_logged_as_they_finish_and_reach_the_model_in_the_order_asked() {
    let (model, gate) = (Scripted::new([calls(["slow", "fast"])]), Arc::new(Notify::new()));
    let waits = gate.clone();
    let slow = tool("slow", move |_| {
        let gate = waits.clone();
        async move {
            gate.notified().await;
            Ok("slow")
        }
    });
    let rig = Rig::new(agent(&model).tool(slow).tool(echo("fast"))).await;
    rig.send("go").await;
    rig.wait_for(Kind::ToolResult).await;
    gate.notify_one();
    let logged: Vec<_> = payloads!(rig.idle().await, ToolResult).into_iter().map(|result| result.content).collect();
    assert_eq!(logged, ["fast", "slow"]);
    assert_eq!(texts(&model.requests()[1])[2..], ["slow", "fast"]);
}

#[tokio::test]
async fn one_sequential_tool_makes_the_batch_sequential() {
    let (model, hooks) = (Scripted::new([calls(["a", "b", "c"])]), Recorder::default());
    let agent = agent(&model).tool(echo("a")).tool(echo("b")).tool(echo("c").sequential()).hooks(hooks.clone());
    Rig::new(agent).await.ask("go").await;
    assert_eq!(*hooks.0.lock(), ["before a", "after a", "before b", "after b", "before c", "after c"]);
}

#[tokio::test]
async fn terminate_stops_only_if_every_result_has_it() {
    let model = Scripted::new([calls(["stop", "other"]), calls(["stop", "stop"])]);
    let stop = tool("stop", |_| async { Ok(ToolOutput { terminate: true, ..ToolOutput::default() }) });
    let log = Rig::new(agent(&model).tool(stop).tool(echo("other"))).await.ask("go").await;
    assert_eq!((model.requests().len(), endings(&log)), (2, vec![Kind::PathwayComplete]));
}

#[tokio::test]
async fn progress_after_a_result_is_dropped() {
    let kept: Arc<Mutex<Option<ToolContext>>> = Arc::default();
    let reports = tool("reports", move |call| {
        let earlier = kept.lock().replace(call.clone());
        async move {
            if let Some(earlier) = earlier {
                earlier.update("late", None).await;
            }
            call.update("in time", None).await;
            Ok("")
        }
    });
    let log =
        Rig::new(agent(&Scripted::new([calls(["reports"]), calls(["reports"])])).tool(reports)).await.ask("go").await;
    assert_eq!(payloads!(log, ToolUpdate).iter().map(|update| &update.content).collect::<Vec<_>>(), ["in time"; 2]);
}

#[tokio::test]
async fn a_huge_result_is_cut_and_marked_and_an_image_reaches_the_model() {
    let model = Scripted::new([calls(["big"])]);
    let big = tool("big", |_| async {
        let image = Attachment { kind: AttachmentKind::Image, data: Some("AAAA".into()), ..Attachment::default() };
        Ok(ToolOutput { attachments: vec![image], .."é".repeat(1 << 20).into() })
    });
    Rig::new(agent(&model).tool(big)).await.ask("go").await;
    let Message::ToolResult(result) = &*model.requests()[1].messages[2] else { panic!() };
    let [Part::Text { text }, Part::Image(_)] = &result.content[..] else { panic!() };
    assert!(text.contains("[1048576 bytes cut]") && text.len() < (1 << 20) + 100);
}

#[tokio::test]
async fn calls_with_one_id_or_unusable_arguments_each_get_a_result() {
    let raw = |arguments: &str| Event::ToolCall(ToolCall::new("same", "a", arguments));
    let model = Scripted::new([says("").event(raw("{}")).event(raw("{}")).event(raw("{nope"))]);
    let log = Rig::new(agent(&model).tool(echo("a"))).await.ask("go").await;
    assert_eq!(payloads!(log, ToolResult).iter().filter(|result| result.status == ToolStatus::Completed).count(), 2);
    assert!(is_paired(&model.requests()[1]));
}

#[tokio::test]
async fn the_turn_limit_ends_a_run_that_can_then_continue() {
    let model = Scripted::new([call("a", json!({})), call("a", json!({})), says("done")]);
    let mut agent = agent(&model).tool(echo("a"));
    agent.limits.turns = 2;
    let rig = Rig::new(agent).await;
    let log = rig.ask("go").await;
    assert!(matches!(&log[log.len() - 2].payload, Payload::AgentError(error) if error.kind() == "timeout:error"));
    rig.control(fascicle_actors::Control::Continue).await.unwrap();
    assert_eq!(endings(&rig.idle().await), [Kind::PathwayError, Kind::PathwayComplete]);
}
