//! Entries and their bytes.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use fascicle::wire::{Batch, NewEntry};
use fascicle_loadtest::token;

const TOKENS: u32 = 1000;

pub fn tokens(count: u32) -> Vec<NewEntry> {
    (0..count).map(|index| token::entry(0, index)).collect()
}

pub fn encoding(criterion: &mut Criterion) {
    let entries = tokens(TOKENS);
    let batch = Batch::encode(&entries, 0).unwrap();
    let mut group = criterion.benchmark_group("encoding");
    group.throughput(Throughput::Elements(TOKENS.into()));
    group.bench_function("records", |bencher| bencher.iter(|| Batch::encode(black_box(&entries), 0).unwrap()));
    group.bench_function("json", |bencher| {
        let mut json = Vec::new();
        bencher.iter(|| {
            json.clear();
            (1..).zip(batch.iter()).for_each(|(seq, record)| record.write_json(&mut json, "thread", seq).unwrap());
            black_box(&json);
        });
    });
}

pub fn checked_access(criterion: &mut Criterion) {
    let batch = Batch::encode(&tokens(TOKENS), 0).unwrap();
    let mut group = criterion.benchmark_group("checked access");
    group.throughput(Throughput::Elements(TOKENS.into()));
    group.bench_function("in place", |bencher| {
        bencher.iter(|| batch.iter().for_each(|record| _ = black_box(record.delta().unwrap())));
    });
    group.bench_function("copied out", |bencher| {
        bencher.iter(|| batch.iter().for_each(|record| _ = black_box(record.to_entry("thread", 1).unwrap())));
    });
    group.bench_function("admitted from a producer", |bencher| {
        bencher.iter(|| Batch::admit(black_box(batch.bytes()), 1, usize::MAX).unwrap());
    });
}
