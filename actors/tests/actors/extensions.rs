//! Extensions, approvals, other pathways and nested invocations.

use std::sync::Arc;
use std::time::Duration;

use fascicle_actors::engine::ToolSpec;
use fascicle_actors::engine::scripted::{Scripted, calls, hangs, says};
use fascicle_actors::{
    Attach, Awake, BoxError, Change, Control, Definition, Extension, Halt, Hooks, Invocation, Options, Pathway, Thread,
    Tool, ToolContext, ToolHandler, ToolOutput, async_trait,
};
use fascicle_wire::api::SendMessage;
use fascicle_wire::journal::{Note, Table};
use fascicle_wire::payload::{AgentError, Custom, InputQueued, ToolStatus};
use fascicle_wire::{Entry, Fault, Json, Kind, Payload};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::rig::{Rig, THREAD, agent, endings, payloads, texts, tool, until};

fn mark(name: &str) -> Payload {
    Payload::Custom(Custom { name: name.into(), ..Custom::default() })
}

fn marks(log: &[Entry]) -> Vec<String> {
    payloads!(log, Custom).into_iter().map(|custom| custom.name).collect()
}

/// Offers a tool that leaves something running after its invocation.
struct Daemons {
    thread: Thread,
    running: Mutex<Option<Awake>>,
}

#[async_trait]
impl Extension for Daemons {
    async fn recover(&self) -> Result<(), Fault> {
        self.thread.write(mark("lost")).await.map(drop)
    }

    async fn equip(&self, _: &Invocation, agent: &mut Definition) -> Result<(), Halt> {
        agent.tools.push(tool("spawn", |call| async move {
            let thread = call.invocation.thread();
            *thread.extension::<Daemons>().unwrap().running.lock() = Some(thread.keep_busy());
            call.invocation.write(mark("spawned")).await?;
            Ok("")
        }));
        Ok(())
    }

    async fn close(&self, _deleted: bool) {
        self.thread.write(mark("closing")).await.unwrap();
    }
}

async fn with_a_daemon() -> Rig {
    let attach: Attach = Arc::new(|thread| Arc::new(Daemons { thread: thread.clone(), running: Mutex::default() }));
    let options = Options { extensions: vec![attach], idle_after: Duration::ZERO, ..Options::default() };
    let rig = Rig::with(agent(&Scripted::new([calls(["spawn"])])), options).await;
    rig.ask("go").await;
    rig
}

#[tokio::test]
async fn an_extension_keeps_its_thread_awake_and_writes_between_invocations() {
    let rig = with_a_daemon().await;
    assert!(rig.is_noted_busy().await);
    let thread = rig.actors.wake(THREAD).await.unwrap();
    thread.write(mark("exited")).await.unwrap();
    assert!(thread.extension::<Daemons>().unwrap().running.lock().take().is_some());
    let stale = Thread::clone(&thread);
    drop(thread);
    until(async || rig.actors.awake_threads() == 0).await;
    assert!(!rig.is_noted_busy().await && stale.write(mark("stale")).await.is_err());
    rig.control(Control::Close).await.unwrap();
    assert_eq!(marks(&rig.log().await), ["spawned", "exited", "closing"]);
}

#[tokio::test]
async fn an_extension_is_told_of_a_recovery_once() {
    let rig = with_a_daemon().await.restart().await;
    until(async || !rig.is_noted_busy().await).await;
    assert_eq!(marks(&rig.restart().await.idle().await), ["spawned", "lost"]);
}

/// Waits for a note to say `yes`.
struct NeedsApproval;

