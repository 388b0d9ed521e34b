//! A journal that lasts as long as its process.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::{Action, Read, RequestId, Slice, Table, Write, Written};
use fascicle_wire::{Code, Fault, Run};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::journal::{Done, Journal, now_ms};
use crate::random_id;
use crate::thread::RequestKey;

/// One shard, in memory. A write commits before `submit` returns.
#[derive(Default)]
pub struct MemoryJournal(Mutex<Store>);

#[derive(Default)]
struct Store {
    epoch: u64,
    /// A deleted thread leaves its id behind.
    threads: HashMap<String, Option<Stored>>,
    notes: BTreeMap<(Table, String, String), Bytes>,
}

struct Stored {
    info: ThreadInfo,
    runs: Vec<Run>,
    receipts: HashMap<RequestKey, (RequestId, Written)>,
    changed: watch::Sender<()>,
}

impl MemoryJournal {
    /// Starts a new epoch, which fences off the actors of the one before.
    pub fn claim(&self) -> u64 {
        let mut store = self.0.lock();
        store.epoch += 1;
        store.epoch
    }
}

impl Store {
    fn thread(&mut self, id: &str) -> Result<&mut Stored, Fault> {
        match self.threads.get_mut(id) {
            Some(Some(stored)) => Ok(stored),
            Some(None) => Err(Fault::new(Code::Gone, format_args!("thread {id} was deleted"))),
            None => Err(Fault::new(Code::NotFound, format_args!("there is no thread {id}"))),
        }
    }

    fn apply(&mut self, write: Write) -> Result<Written, Fault> {
        let Write { thread: id, action, batch, fence, receipts, notes } = write;
        if fence.is_some_and(|fence| fence.epoch != self.epoch) {
            return Err(Fault::new(Code::NotOwner, "the shard has a newer owner"));
        }
        if let Action::Create(spec) = &action {
            let has_the_name = |stored: &&Stored| (&stored.info.agent, &stored.info.name) == (&spec.agent, &spec.name);
            if spec.name_is_key
                && let Some(named) = self.threads.values().flatten().find(has_the_name)
            {
                return Ok(Written { seq: named.info.seq, existing: Some(named.info.id.clone()), repeated: None });
            }
            if self.threads.contains_key(&id) {
                return Err(Fault::new(Code::Conflict, format_args!("the id {id} is taken")));
            }
            let info = ThreadInfo {
                id: id.clone(),
                agent: spec.agent.clone(),
                name: spec.name.clone(),
                group: spec.group.clone(),
                coalesce_ms: spec.coalesce_ms,
                created_ms: now_ms(),
                ..ThreadInfo::default()
            };
            let stored = Stored { info, runs: Vec::new(), receipts: HashMap::new(), changed: watch::Sender::new(()) };
            self.threads.insert(id.clone(), Some(stored));
        }
        let stored = self.thread(&id)?;
        let head = stored.info.seq;
        if let (None, [receipt]) = (fence, &receipts[..])
            && let Some(earlier) = stored.recall(&receipt.request)?
        {
            return Ok(earlier);
        }
        if fence.is_some_and(|fence| fence.head != head) {
            return Err(Fault::new(Code::Conflict, "the thread has entries that the writer does not know"));
        }
        if action == Action::Delete {
            self.notes.retain(|(_, thread, _), _| *thread != id);
            self.threads.insert(id, None);
            return Ok(Written { seq: head, ..Written::default() });
        }
        if stored.info.closed {
            return Err(Fault::new(Code::Conflict, format_args!("thread {id} is closed")));
        }
        for receipt in receipts {
            let answer =
                Written { seq: head + u64::from(receipt.entries), existing: None, repeated: Some(receipt.answer) };
            stored.receipts.insert(RequestKey::of(&receipt.request), (receipt.request, answer));
        }
        let seq = head + u64::from(batch.count());
        if !batch.is_empty() {
            stored.runs.push(Run { first: head + 1, batch });
            (stored.info.seq, stored.info.updated_ms) = (seq, now_ms());
        }
        stored.info.closed = action == Action::Close;
        stored.changed.send_replace(());
        for note in notes {
            let key = (note.table, id.clone(), note.key);
            match note.value {
                Some(value) => self.notes.insert(key, value),
                None => self.notes.remove(&key),
            };
        }
        Ok(Written { seq, ..Written::default() })
    }

