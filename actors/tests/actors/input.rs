use std::sync::Arc;

use fascicle_actors::engine::scripted::{Scripted, calls, fails, hangs, says};
use fascicle_actors::engine::{Message, Part, ThinkingLevel};
use fascicle_actors::{ClearQueues, Control, Options};
use fascicle_wire::api::SendMessage;
use fascicle_wire::payload::{Attachment, AttachmentKind, Custom, Mode, QueueMode, ThreadSettings};
use fascicle_wire::{Code, Kind};
use futures_util::future::join_all;
use tokio::sync::Notify;

use crate::rig::{Rig, THREAD, agent, echo, endings, key, message, payloads, texts, until};

fn last_texts(model: &Scripted) -> Vec<String> {
    model.requests().iter().map(|request| texts(request).pop().unwrap()).collect()
}

#[tokio::test]
async fn steering_waits_for_the_whole_batch_and_a_follow_up_for_the_end() {
    let gate = Arc::new(Notify::new());
    let model = Scripted::new([calls(["a", "b"]).waits(&gate)]);
    let rig = Rig::new(agent(&model).tool(echo("a").sequential()).tool(echo("b"))).await;
    let invocation = rig.send("go").await;
    for (content, mode) in [("then", Mode::FollowUp), ("left", Mode::Steer), ("right", Mode::Steer)] {
        assert_eq!(rig.send(message(content, mode)).await, invocation);
    }
    gate.notify_one();
    assert_eq!(endings(&rig.idle().await), [Kind::PathwayComplete]);
    assert_eq!(texts(&model.requests()[1]), ["go", "", "a", "b", "left"]);
    assert_eq!(last_texts(&model), ["go", "left", "right", "then"]);
}

#[tokio::test]
async fn a_queue_can_give_all_its_messages_at_once_or_be_cleared() {
    let gate = Arc::new(Notify::new());
    let model = Scripted::new([says("first").waits(&gate)]);
    let rig = Rig::new(agent(&model)).await;
    let all = ThreadSettings { steering_mode: Some(QueueMode::All), ..ThreadSettings::default() };
    rig.control(Control::Settings(all)).await.unwrap();
    rig.send("go").await;
    for (content, mode) in [("left", Mode::Steer), ("never", Mode::FollowUp), ("right", Mode::Steer)] {
        rig.send(message(content, mode)).await;
    }
    rig.control(Control::ClearQueues(ClearQueues { mode: Some(Mode::FollowUp) })).await.unwrap();
    gate.notify_one();
    rig.idle().await;
    assert_eq!(texts(model.requests().last().unwrap()), ["go", "first", "left", "right"]);
}

#[tokio::test]
async fn interrupt_runs_next_and_reject_is_refused_only_while_busy() {
    let model = Scripted::new([hangs()]);
    let rig = Rig::new(agent(&model)).await;
    rig.send(message("go", Mode::Reject)).await;
    until(async || model.open_streams() == 1).await;
    rig.send("queued").await;
    assert_eq!(rig.control(Control::Send(message("no", Mode::Reject))).await.unwrap_err().code, Code::Conflict);
    rig.send(message("urgent", Mode::Interrupt)).await;
    assert_eq!(endings(&rig.idle().await), [Kind::PathwayAbort, Kind::PathwayComplete, Kind::PathwayComplete]);
    assert_eq!(last_texts(&model), ["go", "urgent", "queued"]);
}

