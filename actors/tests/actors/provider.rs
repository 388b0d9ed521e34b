use fascicle_actors::engine::scripted::{Scripted, calls, fails, hangs, says, thinks};
use fascicle_actors::engine::{EngineError, Event, Message, Opaque, Price, Secret, Usage};
use fascicle_actors::{ContextMessage, Control, Halt, Hooks, Invocation, Options, async_trait};
use fascicle_wire::Kind;
use fascicle_wire::api::SendMessage;
use fascicle_wire::payload::{Attachment, AttachmentKind};
use serde_json::json;

use crate::rig::{Rig, agent, echo, endings, payloads, texts};

const PRICE: Price = Price { input: 1.0, output: 4.0, cached: Some(0.1), cache_write: None };

fn usage(input: u64, cached: u64, output: u64) -> Usage {
    Usage { input, cached, output, ..Usage::default() }
}

#[tokio::test]
async fn a_failure_and_a_cut_stream_are_retried_and_the_lost_text_is_discarded() {
    let model = Scripted::new([fails(503), thinks("hm").says("lost").then_fails(EngineError::cut()), says("whole")]);
    let rig = Rig::new(agent(&model)).await;
    let log = rig.ask("go").await;
    let retries = payloads!(log, EngineRetry);
    let told: Vec<_> =
        retries.iter().map(|retry| (retry.attempt, retry.status, retry.discards.as_ref().unwrap().len())).collect();
    assert_eq!(told, [(1, Some(503), 0), (2, None, 2)]);
    let complete = &payloads!(log, PathwayComplete)[0];
    assert_eq!((complete.billing.as_ref().unwrap().calls, complete.messages.as_ref().unwrap().len()), (3, 2));
    rig.ask("more").await;
    assert_eq!(texts(&model.requests()[3]), ["go", "whole", "more"]);
}

#[tokio::test]
async fn the_last_attempt_or_a_bad_request_is_an_engine_error_and_the_next_message_works() {
    for (status, attempts) in [(500, 4), (400, 1), (402, 1)] {
        let model = Scripted::new(vec![fails(status); attempts]);
        let rig = Rig::new(agent(&model)).await;
        let log = rig.ask("go").await;
        assert_eq!((model.requests().len(), payloads!(log, AgentError)[0].kind()), (attempts, "engine:error"));
        assert_eq!(endings(&rig.ask("more").await), [Kind::PathwayError, Kind::PathwayComplete]);
    }
}

#[tokio::test]
async fn opaque_blocks_come_back_unchanged_after_a_restart() {
    let opaque =
        Opaque { provider: "p".into(), model: "m".into(), blocks: vec![json!({ "z": 1, "signature": "é\n" })] };
    let model = Scripted::new([thinks("hm").says("yes").opaque(opaque.clone())]);
    let rig = Rig::new(agent(&model)).await;
    rig.ask("go").await;
    rig.restart().await.ask("more").await;
    let Message::Assistant(answer) = &*model.requests()[1].messages[1] else { panic!() };
    assert_eq!((answer.opaque.as_ref(), &*answer.thinking), (Some(&opaque), "hm"));
}

#[tokio::test]
async fn bills_are_priced_by_class_and_summed_over_restarts_and_resets() {
    let replies = [calls(["a"]).usage(usage(10, 0, 1)).usage(usage(100, 0, 10)), says("a").usage(usage(10, 1000, 10))];
    let model = Scripted::new(replies.iter().chain(&replies).cloned()).with_price(PRICE);
    let rig = Rig::new(agent(&model).tool(echo("a"))).await;
    let total = payloads!(rig.ask("go").await, PathwayComplete)[0].billing.clone().unwrap();
    assert_eq!((total.calls, total.tokens.total, total.tokens.cached, total.cost.total), (2, 1130, Some(1000), 290e-6));
    assert_eq!((total.estimated, total.unpriced), (None, None));

    rig.control(Control::Reset).await.unwrap();
    let rig = rig.restart().await;
    rig.ask("more").await;
    let rig = rig.restart().await;
    rig.control(Control::Close).await.unwrap();
    let total = &payloads!(rig.log().await, ThreadEnd)[0].billing;
    assert_eq!((total.calls, total.cost.total), (4, 580e-6));
}

#[tokio::test]
async fn a_call_with_no_usage_or_price_is_marked() {
    let log = Rig::new(agent(&Scripted::default())).await.ask("go").await;
    let total = payloads!(log, PathwayComplete)[0].billing.clone().unwrap();
    assert_eq!((total.estimated, total.unpriced), (Some(true), Some(true)));
}

