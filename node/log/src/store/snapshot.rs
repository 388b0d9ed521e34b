//! A replica's rows as a stream of checksummed chunks, for a peer or a backup.
//!
//! A chunk is rows, then a checksum seeded with the chunk's number. One without rows ends the stream, so a lost,
//! repeated or changed chunk is always noticed.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tokio::task::JoinHandle;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Space, Store, Wanted, keys};
use crate::codec::{Put, Reader};
use crate::raft::GroupId;
use crate::storage::Storage;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_IN_FLIGHT: usize = 4;

/// The rows of a replica at a checkpoint.
pub struct SnapshotData(Source);

enum Source {
    /// A read view. The Raft log is kept longer while anyone holds `pin`.
    Stored {
        storage: Arc<Storage>,
        space: Space,
        view: fjall::Snapshot,
        _pin: Arc<()>,
    },
    Received(Received),
}

/// Rows that are on disk, but that no start would use, since they lack their position. Dropping it discards them.
pub(crate) struct Received {
    pub(super) space: Space,
    pub position: Bytes,
}

impl SnapshotData {
    /// The rows in `space` now, and their position.
    pub(crate) fn of(storage: Arc<Storage>, space: Space, pin: Arc<()>) -> io::Result<(Self, Option<Bytes>)> {
        let view = space.view();
        let position = space.rows(&view, keys::within(keys::POSITION), Wanted::Values).next().transpose()?;
        Ok((Self(Source::Stored { storage, space, view, _pin: pin }), position.map(|(_, value)| value)))
    }

    /// Reads the chunks on a thread of their own, a few ahead of the receiver.
    pub fn into_chunks(self) -> flume::Receiver<io::Result<Bytes>> {
        let (sender, receiver) = flume::bounded(CHUNKS_IN_FLIGHT);
        tokio::task::spawn_blocking(move || self.chunks().try_for_each(|chunk| sender.send(chunk)));
        receiver
    }

    fn chunks(&self) -> impl Iterator<Item = io::Result<Bytes>> {
        let Source::Stored { storage, space, view, .. } = &self.0 else {
            unreachable!("a received snapshot is only installed")
        };
        let (mut rows, mut ended) = (space.rows(view, vec![0]..vec![0xff], Wanted::Values), false);
        (0..).map_while(move |number| {
            let chunk = (!ended).then(|| encode(&mut rows, number).inspect_err(|error| storage.report(error)))?;
            ended = chunk.as_ref().map_or(true, |chunk| is_last_chunk(chunk));
            Some(chunk)
        })
    }

    /// The rows in a space of `storage`, to which they are copied unless they were received there.
    pub(crate) fn into_received(self, storage: &Storage, group: GroupId) -> io::Result<Received> {
        match self.0 {
            Source::Received(received) => Ok(received),
            Source::Stored { .. } => Received::from_chunks(storage, group, self.chunks()),
        }
    }
}

pub(crate) fn is_last_chunk(chunk: &[u8]) -> bool {
    chunk.len() <= size_of::<u64>()
}

fn encode(rows: &mut impl Iterator<Item = io::Result<(Bytes, Bytes)>>, number: u64) -> io::Result<Bytes> {
    let mut chunk = Vec::new();
    while chunk.len() < CHUNK_BYTES
        && let Some((key, value)) = rows.next().transpose()?
    {
        chunk.put_bytes(&key);
        chunk.put_bytes(&value);
    }
    chunk.extend_from_slice(&xxh3_64_with_seed(&chunk, number).to_le_bytes());
    Ok(chunk.into())
}

fn decode(chunk: &Bytes, number: u64) -> Option<Vec<(Bytes, Bytes)>> {
    let (body, checksum) = chunk.split_last_chunk()?;
    let mut reader = (xxh3_64_with_seed(body, number) == u64::from_le_bytes(*checksum)).then_some(Reader(body))?;
    let mut rows = Vec::new();
    while !reader.is_empty() {
        rows.push((chunk.slice_ref(reader.bytes()?), chunk.slice_ref(reader.bytes()?)));
    }
    Some(rows)
}

impl Received {
    pub(super) fn empty(store: &Arc<Store>, group: GroupId) -> io::Result<Self> {
        let space = store.new_space(group)?;
        // From the start, so that a replica which is made anew meanwhile does not take it for a leftover.
        space.retire();
        Ok(Self { space, position: Bytes::new() })
    }

    /// Stores the rows of one stream. It takes no chunk past the last.
    pub fn from_chunks(
        storage: &Storage,
        group: GroupId,
        mut chunks: impl Iterator<Item = io::Result<Bytes>>,
    ) -> io::Result<Self> {
        // Not `damage`: this node's own files are whole.
        let broken = |how| io::Error::other(format!("the snapshot {how}"));
        let mut received = Self::empty(&storage.store, group)?;
        let space = received.space.clone();
        let (mut number, mut rows, mut last) = (0, Vec::new().into_iter(), Bytes::new());
        let mut next_row = || loop {
            let Some((key, value)) = rows.next() else {
                let chunk = chunks.next().ok_or_else(|| broken("is cut short"))??;
                rows = decode(&chunk, number).ok_or_else(|| broken("fails its checksum"))?.into_iter();
                number += 1;
                if rows.len() == 0 {
                    return Ok(None);
                }
                continue;
            };
            if key <= last || key.len() > u16::MAX.into() {
                return Err(broken("has a row out of place"));
            }
            last = key.clone();
            if key != keys::POSITION {
                return Ok(Some((key, Some(value))));
            }
            received.position = Bytes::copy_from_slice(&value);
        };
        space.ingest(std::iter::from_fn(|| next_row().transpose()))?;
        Ok(received)
    }

    /// Makes the rows the replica's own, with this `position`, in one durable step.
    pub fn adopt(self, position: Vec<u8>) -> io::Result<Space> {
        // Kept first: after an error the position may be on disk all the same, and the next start decides.
        let Self { space, .. } = self;
        space.store.retired.lock().remove(&space.name);
        space.ingest([Ok((Bytes::from_static(keys::POSITION), Some(position.into())))].into_iter())?;
        Ok(space)
    }
}

/// Stores a snapshot as it arrives. Dropping it discards what came.
pub struct SnapshotReceiver {
    chunks: flume::Sender<Bytes>,
    stored: JoinHandle<io::Result<Received>>,
}

impl SnapshotReceiver {
    pub(crate) fn start(storage: Arc<Storage>, group: GroupId) -> Self {
        let (chunks, arrived) = flume::bounded(CHUNKS_IN_FLIGHT);
        let store = move || Received::from_chunks(&storage, group, arrived.into_iter().map(Ok));
        Self { chunks, stored: tokio::task::spawn_blocking(store) }
    }

    /// Takes the next chunk. After an error, [`finish`](Self::finish) gives the cause.
    pub async fn push(&self, chunk: Bytes) -> io::Result<()> {
        self.chunks.send_async(chunk).await.map_err(|_| io::Error::other("the snapshot was not stored"))
    }

    pub async fn finish(self) -> io::Result<SnapshotData> {
        drop(self.chunks);
        Ok(SnapshotData(Source::Received(self.stored.await??)))
    }
}