    /// The notes of `table` that follow `(thread, key)`, or that start at `thread`.
    fn notes(&self, table: Table, thread: &str, key: Option<&str>) -> impl Iterator<Item = (String, String, Bytes)> {
        let start = (table, thread.to_owned(), key.map(|key| format!("{key}\0")).unwrap_or_default());
        let notes = self.notes.range(start..).take_while(move |((found, ..), _)| *found == table);
        notes.map(|((_, thread, key), value)| (thread.clone(), key.clone(), value.clone()))
    }
}

impl Stored {
    fn recall(&self, request: &RequestId) -> Result<Option<Written>, Fault> {
        match self.receipts.get(&RequestKey::of(request)) {
            Some((earlier @ RequestId::Key { .. }, _)) if earlier != request => {
                Err(Fault::new(Code::Conflict, "the idempotency key was used for another request"))
            }
            found => Ok(found.map(|(_, written)| written.clone())),
        }
    }
}

#[async_trait]
impl Journal for MemoryJournal {
    fn shard_of(&self, _thread: &str) -> u16 {
        0
    }

    fn mint_id(&self, _shard: Option<u16>) -> String {
        random_id()
    }

    fn submit(&self, write: Write, done: Done) {
        let result = self.0.lock().apply(write);
        done(result);
    }

    async fn recall(&self, thread: &str, request: &RequestId) -> Result<Option<Written>, Fault> {
        self.0.lock().thread(thread)?.recall(request)
    }

    async fn thread(&self, id: &str) -> Result<ThreadInfo, Fault> {
        Ok(self.0.lock().thread(id)?.info.clone())
    }

    async fn read(&self, read: Read) -> Result<Slice, Fault> {
        let mut store = self.0.lock();
        let stored = store.thread(&read.thread)?;
        let head = stored.info.seq;
        if read.after > head {
            return Err(Fault::bad_request(format_args!("the cursor must be from 0 to {head}")));
        }
        let mut slice = Slice { runs: Vec::new(), through: head, head, closed: stored.info.closed };
        let (mut entries, mut bytes) = (0, 0);
        let unread = &stored.runs[stored.runs.partition_point(|run| run.last() <= read.after)..];
        for run in unread.iter().flat_map(|run| read.filter.apply(&run.after(read.after))) {
            let run = Run { first: run.first, batch: run.batch.split_at(read.max_entries.max(1) - entries).0 };
            entries += run.batch.count();
            bytes += run.batch.bytes().len();
            let last = run.last();
            slice.runs.push(run);
            if entries >= read.max_entries || bytes >= read.max_bytes as usize {
                slice.through = last;
                break;
            }
        }
        Ok(slice)
    }

    async fn wait_past(&self, thread: &str, seq: u64) -> Result<(), Fault> {
        loop {
            let mut changed = match self.0.lock().thread(thread)? {
                stored if stored.info.seq > seq || stored.info.closed => return Ok(()),
                stored => stored.changed.subscribe(),
            };
            // Deletion drops the sender, and the next round reports it.
            let _ = changed.changed().await;
        }
    }

    async fn note(&self, table: Table, thread: &str, key: &str) -> Result<Option<Bytes>, Fault> {
        Ok(self.0.lock().notes.get(&(table, thread.to_owned(), key.to_owned())).cloned())
    }

    async fn notes(
        &self,
        table: Table,
        thread: &str,
        after_key: Option<&str>,
        limit: usize,
    ) -> Result<Vec<(String, Bytes)>, Fault> {
        let store = self.0.lock();
        let own = store.notes(table, thread, after_key).take_while(|(found, ..)| found == thread);
        Ok(own.map(|(_, key, value)| (key, value)).take(limit).collect())
    }

    async fn scan_notes(
        &self,
        _shard: u16,
        table: Table,
        after: Option<(&str, &str)>,
        limit: usize,
    ) -> Result<Vec<(String, String, Bytes)>, Fault> {
        let (thread, key) = after.unzip();
        Ok(self.0.lock().notes(table, thread.unwrap_or_default(), key).take(limit).collect())
    }

    fn lease_remaining(&self, _shard: u16) -> Option<Duration> {
        Some(Duration::MAX)
    }
}
