//! Stored bytes that are wrong give an error, never a panic. Checksums catch nearly all; these go behind them.

use openraft::EntryPayload;
use openraft::testing::log_id;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::*;
use crate::MetaChange;
use crate::codec::{Put, Reader};
use crate::machine::Machine;
use crate::propose::encoding::{Encoder, claim, part};
use crate::query::Query;
use crate::raft::codec::{get_entry, put_entry};
use crate::raft::{Command, Entry, Membership, TypeConfig};
use crate::storage::Storage;
use crate::store::Received;
use crate::wal::record::{Change, Record};

pub(crate) fn mutate(random: &mut fastrand::Rng, bytes: &[u8]) -> Bytes {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..bytes.len());
        match random.u8(..4) {
            0 => bytes[at] ^= 1 << random.u8(..8),
            1 => bytes[at] = random.u8(..),
            2 => drop(bytes.splice(at..at, [0xff; 9])),
            _ => bytes.truncate(at + 1),
        }
    }
    bytes.into()
}

fn entry(index: u64, proposal: Bytes) -> Entry {
    Entry { log_id: log_id::<TypeConfig>(1, 1, index), payload: EntryPayload::Normal(Command(proposal)) }
}

/// Every kind of write.
fn proposal(thread: &str) -> Bytes {
    let spec = ThreadSpec { name: Some(thread.into()), name_is_key: true, ..Default::default() };
    let invoked = NewEntry { invocation_id: Some("i".into()), ..mark("m") };
    let mut encoder = Encoder::with_capacity(0);
    for write in [
        answering(key(thread, 1), create_with(thread, spec)),
        answering(produced(1, 0, 1), append(thread, &[delta(&"x".repeat(99)), invoked])),
        Write { fence: Some(Fence { epoch: 0, head: 3 }), ..noting(thread, Table::State, "k", Some("v")) },
        close(thread),
        create("gone"),
        delete("gone"),
    ] {
        encoder.push_write(&write);
    }
    encoder.push_meta(&[MetaChange { key: "k".into(), value: Some("v".into()), expect: Some(None) }]);
    encoder.finish(1)
}

fn queries(thread: &str) -> Vec<Query> {
    let filters = [(false, None), (true, None), (false, Some("i")), (true, Some("i"))];
    let reads = filters.map(|(without_deltas, invocation)| {
        Query::Read(Read {
            filter: Filter { without_deltas, invocation: invocation.map(Into::into), ..Filter::default() },
            ..page(thread, 0)
        })
    });
    let recalls = [key("k", 1), produced(1, 0, 1)].map(|request| Query::Recall { thread: thread.into(), request });
    let notes = Query::Notes { table: Table::State, thread: None, after: None, limit: 3 };
    reads.into_iter().chain(recalls).chain([notes, Query::Threads { after: None, limit: 3 }]).collect()
}

#[test]
fn a_changed_record_is_never_taken() {
    let mut random = fastrand::Rng::with_seed(2);
    let membership = EntryPayload::Membership(Membership::new_with_defaults(vec![[1, 2].into(), [2, 3].into()], [4]));
    let entries = [entry(5, proposal("a")), Entry { payload: membership, ..entry(6, claim()) }];
    for entry in &entries {
        let mut bytes = Vec::new();
        put_entry(&mut bytes, entry);
        let bytes = Bytes::from(bytes);
        assert_eq!(get_entry(&mut Reader(&bytes), &bytes).as_ref(), Some(entry));
        for bytes in (0..3000).map(|_| mutate(&mut random, &bytes)) {
            get_entry(&mut Reader(&bytes), &bytes);
        }
    }
    let changes = [Change::Truncate { from: 9 }, Change::Purge(entries[0].log_id), Change::Committed(None)];
    for record in entries.map(Record::Entry).into_iter().chain(changes.map(Record::Change)) {
        let mut bytes = Vec::new();
        record.put(&mut bytes, 3, 100);
        let bytes = Bytes::from(bytes);
        assert!(Record::get(&bytes, 100).is_some() && Record::get(&bytes, 101).is_none());
        for changed in (0..3000).map(|_| mutate(&mut random, &bytes)) {
            assert!(changed.starts_with(&bytes) || Record::get(&changed, 100).is_none());
        }
    }
}

#[test]
fn a_malformed_proposal_is_an_error() {
    let (disk, mut random) = (Disk::new(), fastrand::Rng::with_seed(3));
    let machine = Machine::open(0, Storage::open(&disk.options).unwrap()).unwrap();
    let mut errors = 0;
    for index in 0..4000 {
        let thread = format!("t{index}");
        let whole = proposal(&thread);
        let proposal = if index % 4 == 0 { part(index, 0, 1, &whole) } else { whole };
        errors += usize::from(machine.apply(entry(index, mutate(&mut random, &proposal))).is_err());
        if index % 1000 == 999 {
            machine.checkpoint().unwrap();
        }
        queries(&thread).iter().take(4).for_each(|query| drop(machine.query(query)));
    }
    assert!((1000..4000).contains(&errors), "{errors}");
}

#[test]
fn a_malformed_row_is_an_error() {
    let (disk, mut random) = (Disk::new(), fastrand::Rng::with_seed(4));
    let storage = Storage::open(&disk.options).unwrap();
    let machine = Machine::open(0, storage.clone()).unwrap();
    let threads: Vec<_> = (0..500).map(|n| format!("t{n}")).collect();
    for (index, thread) in threads.iter().enumerate() {
        machine.apply(entry(index as u64, proposal(thread))).unwrap();
    }
    machine.checkpoint().unwrap();
    let space = machine.space().unwrap();
    let mut rows = Vec::new();
    let view = crate::store::Rows::on(Some(space.clone()));
    let change = |key, value: Bytes| {
        rows.extend((!value.is_empty() && random.bool()).then(|| Ok((key, Some(mutate(&mut random, &value))))));
        Ok(std::ops::ControlFlow::Continue(()))
    };
    crate::store::scan(|range| view.view(range), b"B".to_vec()..b"Z".to_vec(), crate::store::Wanted::Values, change)
        .unwrap();
    space.ingest(rows.into_iter()).unwrap();

    let machine = Machine::open(0, storage).unwrap();
    let errors =
        threads.iter().flat_map(|thread| queries(thread)).filter(|query| machine.query(query).is_err()).count();
    assert!(errors > 100, "{errors}");
}

/// As from a peer or a backup, but with the checksums made to fit.
#[test]
fn a_changed_snapshot_is_refused_and_leaves_nothing() {
    let (disk, mut random) = (Disk::new(), fastrand::Rng::with_seed(5));
    let storage = Storage::open(&disk.options).unwrap();
    let mut rows = Vec::new();
    [b"A", b"B", b"C", b"D"].iter().for_each(|key| [*key, b"v"].iter().for_each(|part| rows.put_bytes(*part)));
    let sealed = |number, body: &[u8]| Ok([body, &xxh3_64_with_seed(body, number).to_le_bytes()].concat().into());
    let receive = |body: &[u8]| Received::from_chunks(&storage, 0, [sealed(0, body), sealed(1, &[])].into_iter());
    assert_eq!(receive(&rows).unwrap().position, "v");
    let refused = (0..60).filter(|_| receive(&mutate(&mut random, &rows)).is_err()).count();
    assert!(refused > 30 && storage.store.groups().is_empty(), "{refused}");
}
