use std::sync::Arc;
use std::sync::atomic::Ordering;

use fascicle_actors::engine::scripted::{Reply, Scripted, calls, fails, fails_with, says};
use fascicle_actors::engine::{EngineError, ErrorKind, Opaque, Usage};
use fascicle_wire::Kind;
use fascicle_wire::payload::{AgentError, Mode};
use tokio::sync::Notify;

use crate::invariants::is_paired;
use crate::rig::{Rig, agent, echo, endings, message, payloads, texts, until};

fn overflows() -> Reply {
    fails_with(EngineError::new(ErrorKind::ContextOverflow, "too long"))
}

/// About 400 tokens.
fn long(word: &str) -> String {
    word.repeat(1600 / word.len())
}

/// A thread whose next call finds its window of 1,000 tokens nearly full.
async fn nearly_full(next: impl IntoIterator<Item = Reply>) -> (Rig, Scripted) {
    let signed = Opaque { provider: "p".into(), model: "m".into(), blocks: vec!["signature".into()] };
    let counted = Usage { input: 900, output: 1, ..Usage::default() };
    let model = Scripted::new([calls(["a"]), says("one").usage(counted).opaque(signed)].into_iter().chain(next))
        .with_context_window(1000);
    let rig = Rig::new(agent(&model).tool(echo("a"))).await;
    rig.ask(long("old ")).await;
    (rig, model)
}

#[tokio::test]
async fn a_context_near_the_window_is_summarised_and_a_restart_rebuilds_the_same() {
    let (rig, model) = nearly_full([says("the summary"), says("two")]).await;
    let log = rig.ask("new").await;
    assert_eq!(payloads!(log, ContextCompacted)[0].summary, "the summary");
    assert_eq!(payloads!(log, AgentMessage).len(), 2);
    assert_eq!(payloads!(log, PathwayComplete)[1].billing.as_ref().unwrap().calls, 2);
    let requests = model.requests();
    assert!(requests[2].tools.is_empty() && texts(&requests[2])[0].contains("User: old old"));
    let after = texts(&requests[3]);
    assert!(after[0].ends_with("the summary") && after[1..] == ["", "a", "one", "new"] && is_paired(&requests[3]));
    assert!(!serde_json::to_string(&requests[3]).unwrap().contains("signature"));

    rig.restart().await.ask("more").await;
    assert_eq!(model.requests()[4].messages[..5], requests[3].messages);
}

#[tokio::test]
async fn a_post_during_compaction_is_answered() {
    let gate = Arc::new(Notify::new());
    let (rig, model) = nearly_full([says("summary").waits(&gate)]).await;
    rig.send("new").await;
    until(async || model.requests().len() == 3).await;
    rig.send(message("left", Mode::Steer)).await;
    rig.send("queued").await;
    gate.notify_one();
    assert_eq!(endings(&rig.idle().await), [Kind::PathwayComplete; 3]);
    assert!(texts(model.requests().last().unwrap()).ends_with(&["left".into(), "ok".into(), "queued".into()]));
}

#[tokio::test]
async fn a_kill_during_compaction_compacts_again() {
    let (rig, model) = nearly_full([says("half").then_hangs(), says("summary")]).await;
    rig.send("new").await;
    until(async || model.requests().len() == 3).await;
    let log = rig.restart().await.idle().await;
    assert_eq!((payloads!(log, ContextCompacted).len(), endings(&log)), (1, vec![Kind::PathwayComplete; 2]));
}

#[tokio::test]
async fn a_summary_that_fails_loses_nothing_and_the_call_is_still_tried() {
    let (rig, model) = nearly_full([fails(400)]).await;
    assert_eq!(endings(&rig.ask("new").await), [Kind::PathwayComplete; 2]);
    assert_eq!(texts(&model.requests()[3])[0], long("old "));
}

#[tokio::test]
async fn an_overflow_compacts_once_and_then_is_a_typed_error() {
    let model = Scripted::new([says("one"), overflows(), overflows(), says("summary"), overflows()]);
    let rig = Rig::new(agent(&model)).await;
    rig.ask(long("old ")).await;
    let log = rig.ask(long("huge ")).await;
    assert!(
        matches!(&payloads!(log, AgentError)[..], [AgentError::Engine { code: Some(code), .. }] if code == "context_overflow")
    );
    assert_eq!(model.requests().len(), 5);

    // What could not be compacted while it was the latest message can be now.
    [overflows(), says("second summary"), says("fine")].into_iter().for_each(|reply| model.push(reply));
    assert_eq!(endings(&rig.ask("small").await).last(), Some(&Kind::PathwayComplete));
    assert_eq!(texts(model.requests().last().unwrap()).len(), 2);
}

#[tokio::test]
async fn waking_reads_the_context_and_neither_deltas_nor_what_was_summarised() {
    let model = Scripted::default().with_context_window(1000);
    let rig = Rig::new(agent(&model)).await;
    for _ in 0..100 {
        rig.send("word ".repeat(80)).await;
    }
    let entries = rig.idle().await.len();
    let before = rig.state().await;
    let rig = rig.restart().await;
    assert_eq!(rig.state().await, before);
    assert_eq!(rig.journal.deltas_read.load(Ordering::Relaxed), 0);
    assert!(rig.journal.entries_read.load(Ordering::Relaxed) < entries / 8);
}