#[async_trait]
impl ToolHandler for NeedsApproval {
    async fn prepare(&self, _: &Value, call: &ToolContext) -> Result<(), BoxError> {
        let thread = call.invocation.thread();
        let answer = async || thread.journal().note(Table::Escalation, thread.id(), &call.key()).await.unwrap();
        if answer().await.is_none() {
            let asked = Note { table: Table::Escalation, key: call.key(), value: Some("?".into()) };
            call.invocation.write(Change { entries: vec![mark(&call.key()).into()], notes: vec![asked] }).await?;
        }
        while answer().await.is_none_or(|answer| answer != "yes") {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    async fn run(&self, _: Value, _: ToolContext) -> Result<ToolOutput, BoxError> {
        Ok("pushed".into())
    }
}

#[tokio::test]
async fn a_call_that_waits_for_approval_is_resumed_with_its_batch() {
    let spec = ToolSpec { name: "push".into(), description: String::new(), parameters: json!({}) };
    let agent = agent(&Scripted::new([calls(["a", "push"])])).tool(crate::rig::echo("a"));
    let rig = Rig::new(agent.tool(Tool::new(spec, NeedsApproval).unwrap())).await;
    rig.send("go").await;
    let key = marks(&rig.wait_for(Kind::Custom).await).remove(0);
    let rig = rig.restart().await;
    let thread = rig.actors.wake(THREAD).await.unwrap();
    thread.write(Note { table: Table::Escalation, key, value: Some("yes".into()) }).await.unwrap();
    let log = rig.idle().await;
    assert!(payloads!(log, ToolResult).iter().all(|result| result.status == ToolStatus::Completed));
    assert_eq!(marks(&log).len(), 1);
}

/// Asks the agent loop twice, and returns the second answer.
struct Twice;

#[async_trait]
impl Pathway for Twice {
    async fn run(&self, invocation: &Invocation, input: InputQueued) -> Result<Option<Json>, Halt> {
        invocation.request(input.input.unwrap_or_default().decode::<String>()?).await?;
        Ok(Some(Json::of(&invocation.request("again").await?)?))
    }
}

fn twice() -> SendMessage {
    SendMessage { pathway: Some("api/twice".into()), input: Some(Json::of("hi").unwrap()), ..SendMessage::default() }
}

#[tokio::test]
async fn a_pathway_nests_invocations_in_the_threads_conversation_and_pays_for_them() {
    let model = Scripted::new([says("one"), says("two")]);
    let rig = Rig::new(agent(&model).pathway("api/twice", Twice)).await;
    let outer = payloads!(rig.ask(twice()).await, PathwayComplete).pop().unwrap();
    assert_eq!((outer.result.unwrap().as_str(), outer.billing.unwrap().calls), ("\"two\"", 2));
    rig.restart().await.ask("later").await;
    assert_eq!(texts(&model.requests()[2]), ["hi", "one", "again", "two", "later"]);
}

#[tokio::test]
async fn a_request_from_inside_a_tool_has_a_conversation_of_its_own() {
    let model = Scripted::new([calls(["ask"]), says("inner answer")]);
    let ask =
        tool(
            "ask",
            |call| async move { call.invocation.request("inner").await.map_err(|halt| format!("{halt:?}").into()) },
        );
    let rig = Rig::new(agent(&model).tool(ask)).await;
    rig.ask("outer").await;
    rig.restart().await.ask("later").await;
    assert_eq!(texts(&model.requests()[1]), ["inner"]);
    assert_eq!(texts(&model.requests()[3]), ["outer", "", "inner answer", "ok", "later"]);
}

#[tokio::test]
async fn a_cancel_or_a_kill_ends_a_pathway_and_what_it_nested() {
    for (is_killed, ending) in [(false, Kind::PathwayAbort), (true, Kind::PathwayError)] {
        let rig = Rig::new(agent(&Scripted::new([hangs()])).pathway("api/twice", Twice)).await;
        rig.send(twice()).await;
        rig.wait_for(Kind::ModelStart).await;
        let rig = if is_killed { rig.restart().await } else { rig };
        rig.cancel().await;
        let log = rig.ask("next").await;
        assert_eq!(endings(&log), [ending, ending, Kind::PathwayComplete]);
        assert!(payloads!(log, PathwayError).iter().all(|ending| ending.error.contains("cannot be resumed")));
    }
}

struct Doorman;

#[async_trait]
impl Hooks for Doorman {
    async fn before_invocation(&self, invocation: &Invocation, input: &InputQueued) -> Result<(), Halt> {
        let pathway = invocation.pathway().to_owned();
        match &*input.content {
            "rude" => Err(AgentError::MiddlewareRejected { message: "no".into(), pathway, middleware: None }.into()),
            _ => Ok(()),
        }
    }
}

#[tokio::test]
async fn a_rejected_message_or_an_unknown_pathway_never_reaches_the_model() {
    let model = Scripted::default();
    let rig = Rig::new(agent(&model).hooks(Doorman)).await;
    rig.ask("rude").await;
    rig.ask(twice()).await;
    let kinds: Vec<_> = payloads!(rig.ask("polite").await, AgentError).iter().map(AgentError::kind).collect();
    assert_eq!(kinds, ["middleware:rejected", "pathway:not-found"]);
    assert_eq!(texts(&model.requests()[0]), ["polite"]);
}
