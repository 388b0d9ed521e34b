use std::collections::HashSet;

use fascicle_wire::view::events::{self, Event, EventKind};
use fascicle_wire::view::{Named, agent};
use fascicle_wire::{Entry, json};
use serde_json::{Value, json};

/// A run with a retry, a compaction, two parallel calls that finish out of order, steering and a subagent.
const RUN: &str = include_str!("run.jsonl");

fn log(lines: &str) -> Vec<Entry> {
    let place = |(line, seq): (&str, u64)| {
        let mut entry = json!({"id": "e", "time": {"ms": 5, "seq": seq}, "threadId": "t", "invocationId": "i"});
        entry.as_object_mut().unwrap().extend(serde_json::from_str::<serde_json::Map<_, _>>(line).unwrap());
        serde_json::from_str(&entry.to_string()).unwrap()
    };
    lines.trim().lines().zip(1..).map(place).collect()
}

fn agent_view(log: &[Entry]) -> Vec<agent::Placed> {
    let lookup = |seq| log.get(seq as usize - 1).cloned();
    log.iter().flat_map(|entry| agent::of(entry.clone(), Named::find(entry, lookup))).collect()
}

fn lines(values: impl IntoIterator<Item = impl serde::Serialize>) -> String {
    values.into_iter().map(|value| json::to_line(&value).unwrap() + "\n").collect()
}

#[test]
fn the_agent_view_of_a_run() {
    insta::assert_snapshot!(lines(agent_view(&log(RUN))));
}

#[test]
fn the_events_view_of_a_run() {
    insta::assert_snapshot!(lines(log(RUN).into_iter().flat_map(events::of)));
}

#[test]
fn a_commands_output_names_its_call_if_it_has_one() {
    for (call, call_id) in [(Some("a@b"), "a@b"), (None, "cmd_7-0"), (Some(&*"x".repeat(129)), "cmd_7-0")] {
        let command_id = fascicle_wire::payload::command_id("7-0", call);
        let output = json!({"type": "capsule:stdout", "payload": {"commandId": command_id, "data": "hi"}});
        let event = events::of(log(&output.to_string()).remove(0)).next().unwrap();
        let expected = json!({"call_id": call_id, "text": "hi", "command_id": command_id, "stream": "stdout"});
        assert_eq!(json!(event.data()), expected);
    }
}

#[test]
fn every_event_type_comes_from_some_entry() {
    let entries = log(RUN).into_iter().chain(log(crate::SAMPLES));
    let kinds: HashSet<_> = entries.flat_map(events::of).filter_map(|event| event.kind()).collect();
    assert_eq!(EventKind::ALL.iter().find(|kind| !kinds.contains(kind)), None);
}

#[test]
fn events_are_typed_and_a_run_has_one_terminal() {
    let events: Vec<_> = log(RUN).into_iter().flat_map(events::of).collect();
    assert_eq!(events.iter().filter(|event| event.is_terminal()).count(), 1);
    let delta = events.iter().find(|event| event.kind() == Some(EventKind::AssistantDelta)).unwrap().data().unwrap();
    assert!(matches!(delta, Event::AssistantDelta { text, .. } if text == "Look"));
    assert_eq!(delta.payload().unwrap().as_str(), r#"{"item_id":"m1","text":"Look"}"#);
}

#[test]
fn names_that_are_repeated_wrong_or_in_the_future_give_omitted_messages() {
    let log = log(r#"
        {"type":"user:message","payload":{"content":"hi"}}
        {"type":"turn:start","payload":{}}
        {"type":"model:end","payload":{"attempt":1,"stopReason":"stop","message":3}}
        {"type":"pathway:abort","payload":{"pathway":"p","invocationId":"i","messages":[1,1,2,3,0,4,5]}}
        {"type":"user:message","payload":{"content":"later"}}"#);
    let end: Value = agent_view(&log).into_iter().find(|placed| placed.seq == 4).map(|end| json!(end)).unwrap();
    let roles: Vec<_> = end["messages"].as_array().unwrap().iter().map(|message| &message["role"]).collect();
    assert_eq!(roles, ["user", "omitted", "omitted", "omitted", "omitted", "omitted", "omitted"]);
}

#[test]
fn an_invocation_that_never_started_does_not_end_in_the_agent_view() {
    assert_eq!(agent_view(&log(r#"{"type":"pathway:abort","payload":{"pathway":"p","invocationId":"i"}}"#)), []);
}
