//! What actors need of a log.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use bytes::Bytes;
use fascicle_wire::Fault;
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::{Read, RequestId, Slice, Table, Write, Written};
use tokio::sync::oneshot;

/// Called once, when a write has committed or failed. It is quick, and may run on any thread or inside `submit`.
pub type Done = Box<dyn FnOnce(Result<Written, Fault>) + Send>;

/// A durable, sharded log of threads. Every read sees all that was acknowledged before it.
#[async_trait]
pub trait Journal: Send + Sync + 'static {
    fn shard_of(&self, thread: &str) -> u16;

    /// A new, URL-safe id that belongs to `shard`, or to any.
    fn mint_id(&self, shard: Option<u16>) -> String;

    /// An id in `shard` that is the same whenever `seed` is.
    fn derive_id(&self, _shard: u16, seed: &[u8]) -> String {
        format!("{:032x}", crate::digest(seed))
    }

    /// Has the node that owns `shard` run [`Actors::answer_peer`](crate::Actors::answer_peer) on `request`.
    async fn ask_owner(&self, shard: u16, _request: Bytes) -> Result<Bytes, Fault> {
        Err(Fault::unavailable(format_args!("shard {shard} has no owner")))
    }

    /// Never blocks. Writes to one thread commit in the order of these calls.
    fn submit(&self, write: Write, done: Done);

    /// The answer that `request` had before, if it had one.
    async fn recall(&self, thread: &str, request: &RequestId) -> Result<Option<Written>, Fault>;

    async fn thread(&self, id: &str) -> Result<ThreadInfo, Fault>;

    async fn read(&self, read: Read) -> Result<Slice, Fault>;

    /// Returns once the thread has an entry after `seq`, or is closed.
    async fn wait_past(&self, thread: &str, seq: u64) -> Result<(), Fault>;

    async fn note(&self, table: Table, thread: &str, key: &str) -> Result<Option<Bytes>, Fault>;

    /// A thread's notes, by key.
    async fn notes(
        &self,
        table: Table,
        thread: &str,
        after_key: Option<&str>,
        limit: usize,
    ) -> Result<Vec<(String, Bytes)>, Fault>;

    /// A shard's notes, by thread and key.
    async fn scan_notes(
        &self,
        shard: u16,
        table: Table,
        after: Option<(&str, &str)>,
        limit: usize,
    ) -> Result<Vec<(String, String, Bytes)>, Fault>;

    /// How long this node is sure to be the shard's only owner.
    fn lease_remaining(&self, shard: u16) -> Option<Duration>;

    /// Submits a write and waits for it.
    async fn write(&self, write: Write) -> Result<Written, Fault> {
        let (sender, written) = oneshot::channel();
        self.submit(write, Box::new(|result| drop(sender.send(result))));
        written.await.unwrap_or_else(|_| Err(Fault::unavailable("the log stopped before the write was answered")))
    }
}

pub(crate) fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as u64)
}
