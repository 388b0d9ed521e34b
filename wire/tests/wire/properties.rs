use bytes::Bytes;
use fascicle_wire::frame::{Decoder, PREAMBLE, ToClient, ToNode};
use fascicle_wire::payload::{Custom, ToolCall};
use fascicle_wire::{Batch, Entry, Filter, Json, NewEntry, Payload, Run};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::Value;

use crate::frames::every_frame;
use crate::samples;

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        "(?s).{0,12}".prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((".{0,4}", inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

fn entry() -> impl Strategy<Value = NewEntry> {
    let json = || value().prop_map(|value| Json::parse(&format!("{value:#}")).unwrap());
    let payload = prop_oneof![
        select(samples().map(|entry| entry.payload).collect::<Vec<_>>()),
        "(?s).{0,40}".prop_map(|text| Payload::MessageDelta(text.into())),
        // Across the sizes at which a record's length needs another byte.
        prop_oneof![90..130_usize, 16_340..16_390_usize].prop_map(|size| Payload::Thinking("x".repeat(size).into())),
        json().prop_map(|data| Payload::Custom(Custom { data, ..Custom::default() })),
        (".{0,9}", json()).prop_map(|(tool, arguments)| Payload::ToolCall(ToolCall {
            tool,
            arguments,
            ..ToolCall::default()
        })),
    ];
    (payload, prop::option::of(".{1,9}"), prop::option::of("[ab]")).prop_map(|(payload, id, invocation_id)| NewEntry {
        id,
        invocation_id,
        ..NewEntry::new(payload)
    })
}

fn as_value(entry: &Entry) -> Value {
    serde_json::from_str(&serde_json::to_string(entry).unwrap()).unwrap()
}

fn damaged(mut bytes: Vec<u8>, flips: Vec<(Index, u8)>) -> Vec<u8> {
    for (at, byte) in flips {
        *at.get_mut(&mut bytes) = byte;
    }
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn entries_survive_rkyv_and_json(entries in prop::collection::vec(entry(), 0..6), ms in 0..1_u64 << 48) {
        let batch = Batch::parse(Batch::encode(&entries, ms).unwrap().bytes().clone()).unwrap();
        prop_assert_eq!(batch.count() as usize, entries.len());
        for (record, entry) in batch.iter().zip(&entries) {
            prop_assert_eq!((record.ms(), &record.to_new_entry().unwrap()), (ms, entry));
            let mut json = Vec::new();
            record.write_json(&mut json, "t", 3).unwrap();
            let by_serde = fascicle_wire::json::to_line(&record.to_entry("t", 3).unwrap()).unwrap();
            prop_assert_eq!(str::from_utf8(&json).unwrap(), by_serde);
            prop_assert_eq!(as_value(&serde_json::from_slice(&json).unwrap()), as_value(&record.to_entry("t", 3).unwrap()));
        }
    }

    #[test]
    fn cutting_and_filtering_keep_each_seq(
        entries in prop::collection::vec(entry(), 1..12),
        cursor in 0..20_u64,
        without_deltas: bool,
        invocation in prop::option::of("[ab]"),
    ) {
        let run = Run { first: 5, batch: Batch::encode(&entries, 0).unwrap() };
        let expected: Vec<_> = (5..).zip(entries).filter(|(seq, entry)| {
            *seq > cursor && !(without_deltas && entry.payload.kind().is_delta()) && (invocation.is_none() || invocation == entry.invocation_id)
        }).collect();
        let runs = Filter { without_deltas, invocation, ..Filter::default() }.apply(&run.after(cursor));
        let kept: Vec<_> = runs.iter().flat_map(Run::iter).map(|(seq, record)| (seq, record.to_new_entry().unwrap())).collect();
        prop_assert_eq!(kept, expected);
    }

    #[test]
    fn a_damaged_batch_is_refused_or_renders_as_json(entries in prop::collection::vec(entry(), 1..3), flips in prop::collection::vec(any::<(Index, u8)>(), 1..4)) {
        let bytes = damaged(Batch::encode(&entries, 0).unwrap().bytes().to_vec(), flips);
        for record in Batch::admit(&bytes, 0, usize::MAX).unwrap_or_default().iter() {
            let mut json = Vec::new();
            record.write_json(&mut json, "t", 1).unwrap();
            prop_assert!(!json.contains(&b'\n') && serde_json::from_slice::<Entry>(&json).is_ok());
        }
    }

    #[test]
    fn frames_arrive_whole_however_the_stream_is_cut(size in 1..200_usize) {
        let (mut decoder, mut decoded) = (Decoder::default(), 0);
        for chunk in [PREAMBLE.to_vec(), every_frame().concat()].concat().chunks(size) {
            decoder.feed(&[Bytes::copy_from_slice(chunk)]);
            while let Some(frame) = decoder.next(1024).unwrap() {
                prop_assert!(ToNode::decode(&frame).is_ok() != ToClient::decode(&frame).is_ok());
                decoded += 1;
            }
        }
        prop_assert_eq!(decoded, every_frame().len());
    }

    #[test]
    fn a_damaged_stream_yields_no_more_than_it_holds(flips in prop::collection::vec(any::<(Index, u8)>(), 1..30)) {
        let bytes = damaged(every_frame().concat(), flips);
        let (mut decoder, mut left) = (Decoder::default(), bytes.len());
        decoder.feed(&[Bytes::from_static(&PREAMBLE), bytes.into()]);
        while let Ok(Some(frame)) = decoder.next(1024) {
            prop_assert!(ToNode::decode(&frame).is_err() || ToClient::decode(&frame).is_err());
            left = left.checked_sub(frame.into_body().len()).unwrap();
        }
    }
}
