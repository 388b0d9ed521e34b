//! Coalescing, bounds, and a thread's life.

use std::time::Duration;

use fascicle_actors::engine::scripted::{Scripted, hangs, says};
use fascicle_actors::{Control, Journal, Options};
use fascicle_wire::api::CreateThread;
use fascicle_wire::journal::RequestId;
use fascicle_wire::payload::{Custom, EndReason};
use fascicle_wire::{Batch, Code, Fault, Kind, NewEntry, Payload};
use futures_util::FutureExt;
use futures_util::future::join_all;

use crate::rig::{Rig, THREAD, agent, endings, key, payloads, soon, texts, types, until};

async fn stream(coalesce_ms: u32, options: Options) -> Rig {
    let rig = Rig::with(agent(&Scripted::default()), options).await;
    rig.create("stream", CreateThread { coalesce_ms: Some(coalesce_ms), ..CreateThread::default() }).await;
    rig
}

fn delta(id: &str, text: &str) -> NewEntry {
    NewEntry::new(Payload::MessageDelta(text.into())).with_id(id)
}

fn custom() -> NewEntry {
    Payload::Custom(Custom::default()).into()
}

/// Posts at once; the future only waits for the answer.
fn append(rig: &Rig, entries: &[NewEntry], id: Option<RequestId>) -> impl Future<Output = Result<u64, Fault>> + use<> {
    let (sender, answer) = tokio::sync::oneshot::channel();
    rig.actors.append("stream", Batch::encode(entries, 1).unwrap(), id, |seq| drop(sender.send(seq)));
    soon(answer).map(Result::unwrap)
}

#[tokio::test]
async fn only_adjacent_deltas_of_one_type_and_id_merge_and_each_append_gets_the_seq_that_it_joined() {
    let rig = stream(10_000, Options::default()).await;
    // After silence a delta leaves at once, however long the window.
    assert_eq!(append(&rig, &[delta("a", "1")], None).await, Ok(2));
    let thinking = NewEntry::new(Payload::ThinkingDelta("t".into())).with_id("b");
    let entries = [delta("a", "2"), delta("a", "3"), delta("b", "4"), thinking, custom()];
    let seqs = join_all(entries.map(|entry| append(&rig, &[entry], None))).await;
    assert_eq!(seqs, [3, 3, 4, 5, 6].map(Ok));
    let merged: Vec<_> =
        payloads!(rig.log_of("stream").await, MessageDelta).into_iter().map(|delta| delta.content).collect();
    assert_eq!(merged, ["1", "23", "4"]);
}

#[tokio::test]
async fn a_held_delta_leaves_when_its_window_ends_and_a_repeat_of_it_adds_nothing() {
    let rig = stream(20, Options::default()).await;
    let from = |id| Some(RequestId::Producer { producer: 7, id, follows: id - 1, floor: 0 });
    let sent = [(1, "a"), (2, "b"), (3, "c"), (2, "b"), (4, "d")]
        .map(|(id, text)| append(&rig, &[delta("m", text)], from(id)));
    let seqs = join_all(sent).await;
    assert_eq!(seqs[1], seqs[3]);
    let rig = rig.restart().await;
    assert_eq!(append(&rig, &[delta("m", "c")], from(3)).await, seqs[2]);
    let joined: String =
        payloads!(rig.log_of("stream").await, MessageDelta).into_iter().map(|delta| delta.content).collect();
    assert_eq!(joined, "abcd");
}

#[tokio::test]
async fn a_models_deltas_merge_unless_the_window_is_zero() {
    let words = "word ".repeat(2000);
    let rig = Rig::new(agent(&Scripted::new([says(&words), says(&words)]))).await;
    assert!(payloads!(rig.ask("go").await, MessageDelta).len() < 200);
    rig.create("exact", CreateThread { agent: Some("helper".into()), coalesce_ms: Some(0), ..CreateThread::default() })
        .await;
    for control in [Control::Send("go".into()), Control::WaitIdle] {
        soon(rig.actors.control("exact", control, None)).await.unwrap();
    }
    assert_eq!(payloads!(rig.log_of("exact").await, MessageDelta).len(), 2000);
}

#[tokio::test]
async fn a_full_mailbox_refuses_at_once_and_takes_more_when_it_has_drained() {
    let rig = stream(1, Options { mailbox_bytes: 4096, ..Options::default() }).await;
    let answers = join_all([(); 100].map(|()| append(&rig, &[custom()], None))).await;
    let taken = answers.iter().take_while(|answer| answer.is_ok()).count();
    assert!(
        (1..10).contains(&taken)
            && answers[taken..].iter().all(|answer| answer.as_ref().unwrap_err().code == Code::Busy)
    );
    assert_eq!(append(&rig, &[custom()], None).await, Ok(taken as u64 + 2));
}

