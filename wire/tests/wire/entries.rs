use std::collections::BTreeSet;

use fascicle_wire::payload::{AgentError, Billing, Cost};
use fascicle_wire::{Batch, Code, Entry, Json, Kind, NewEntry, Payload, PayloadRef, json};
use serde_json::{Value, json};

use crate::{SAMPLES, hex, samples};

fn encode(entry: &NewEntry) -> Batch {
    Batch::encode([entry], 1_700_000_000_000).unwrap()
}

fn rendered(entry: &NewEntry) -> String {
    let mut out = Vec::new();
    encode(entry).iter().next().unwrap().write_json(&mut out, "t", 7).unwrap();
    String::from_utf8(out).unwrap()
}

fn refusal(json: &str) -> String {
    serde_json::from_str::<NewEntry>(json).unwrap_err().to_string()
}

fn custom(data: &str) -> String {
    format!(r#"{{"type":"custom","payload":{{"name":"n","data":{data}}}}}"#)
}

#[test]
fn the_samples_cover_every_type_and_error_kind() {
    assert_eq!(
        samples().map(|entry| entry.payload.kind()).collect::<BTreeSet<_>>(),
        Kind::ALL.iter().copied().collect()
    );
    let kinds = samples()
        .filter_map(|entry| if let Payload::AgentError(error) = entry.payload { Some(error.kind()) } else { None });
    assert_eq!(kinds.collect::<Vec<_>>(), AgentError::KINDS);
}

#[test]
fn json_comes_back_from_rkyv_unchanged() {
    for (line, entry) in SAMPLES.lines().zip(samples()) {
        let mut expected = json!({"id": "seq-7", "time": {"ms": 1_700_000_000_000_u64, "seq": 7}, "threadId": "t"});
        expected.as_object_mut().unwrap().extend(serde_json::from_str::<serde_json::Map<_, _>>(line).unwrap());
        let json = rendered(&entry);
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), expected);

        let batch = encode(&entry);
        let record = batch.iter().next().unwrap();
        assert_eq!(serde_json::from_str::<Entry>(&json).unwrap(), record.to_entry("t", 7).unwrap());
        assert_eq!(record.verify(), Ok(entry.payload.kind()));
    }
}

/// These bytes are on users' disks. A line may be added to the snapshot, and never changed.
#[test]
fn golden_bytes() {
    let lines: Vec<_> =
        samples().map(|entry| format!("{} {}", entry.payload.kind().name(), hex(encode(&entry).bytes()))).collect();
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn a_token_takes_forty_bytes_and_is_read_in_place() {
    let batch = encode(&NewEntry::new(Payload::MessageDelta("twenty bytes of text".into())).with_id("m1"));
    assert_eq!(batch.bytes().len(), 40);
    let record = batch.iter().next().unwrap();
    assert_eq!(record.delta(), Ok(Some("twenty bytes of text")));
    assert!(matches!(record.payload(), Ok(PayloadRef::MessageDelta(text)) if text.content == "twenty bytes of text"));
}

#[test]
fn free_form_json_keeps_its_numbers_and_order_but_not_its_line_ends() {
    let entry = serde_json::from_str(&custom(
        "{\"z\": 1e400,\r\n \"a\": \" x\\\" \\\\\", \"n\": 123456789012345678901234567890}",
    ))
    .unwrap();
    assert!(rendered(&entry).contains(r#"{"z":1e400,"a":" x\" \\","n":123456789012345678901234567890}"#));
}

#[test]
fn a_line_holds_nothing_that_a_line_reader_or_terminal_acts_on() {
    let text = "a\n\r\u{1b}\u{7f}\u{85}\u{9b}\u{2028}\u{2029}é";
    let escaped = r#""a\n\r\u001b\u007f\u0085\u009b\u2028\u2029é""#;
    assert!(rendered(&NewEntry::new(Payload::MessageDelta(text.into()))).contains(escaped));
    assert_eq!(json::to_line(&Json::of(text).unwrap()).unwrap(), escaped);
}

#[test]
fn json_may_nest_128_levels_and_no_more() {
    let nested = |depth| custom(&("[".repeat(depth) + &"]".repeat(depth)));
    assert!(serde_json::from_str::<NewEntry>(&nested(128)).is_ok());
    assert!(refusal(&nested(129)).contains("deeper than 128"));
    assert!(refusal(&nested(100_000)).contains("deeper than 128"));
}

#[test]
fn bad_json_is_refused_with_its_cause() {
    assert!(refusal(r#"{"type":"no:such","payload":{}}"#).contains(r#"unknown entry type "no:such""#));
    assert!(refusal(r#"{"type":"user:message","payload":{}}"#).contains("user:message: missing field `content`"));
    assert!(refusal(r#"{"type":"user:message","payload":{"content":"","extra":1}}"#).contains("unknown field `extra`"));
    assert!(
        refusal(r#"{"type":"axon:agent:error","payload":{"kind":"odd","message":""}}"#)
            .contains("unknown variant `odd`")
    );
}

#[test]
fn admitting_sets_the_time_and_refuses_what_json_could_not_say() {
    let admit = |bytes: &[u8]| Batch::admit(bytes, 42, 1024);
    let good = encode(&serde_json::from_str(&custom(r#""abcdefghi""#)).unwrap());
    assert_eq!(admit(good.bytes()).unwrap().iter().map(|record| record.ms()).collect::<Vec<_>>(), [42]);

    let at = good.bytes().windows(11).position(|window| window == br#""abcdefghi""#).unwrap();
    for forged in [br#"1,"x":"bcd""#, b"[1,\n222222]"] {
        let mut bytes = good.bytes().to_vec();
        bytes[at..at + 11].copy_from_slice(forged);
        assert_eq!(admit(&bytes).unwrap_err().code, Code::BadRequest);
    }

    let billing = Billing { cost: Cost { total: f64::NAN, ..Cost::default() }, ..Billing::default() };
    let not_a_number = NewEntry { billing: Some(billing.into()), ..NewEntry::new(Payload::MessageDelta("x".into())) };
    assert!(admit(encode(&not_a_number).bytes()).is_err());
    assert!(
        admit(encode(&samples().next().unwrap()).bytes())
            .unwrap_err()
            .message
            .contains("only the node writes thread:start")
    );
    assert!(admit(&[good.bytes(), &good.bytes()[..9]].concat()).unwrap_err().message.contains("entry 1 is malformed"));
    assert!(admit(&[]).unwrap_err().message.contains("at least one"));
    assert_eq!(Batch::admit(good.bytes(), 0, good.bytes().len() - 1).unwrap_err().code, Code::TooLarge);
}

#[test]
fn an_id_may_have_255_bytes() {
    let with_id =
        |bytes| Batch::encode([&NewEntry::new(Payload::MessageDelta("x".into())).with_id("i".repeat(bytes))], 0);
    assert_eq!(with_id(255).unwrap().iter().next().unwrap().id_bytes().len(), 255);
    assert_eq!(with_id(256).unwrap_err().message, "entry 0: id is longer than 255 bytes");
}
