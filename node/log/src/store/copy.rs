//! A copy of a replica's rows, made while checkpoints go on changing them. What was removed is not in its files.

use std::collections::BTreeSet;
use std::io;

use bytes::Bytes;

use super::{Received, Space, Wanted, keys};
use crate::health::damage;
use crate::throttle::Throttle;

/// Dropping it discards the copy.
pub(crate) struct Draft {
    original: Watched,
    copy: Received,
}

/// A space that notes the keys which are written to it.
struct Watched(Space);

impl Draft {
    /// No checkpoint may be under way.
    pub fn begin(original: Space) -> io::Result<Self> {
        let copy = Received::empty(&original.store, original.group)?;
        *original.written.lock() = Some(BTreeSet::new());
        Ok(Self { original: Watched(original), copy })
    }

    /// Copies every row. It gives up before the disk has less than `spare_bytes` free.
    pub fn fill(&self, throttle: &mut Throttle<'_>, spare_bytes: u64) -> io::Result<()> {
        let original = &self.original.0;
        let rows = original.rows(&original.view(), vec![0]..vec![0xff], Wanted::Values);
        let is_left_out = |(key, _): &(Bytes, _)| key == keys::POSITION || key == keys::UNERASED;
        self.copy.space.ingest(rows.filter(|row| !row.as_ref().is_ok_and(is_left_out)).map(|row| {
            let (key, value) = row?;
            if throttle.spend(key.len() + value.len())? && original.store.free_bytes()? < spare_bytes {
                return Err(io::Error::new(io::ErrorKind::StorageFull, "the disk has no room to copy a shard"));
            }
            Ok((key, Some(value)))
        }))
    }

    /// The keys that were written since the last call. No checkpoint may be under way.
    pub fn take_changes(&self) -> BTreeSet<Bytes> {
        self.original.0.written.lock().replace(BTreeSet::new()).unwrap_or_default()
    }

    pub fn catch_up(&self, changes: BTreeSet<Bytes>) -> io::Result<()> {
        let changes = changes.into_iter().filter(|key| key != keys::POSITION);
        self.copy.space.ingest(changes.map(|key| self.original.0.get(&key).map(|value| (key, value))))
    }

    pub fn is_of(&self, space: &Space) -> bool {
        self.original.0.name == space.name
    }

    /// Makes the copy, which has caught up, as good as the original. After a crash a start may take either.
    pub fn finish(self) -> io::Result<Space> {
        let position = self.original.0.get(keys::POSITION)?.ok_or_else(|| damage("a checkpoint lacks its position"))?;
        self.copy.adopt(position.into())
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        *self.0.written.lock() = None;
    }
}