#[tokio::test]
async fn a_spent_budget_or_one_that_cannot_be_counted_stops_the_next_call() {
    let costly = || Scripted::new(vec![calls(["a"]).usage(usage(600_000, 0, 1)); 3]);
    for (model, own, asked, calls) in [
        (costly().with_price(PRICE), 1.0, None, 2),
        (costly().with_price(PRICE), 1.0, Some(0.5), 1),
        (costly(), 1.0, None, 0),
    ] {
        let mut agent = agent(&model).tool(echo("a"));
        agent.limits.cost_usd = Some(own);
        let log = Rig::new(agent).await.ask(SendMessage { max_cost_usd: asked, .."go".into() }).await;
        assert_eq!((model.requests().len(), payloads!(log, AgentError)[0].kind()), (calls, "balance:error"));
    }
}

#[tokio::test]
async fn the_time_limit_closes_the_request() {
    let model = Scripted::new([hangs()]);
    let mut agent = agent(&model);
    agent.limits.time_s = Some(0.02);
    let log = Rig::new(agent).await.ask("go").await;
    assert_eq!((payloads!(log, AgentError)[0].kind(), model.open_streams()), ("timeout:error", 0));
}

#[tokio::test]
async fn an_answer_past_the_entry_limit_is_an_error() {
    let model = Scripted::new([says(&"word ".repeat(3000))]);
    let rig = Rig::with(agent(&model), Options { entry_bytes: 10_000, ..Options::default() }).await;
    assert!(payloads!(rig.ask("go").await, AgentError)[0].message().contains("entry limit"));
}

#[tokio::test]
async fn raw_events_are_asked_for_only_when_opted_in() {
    let model = Scripted::new([says("a").event(Event::Raw("{\"n\": 1}".into()))]);
    let mut agent = agent(&model);
    assert!(!agent.options.raw_events);
    agent.options.raw_events = true;
    let log = Rig::new(agent).await.ask("go").await;
    assert!(model.requests()[0].raw_events && payloads!(log, ModelRaw)[0].event.as_str() == "{\"n\":1}");
}

struct Shaping;

#[async_trait]
impl Hooks for Shaping {
    async fn transform_context(&self, _: &Invocation, messages: &mut Vec<ContextMessage>) -> Result<(), Halt> {
        messages.drain(..messages.len() - 1);
        Ok(())
    }

    async fn last_block(&self, _: &Invocation) -> Option<String> {
        Some("<status>".into())
    }

    async fn get_api_key(&self, _: &Invocation, provider: &str) -> Result<Option<Secret>, Halt> {
        Ok(Some(Secret::new(format!("key-of-{provider}"))))
    }

    async fn before_stop(&self, invocation: &Invocation) -> Result<Option<SendMessage>, Halt> {
        Ok((invocation.messages().len() < 4).then(|| "are you sure?".into()))
    }
}

#[tokio::test]
async fn hooks_shape_each_call_and_never_the_history() {
    let model = Scripted::default();
    let rig = Rig::new(agent(&model).hooks(Shaping)).await;
    let log = rig.ask("go").await;
    let request = model.requests().pop().unwrap();
    assert_eq!((texts(&request), request.volatile_messages), (vec!["are you sure?".to_owned(), "<status>".into()], 1));
    assert_eq!(request.api_key.unwrap().expose(), "key-of-scripted");
    assert_eq!(rig.state().await.context_messages, 4);
    assert!(!serde_json::to_string(&log).unwrap().contains("key-of"));
}

struct NeverDone;

#[async_trait]
impl Hooks for NeverDone {
    async fn before_stop(&self, _: &Invocation) -> Result<Option<SendMessage>, Halt> {
        Ok(Some("go on".into()))
    }
}

#[tokio::test]
async fn a_hook_cannot_keep_the_loop_going_past_the_turn_limit() {
    let model = Scripted::default();
    let log = Rig::new(agent(&model).hooks(NeverDone)).await.ask("go").await;
    assert_eq!((model.requests().len(), endings(&log)), (100, vec![Kind::PathwayError]));
}

#[tokio::test]
async fn an_attachment_that_the_provider_refuses_does_not_fail_the_next_message() {
    let model = Scripted::new([says("a cat"), fails(400), fails(400)]);
    let rig = Rig::new(agent(&model)).await;
    for data in ["good", "junk"] {
        let image = Attachment { kind: AttachmentKind::Image, data: Some(data.into()), ..Attachment::default() };
        rig.ask(SendMessage { attachments: Some(vec![image]), .."look".into() }).await;
    }
    rig.control(Control::Continue).await.unwrap();
    rig.idle().await;
    rig.restart().await.ask("never mind").await;
    let [.., continued, next] = &model.requests()[..] else { panic!() };
    let [continued, next] = [continued, next].map(|request| serde_json::to_string(&request.messages).unwrap());
    assert!(continued.contains("junk") && next.contains("good") && next.contains("left out") && !next.contains("junk"));
}
