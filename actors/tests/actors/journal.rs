//! A journal that commits on a task of its own, as a real one does, and can be stopped at any entry.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use fascicle_actors::{Done, Journal, MemoryJournal, async_trait};
use fascicle_wire::Fault;
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::{Read, RequestId, Slice, Table, Write, Written};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

pub struct TestJournal {
    pub memory: Arc<MemoryJournal>,
    queue: mpsc::UnboundedSender<(Write, Done)>,
    /// Once a thread has this many entries, the write that got it there is not answered and no other is applied.
    limit: watch::Sender<u64>,
    stalled: watch::Receiver<bool>,
    /// Each fails one fenced write.
    pub faults: Arc<Mutex<Vec<Fault>>>,
    pub has_lease: AtomicBool,
    pub writes: AtomicUsize,
    pub entries_read: AtomicUsize,
    pub deltas_read: AtomicUsize,
}

impl TestJournal {
    pub fn new(memory: Arc<MemoryJournal>) -> Arc<Self> {
        let (queue, mut writes) = mpsc::unbounded_channel::<(Write, Done)>();
        let ((limit, mut limits), (stall, stalled)) = (watch::channel(u64::MAX), watch::channel(false));
        let faults = Arc::new(Mutex::new(Vec::new()));
        let (store, failing) = (memory.clone(), faults.clone());
        tokio::spawn(async move {
            while let Some((write, done)) = writes.recv().await {
                let fault = write.fence.and_then(|_| failing.lock().pop());
                let result = match fault {
                    Some(fault) => Err(fault),
                    None => store.write(write).await,
                };
                let seq = result.as_ref().map_or(0, |written| written.seq);
                stall.send_replace(seq >= *limits.borrow());
                if limits.wait_for(|limit| seq < *limit).await.is_err() {
                    return;
                }
                stall.send_replace(false);
                done(result);
            }
        });
        let [writes, entries_read, deltas_read] = Default::default();
        Arc::new(Self {
            memory,
            queue,
            limit,
            stalled,
            faults,
            has_lease: true.into(),
            writes,
            entries_read,
            deltas_read,
        })
    }

    pub fn stall_at(&self, seq: u64) {
        self.limit.send_replace(seq);
    }

    pub async fn stalled(&self) {
        self.stalled.clone().wait_for(|stalled| *stalled).await.unwrap();
    }

    pub fn go_on(&self) {
        self.stall_at(u64::MAX);
    }
}

#[async_trait]
impl Journal for TestJournal {
    fn shard_of(&self, thread: &str) -> u16 {
        self.memory.shard_of(thread)
    }

    fn mint_id(&self, shard: Option<u16>) -> String {
        self.memory.mint_id(shard)
    }

    fn submit(&self, write: Write, done: Done) {
        self.writes.fetch_add(1, Ordering::Relaxed);
        drop(self.queue.send((write, done)));
    }

    async fn recall(&self, thread: &str, request: &RequestId) -> Result<Option<Written>, Fault> {
        self.memory.recall(thread, request).await
    }

    async fn thread(&self, id: &str) -> Result<ThreadInfo, Fault> {
        self.memory.thread(id).await
    }

    async fn read(&self, read: Read) -> Result<Slice, Fault> {
        let slice = self.memory.read(read).await?;
        for record in slice.runs.iter().flat_map(|run| run.batch.iter()) {
            self.entries_read.fetch_add(1, Ordering::Relaxed);
            self.deltas_read.fetch_add(record.is_delta().into(), Ordering::Relaxed);
        }
        Ok(slice)
    }

    async fn wait_past(&self, thread: &str, seq: u64) -> Result<(), Fault> {
        self.memory.wait_past(thread, seq).await
    }

    async fn note(&self, table: Table, thread: &str, key: &str) -> Result<Option<Bytes>, Fault> {
        self.memory.note(table, thread, key).await
    }

    async fn notes(
        &self,
        table: Table,
        thread: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<(String, Bytes)>, Fault> {
        self.memory.notes(table, thread, after, limit).await
    }

    async fn scan_notes(
        &self,
        shard: u16,
        table: Table,
        after: Option<(&str, &str)>,
        limit: usize,
    ) -> Result<Vec<(String, String, Bytes)>, Fault> {
        self.memory.scan_notes(shard, table, after, limit).await
    }

    fn lease_remaining(&self, _shard: u16) -> Option<Duration> {
        self.has_lease.load(Ordering::Relaxed).then_some(Duration::MAX)
    }
}
