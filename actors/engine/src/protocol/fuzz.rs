//! Seeded property tests of the stream parsers.

use std::collections::HashSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::{ANTHROPIC, Body, CHAT, Call, Output, Protocol, RESPONSES};
use crate::http::Reader;
use crate::{Answer, EngineConfig, EngineError, ErrorKind, Event, Message, Provider, Request};

static SAMPLES: [(&Protocol, &str); 3] = [
    (&CHAT, include_str!("../../tests/providers/streams/chat.sse")),
    (&ANTHROPIC, include_str!("../../tests/providers/streams/anthropic.sse")),
    (&RESPONSES, include_str!("../../tests/providers/streams/responses.sse")),
];

fn read(protocol: &Protocol, bytes: &[u8], every: usize) -> (Vec<Event>, Option<ErrorKind>) {
    let mut reader = Reader::new((protocol.decoder)(), Output::new(Request::default(), "maker".into(), "m".into()));
    let fed = bytes.chunks(every).try_for_each(|chunk| reader.feed(chunk));
    let ended = fed.and_then(|()| reader.close(EngineError::cut()));
    (reader.output.events.into(), ended.err().map(|error| error.kind))
}

/// Whatever came in, the attempt has one ending, and its answer can be sent back.
fn check(protocol: &Protocol, bytes: &[u8], every: usize) {
    let (events, error) = read(protocol, bytes, every);
    let (whole_events, whole_error) = read(protocol, bytes, usize::MAX);
    assert_eq!((events.len(), error), (whole_events.len(), whole_error), "the split mattered");
    let finish = events.iter().position(|event| matches!(event, Event::Finish(_)));
    assert_eq!(finish, error.is_none().then(|| events.len() - 1));

    let mut answer = Answer::default();
    events.iter().for_each(|event| answer.push(event));
    let calls = &answer.message.calls;
    assert!(error.is_none() || calls.is_empty());
    assert_eq!(
        calls.iter().map(|call| &call.id).filter(|id| !id.is_empty()).collect::<HashSet<_>>().len(),
        calls.len()
    );
    assert!(calls.iter().all(|call| serde_json::from_str::<Value>(&call.arguments).unwrap().is_object()));

    let (request, config) =
        (Request::new([Message::Assistant(answer.message)]), EngineConfig::new(Provider::Demo, "m"));
    let mut body = Body::new(&config);
    (protocol.encode)(
        &Call { request: &request, model: "m", max_tokens: None, host: "", maker: Some("maker") },
        &mut body,
    );
    serde_json::from_slice::<Value>(&body.finish()).unwrap();
}

/// Replaces one of the values in `event`, at any depth.
fn replace(event: &mut Value, mut path: &[Index], with: Value) {
    let Some(step) = path.split_off_first() else { return *event = with };
    let mut children: Vec<_> = match event {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    if children.is_empty() {
        *event = with;
    } else {
        let child = children.swap_remove(step.index(children.len()));
        replace(child, path, with);
    }
}

fn odd_value() -> impl Strategy<Value = Value> {
    let odd = json!([null, "", "é}{", "{", 0, 1, -1, u64::MAX, 0.5, true, [], {}, [{}], "stop", "length", "message"]);
    prop::sample::select(odd.as_array().unwrap().clone())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn damaged_bytes_break_no_promise(
        sample in 0..3usize,
        damage in vec((any::<Index>(), prop::option::of(prop::sample::select(&b"\r\n\"{}:0 \xff"[..]))), 0..3),
        every in 1..300usize,
    ) {
        let (protocol, sample) = SAMPLES[sample];
        let mut bytes = sample.as_bytes().to_vec();
        for (at, byte) in damage {
            let at = at.index(bytes.len());
            match byte {
                Some(byte) => bytes[at] = byte,
                None => bytes.truncate(at + 1),
            }
        }
        check(protocol, &bytes, every);
    }

    #[test]
    fn odd_values_in_any_order_break_no_promise(
        sample in 0..3usize,
        changes in vec((any::<Index>(), vec(any::<Index>(), 2..8), odd_value()), 0..4),
        copies in vec((any::<Index>(), any::<Index>()), 0..4),
    ) {
        let (protocol, sample) = SAMPLES[sample];
        let mut events: Vec<Value> =
            sample.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect();
        for (from, to) in copies {
            *to.get_mut(&mut events) = from.get(&events).clone();
        }
        for (event, path, value) in changes {
            replace(event.get_mut(&mut events), &path, value);
        }
        let stream: String = events.iter().map(|event| format!("data: {event}\n\n")).collect();
        check(protocol, stream.as_bytes(), 64);
    }
}
