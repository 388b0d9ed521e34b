use std::sync::Arc;
use std::time::Duration;

use fascicle_actors::engine::scripted::{Scripted, fails, says};
use fascicle_actors::engine::{Assistant, Message, ToolCall};
use fascicle_actors::{Agent, BoxError, ContextMessage, Control, Ending, Outcome, Sink, agent_loop, async_trait};
use fascicle_wire::payload::Custom;
use fascicle_wire::{Entry, Kind};
use futures_util::TryStreamExt;
use parking_lot::Mutex;

use crate::rig::{agent, endings, soon, texts, until};

#[tokio::test]
async fn a_prompt_gives_its_own_ending_and_typed_error() {
    let agent = Agent::new(agent(&Scripted::new([fails(401), says("hello")]))).await.unwrap();
    let (first, second) = (agent.prompt("one").await.unwrap(), agent.prompt("two").await.unwrap());
    assert_eq!(soon(second.ended()).await.unwrap().text.as_deref(), Some("hello"));
    assert!(
        matches!(soon(first.ended()).await.unwrap().ending, Ending::Error(error) if error.kind() == "engine:error")
    );
}

#[tokio::test]
async fn json_lines_cover_one_invocation_or_the_whole_stream() {
    let agent = Agent::new(agent(&Scripted::new([says("two\nlines")]))).await.unwrap();
    let mut entries = agent.subscribe().await.unwrap();
    for prompt in ["one", "two", "three"] {
        soon(agent.prompt(prompt).await.unwrap().ended()).await.unwrap();
    }
    drop(agent);
    let (mut first, mut rest) = (Vec::new(), Vec::new());
    soon(entries.write_invocation_jsonl(&mut first)).await.unwrap();
    soon(entries.write_jsonl(&mut rest)).await.unwrap();
    let parse = |lines| {
        String::from_utf8(lines)
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect::<Vec<Entry>>()
    };
    assert_eq!([first, rest].map(|lines| endings(&parse(lines)).len()), [1, 2]);
}

struct Collect(Arc<Mutex<Vec<Vec<Entry>>>>, usize);

#[async_trait]
impl Sink for Collect {
    async fn deliver(&mut self, entries: Vec<Entry>) -> Result<(), BoxError> {
        tokio::task::yield_now().await;
        self.1 = self.1.checked_sub(1).ok_or("full")?;
        self.0.lock().push(entries);
        Ok(())
    }
}

#[tokio::test]
async fn a_sink_has_every_entry_once_drained_and_its_error_is_reported() {
    let agent = Agent::new(agent(&Scripted::new([says(&"word ".repeat(500))]))).await.unwrap();
    let batches = Arc::new(Mutex::new(Vec::new()));
    let deliver = |room| agent.entries_after(0).deliver_to(Duration::from_secs(600), Collect(batches.clone(), room));
    let (good, bad) = (deliver(usize::MAX), deliver(0));
    soon(agent.prompt("go").await.unwrap().ended()).await.unwrap();
    soon(good.drained()).await.unwrap();
    assert_eq!(soon(bad.drained()).await.unwrap_err().message, "the sink: full");
    let head = agent.state().await.unwrap().seq;
    assert!(batches.lock().iter().flatten().map(|entry| entry.time.seq).eq(1..=head));
    assert!(batches.lock().iter().all(|batch| !batch.last().unwrap().kind().is_delta()));
}

fn history() -> Vec<ContextMessage> {
    let call = ToolCall::new("c", "look", "{\"at\":1}");
    let asks =
        Message::Assistant(Assistant { text: "I will look".into(), calls: vec![call.clone()], ..Assistant::default() });
    let note =
        ContextMessage::Custom(Arc::new(Custom { name: "note".into(), message: Some(true), ..Custom::default() }));
    vec![Message::user("hi").into(), note, asks.into(), Message::tool_result(&call, "nothing", true).into()]
}

#[tokio::test]
async fn imported_messages_come_back_the_same_also_through_json_and_unpaired_ones_are_refused() {
    let agent = Agent::new(agent(&Scripted::default())).await.unwrap();
    assert!(agent.import(history()[..3].to_vec()).await.unwrap_err().message.contains("lack results"));
    let forwarded = serde_json::to_string(&Control::Import(history())).unwrap();
    agent.control(serde_json::from_str(&forwarded).unwrap()).await.unwrap();
    assert_eq!(agent.messages().await.unwrap(), history());
    for control in [Control::Messages, Control::State, Control::Send("go".into()), Control::WaitIdle] {
        let outcome = agent.control(control).await.unwrap();
        assert_eq!(serde_json::from_str::<Outcome>(&serde_json::to_string(&outcome).unwrap()).unwrap(), outcome);
    }
}

#[tokio::test]
async fn the_bare_loop_continues_a_history_and_stops_when_dropped() {
    let model = Scripted::new([says("done"), says("never ends").then_hangs()]);
    let entries = agent_loop(agent(&model), history(), None).await.unwrap();
    let entries: Vec<_> = soon(entries.into_stream().try_collect()).await.unwrap();
    assert_eq!((entries[0].kind(), endings(&entries)), (Kind::PathwayStart, vec![Kind::PathwayComplete]));
    assert_eq!(texts(&model.requests()[0]), ["hi", "I will look", "nothing"]);

    let entries = agent_loop(agent(&model), Vec::new(), Some("go".into())).await.unwrap();
    until(async || model.open_streams() == 1).await;
    drop(entries);
    until(async || model.open_streams() == 0).await;
}

#[tokio::test]
async fn a_run_can_be_read_in_either_view() {
    let agent = Agent::new(agent(&Scripted::new([says("hello")]))).await.unwrap();
    let prompted = agent.prompt("hi").await.unwrap();
    let events: Vec<_> = soon(prompted.entries().agent_events().into_stream().try_collect()).await.unwrap();
    let last = serde_json::to_value(events.last()).unwrap();
    assert!(last["type"] == "agent_end" && last["messages"][1].to_string().contains("hello"), "{last}");

    let mut lines = Vec::new();
    soon(agent.entries_after(0).events().write_invocation_jsonl(&mut lines)).await.unwrap();
    assert!(String::from_utf8(lines).unwrap().contains("run.completed"));
}