#[tokio::test]
async fn a_model_is_read_no_faster_than_the_log_commits() {
    let model = Scripted::new([says(&format!("{} ", "x".repeat(1000)).repeat(2000))]);
    let rig = Rig::with(agent(&model), Options { in_flight_bytes: 10_000, ..Options::default() }).await;
    rig.journal.stall_at(7);
    rig.send("go").await;
    soon(rig.journal.stalled()).await;
    for _ in 0..1000 {
        tokio::task::yield_now().await;
    }
    assert_eq!(model.open_streams(), 1);
    rig.journal.go_on();
    assert_eq!(endings(&rig.idle().await), [Kind::PathwayComplete]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_idle_thread_stops_and_wakes_with_its_conversation() {
    let model = Scripted::default();
    let rig = Rig::with(agent(&model), Options { idle_after: Duration::ZERO, ..Options::default() }).await;
    for round in 0..30 {
        rig.ask("go").await;
        if round % 2 == 0 {
            until(async || rig.actors.awake_threads() == 0).await;
        }
    }
    assert_eq!(texts(&model.requests()[29]).len(), 59);
    assert_eq!(soon(rig.actors.control("nobody", Control::State, None)).await.unwrap_err().code, Code::NotFound);
    until(async || rig.actors.awake_threads() == 0).await;
}

#[tokio::test]
async fn closing_ends_every_invocation_and_then_the_thread() {
    let rig = Rig::new(agent(&Scripted::new([hangs()]))).await;
    rig.send("go").await;
    rig.send("queued").await;
    let (first, second) = tokio::join!(rig.control(Control::Close), rig.control(Control::Close));
    assert_eq!(first, second);
    let log = rig.idle().await;
    assert_eq!((endings(&log), first.unwrap().seq()), (vec![Kind::PathwayAbort; 2], log.len() as u64));
    assert!(types(&log).ends_with("pathway:abort thread:end") && !rig.is_noted_busy().await);

    let rig = rig.restart().await;
    assert_eq!(rig.control(Control::Send("late".into())).await.unwrap_err().code, Code::Conflict);
    assert!(rig.state().await.closed);
    rig.control(Control::Delete).await.unwrap();
    assert_eq!(rig.control(Control::State).await.unwrap_err().code, Code::Gone);
}

#[tokio::test]
async fn deleting_a_running_thread_closes_its_request() {
    let model = Scripted::new([says("half").then_hangs()]);
    let rig = Rig::new(agent(&model)).await;
    rig.send("go").await;
    rig.wait_for(Kind::MessageDelta).await;
    rig.control(Control::Delete).await.unwrap();
    assert_eq!((model.open_streams(), rig.journal.thread(THREAD).await.unwrap_err().code), (0, Code::Gone));
}

#[tokio::test]
async fn a_thread_with_no_agent_takes_appends_and_can_be_closed_but_takes_no_message() {
    for coalesce_ms in [0, 5] {
        let rig = stream(coalesce_ms, Options::default()).await;
        let control = async |control| soon(rig.actors.control("stream", control, None)).await;
        assert_eq!(control(Control::Send("go".into())).await.unwrap_err().code, Code::Conflict);
        for _ in 0..2 {
            assert_eq!(append(&rig, &[custom(), custom()], key("k", 1)).await, Ok(3));
        }
        assert_eq!(control(Control::State).await.unwrap().seq(), 3);
        assert_eq!(control(Control::Close).await.unwrap().seq(), 4);
        assert_eq!(append(&rig, &[custom()], None).await.unwrap_err().code, Code::Conflict);
        control(Control::Delete).await.unwrap();
    }
}

#[tokio::test]
async fn an_idle_limit_outlives_a_restart_and_a_stopped_actor() {
    let rig =
        Rig::with(agent(&Scripted::default()), Options { idle_after: Duration::ZERO, ..Options::default() }).await;
    for (id, agent) in [("talk", Some("helper".into())), ("plain", None)] {
        rig.create(id, CreateThread { agent, idle_timeout_s: Some(1), ..CreateThread::default() }).await;
    }
    let rig = rig.restart().await;
    for id in ["talk", "plain"] {
        until(async || rig.journal.thread(id).await.unwrap().closed).await;
        let log = rig.log_of(id).await;
        assert_eq!(payloads!(log, ThreadEnd)[0].reason, EndReason::Timeout);
        assert!(log[1].time.ms - log[0].time.ms >= 1000);
    }
}

#[tokio::test]
async fn a_disconnect_closes_only_an_ephemeral_thread() {
    let rig = Rig::new(agent(&Scripted::default())).await;
    rig.create(
        "brief",
        CreateThread { agent: Some("helper".into()), ephemeral: Some(true), ..CreateThread::default() },
    )
    .await;
    for id in [THREAD, "brief"] {
        soon(rig.actors.control(id, Control::Disconnect, None)).await.unwrap();
    }
    assert_eq!(types(&rig.log().await), "thread:start");
    assert_eq!(payloads!(rig.log_of("brief").await, ThreadEnd)[0].reason, EndReason::ClientDisconnect);
}