#[tokio::test]
async fn a_repeat_returns_the_first_answer_in_flight_and_after_a_restart() {
    let rig = Rig::new(agent(&Scripted::default())).await;
    let send = async |rig: &Rig, hash| rig.actors.control(THREAD, Control::Send("go".into()), key("k", hash)).await;
    let (first, repeat) = tokio::join!(send(&rig, 1), send(&rig, 1));
    assert_eq!(first, repeat);
    rig.idle().await;
    let rig = rig.restart().await;
    assert_eq!(send(&rig, 1).await, first);
    assert_eq!(send(&rig, 2).await.unwrap_err().code, Code::Conflict);
    assert_eq!(endings(&rig.idle().await).len(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn messages_that_race_with_endings_are_all_answered_one_run_at_a_time() {
    let rig = Rig::new(agent(&Scripted::default())).await;
    let sender = async |mode| {
        for index in 0..60 {
            rig.send(message(&format!("{mode:?} {index}"), mode)).await;
        }
    };
    join_all([Mode::Queue, Mode::Steer, Mode::FollowUp].map(sender)).await;
    let log = rig.idle().await;
    assert_eq!(payloads!(log, UserMessage).len(), 180);
    let edges: Vec<_> =
        log.iter().map(|entry| entry.kind()).filter(|kind| kind.is_ending() || *kind == Kind::PathwayStart).collect();
    assert!(edges.chunks(2).all(|run| run[0] == Kind::PathwayStart && run[1].is_ending()));
}

#[tokio::test]
async fn steering_outlives_the_error_of_the_run_that_it_was_to_join() {
    let gate = Arc::new(Notify::new());
    let model =
        Scripted::new([says("").waits(&gate).then_fails(fascicle_actors::engine::EngineError::http(400, "no"))]);
    let rig = Rig::new(agent(&model)).await;
    rig.send("go").await;
    rig.send(message("left", Mode::Steer)).await;
    gate.notify_one();
    assert_eq!(endings(&rig.idle().await), [Kind::PathwayError, Kind::PathwayComplete]);
    assert_eq!(last_texts(&model), ["go", "left"]);
}

#[tokio::test]
async fn a_held_thread_starts_nothing_even_across_a_restart() {
    let model = Scripted::default();
    let rig = Rig::new(agent(&model)).await;
    rig.control(Control::Hold).await.unwrap();
    rig.send(message("wait", Mode::Steer)).await;
    let rig = rig.restart().await;
    let state = rig.state().await;
    assert_eq!((state.settings.held, state.queued.len(), state.invocation_id), (Some(true), 1, None));
    rig.control(Control::Release).await.unwrap();
    assert_eq!(endings(&rig.idle().await), [Kind::PathwayComplete]);
}

#[tokio::test]
async fn continue_needs_something_for_the_model_to_answer() {
    let model = Scripted::new([fails(400)]);
    let rig = Rig::new(agent(&model)).await;
    assert!(rig.control(Control::Continue).await.unwrap_err().message.contains("empty"));
    rig.ask("go").await;
    assert!(rig.state().await.error_message.is_some());
    rig.control(Control::Continue).await.unwrap();
    rig.idle().await;
    assert_eq!(rig.state().await.error_message, None);
    assert!(rig.control(Control::Continue).await.unwrap_err().message.contains("last word"));

    rig.control(Control::Enqueue(message("then", Mode::FollowUp))).await.unwrap();
    rig.control(Control::Enqueue(message("left", Mode::Steer))).await.unwrap();
    rig.control(Control::Continue).await.unwrap();
    rig.idle().await;
    assert_eq!(last_texts(&model), ["go", "go", "left", "then"]);
}

#[tokio::test]
async fn reset_and_settings_are_refused_during_a_run_and_outlive_a_restart() {
    let model = Scripted::new([hangs()]);
    let rig = Rig::new(agent(&model).tool(echo("a")).tool(echo("b"))).await;
    let settings = ThreadSettings {
        system_prompt: Some("Be brief.".into()),
        model: Some("other".into()),
        thinking_level: Some("high".into()),
        tools: Some(vec!["b".into()]),
        ..ThreadSettings::default()
    };
    let changes = [Control::Settings(settings), Control::Reset];
    rig.send("forgotten").await;
    for change in changes.clone() {
        assert_eq!(rig.control(change).await.unwrap_err().code, Code::Conflict);
    }
    rig.cancel().await;
    for change in changes {
        rig.control(change).await.unwrap();
    }
    let wrong = ThreadSettings { thinking_level: Some("max".into()), ..ThreadSettings::default() };
    assert!(rig.control(Control::Settings(wrong)).await.unwrap_err().message.contains("xhigh"));

    rig.restart().await.ask("fresh").await;
    let request = model.requests().pop().unwrap();
    assert_eq!(
        (&*request.system, request.model.as_deref(), request.thinking),
        ("Be brief.", Some("other"), ThinkingLevel::High)
    );
    assert_eq!((texts(&request), request.tools.len()), (vec!["fresh".to_owned()], 1));
}

#[tokio::test]
async fn attachments_reach_the_model_and_a_custom_message_does_not() {
    let model = Scripted::default();
    let rig = Rig::new(agent(&model)).await;
    let note =
        SendMessage { custom: Some(Custom { name: "note".into(), ..Custom::default() }), ..message("", Mode::Steer) };
    rig.control(Control::Enqueue(note)).await.unwrap();
    let image = Attachment { kind: AttachmentKind::Image, data: Some("AAAA".into()), ..Attachment::default() };
    rig.ask(SendMessage { attachments: Some(vec![image]), .."look".into() }).await;
    let [only] = &model.requests()[0].messages[..] else { panic!() };
    assert!(matches!(&**only, Message::User { content } if matches!(content[..], [Part::Text { .. }, Part::Image(_)])));
    assert_eq!(rig.state().await.context_messages, 3);
}

#[tokio::test]
async fn a_bad_message_or_a_full_queue_is_refused_and_stores_nothing() {
    let options = Options { queued_inputs: 2, entry_bytes: 10_000, ..Options::default() };
    let rig = Rig::with(agent(&Scripted::default()), options).await;
    let refusal = async |message| rig.control(Control::Send(message)).await.unwrap_err().code;
    let attached = |data: Option<&str>| {
        let image = Attachment { kind: AttachmentKind::Image, data: data.map(Into::into), ..Attachment::default() };
        SendMessage { attachments: Some(vec![image]), .."look".into() }
    };
    for bad in [" \n".into(), attached(None), attached(Some("data:image/png;base64,AAAA"))] {
        assert_eq!(refusal(bad).await, Code::BadRequest);
    }
    assert_eq!(refusal("x".repeat(10_000).into()).await, Code::TooLarge);
    assert_eq!(rig.log().await.len(), 1);

    rig.control(Control::Hold).await.unwrap();
    rig.send("one").await;
    rig.send("two").await;
    assert_eq!(refusal("three".into()).await, Code::Busy);
}
