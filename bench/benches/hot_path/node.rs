//! A real node in this process, with its data on the disk that holds `target/`, and its clients on loopback.

use std::cell::LazyCell;

use criterion::{BenchmarkId, Criterion, Throughput};
use fascicle::client::{Client, SubscribeOptions, Subscription};
use fascicle::wire::Batch;
use fascicle::wire::api::CreateThread;
use fascicle::{Node, Settings};
use fascicle_loadtest::target::Fascicle;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::wire::tokens;

/// One thread, and subscribers that each have a connection.
struct Stage {
    client: Client,
    thread: String,
    subscriptions: Vec<Subscription>,
    node: Option<Node>,
    runtime: Runtime,
    _data: TempDir,
}

impl Stage {
    fn new(coalesce_ms: u32, subscribers: usize) -> Self {
        let (runtime, data) = (Runtime::new().unwrap(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let node = runtime.block_on(Node::start(Settings::local(data.path()))).unwrap();
        let target = Fascicle::at(node.access().unwrap());
        let client = runtime.block_on(target.connect()).unwrap();
        let request = CreateThread { coalesce_ms: Some(coalesce_ms), ..CreateThread::default() };
        let thread = runtime.block_on(client.create_thread(&request)).unwrap();
        let subscribe =
            async |_| target.connect().await.unwrap().subscribe(&thread, SubscribeOptions::default()).await.unwrap();
        let subscriptions = runtime.block_on(stream::iter(0..subscribers).map(subscribe).buffered(200).collect());
        Self { client, thread, subscriptions, node: Some(node), runtime, _data: data }
    }

    /// Sends the batch this many times at once, and waits until all of it is synced and every subscriber has it.
    fn append(&mut self, batch: &Batch, times: u32) {
        let appends = (0..times).map(|_| self.client.append_batch(&self.thread, batch.clone()));
        let appends = try_join_all(appends);
        self.runtime.block_on(async {
            let head = appends.await.unwrap().pop().unwrap();
            for subscription in &mut self.subscriptions {
                while subscription.cursor() < head {
                    subscription.next_update().await.unwrap().unwrap();
                }
            }
        });
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.runtime.block_on(self.node.take().unwrap().shutdown());
    }
}

/// A benchmark that the command line leaves out starts no node.
fn stage(coalesce_ms: u32, subscribers: usize) -> LazyCell<Stage, impl FnOnce() -> Stage> {
    LazyCell::new(move || Stage::new(coalesce_ms, subscribers))
}

fn batch(count: u32) -> Batch {
    Batch::encode(&tokens(count), 0).unwrap()
}

/// So many deltas at once that the window's millisecond is a small part of the time.
pub fn coalescing(criterion: &mut Criterion) {
    let (mut stage, batch) = (stage(1, 0), batch(1000));
    let mut group = criterion.benchmark_group("coalescing");
    group.throughput(Throughput::Elements(100_000)).sample_size(20);
    group.bench_function("100,000 deltas", |bencher| {
        let stage = &mut *stage;
        bencher.iter(|| stage.append(&batch, 100));
    });
}

pub fn commit(criterion: &mut Criterion) {
    let mut stage = stage(0, 0);
    let mut group = criterion.benchmark_group("commit");
    for (appends, entries) in [(1, 1), (1, 1000), (1000, 1)] {
        let batch = batch(entries);
        group.throughput(Throughput::Elements((appends * entries).into()));
        group.bench_function(format!("{appends} appends of {entries}"), |bencher| {
            let stage = &mut *stage;
            bencher.iter(|| stage.append(&batch, appends));
        });
    }
}

pub fn fan_out(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("fan-out");
    for subscribers in [1, 100, 5000] {
        let (mut stage, batch) = (stage(0, subscribers), batch(256));
        group.throughput(Throughput::Elements(subscribers as u64 * u64::from(batch.count()))).sample_size(20);
        group.bench_function(BenchmarkId::from_parameter(subscribers), |bencher| {
            let stage = &mut *stage;
            bencher.iter(|| stage.append(&batch, 1));
        });
    }
}

pub fn append_to_subscriber(criterion: &mut Criterion) {
    let (mut stage, batch) = (stage(0, 1), batch(1));
    criterion.bench_function("append to subscriber", |bencher| {
        let stage = &mut *stage;
        bencher.iter(|| stage.append(&batch, 1));
    });
}
