//! A replica's rows: those on disk, under those of the checkpoint being written, under those changed since.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Bound, ControlFlow, Range};
use std::sync::Arc;

use bytes::Bytes;
use fjall::Readable;

use super::Space;
use super::keys::{self, Key};

/// What a changed row costs beside its key and value.
const ROW_OVERHEAD_BYTES: usize = 128;
/// How many changed rows a scan copies each time that it takes the machine's lock.
const VIEW_ROWS: usize = 128;

/// Rows in order. One without a value is removed.
pub type Changes = BTreeMap<Bytes, Option<Bytes>>;

#[derive(Default)]
pub struct Rows {
    changed: Changes,
    frozen: Option<Arc<Changes>>,
    /// `None` before the first checkpoint.
    pub space: Option<Space>,
    /// What changes have cost since the machine last took this count, with whatever else it adds.
    pub unsaved_bytes: usize,
}

/// Whether a scan reads values. Without them it never touches a chunk on disk.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Keys,
    Values,
}

/// The start of a range of rows as it was at one moment. It is read without the machine's lock.
pub struct View {
    range: Range<Key>,
    changed: Changes,
    disk: Option<(Space, fjall::Snapshot)>,
}

/// A row, or where to look for it without the machine's lock.
pub enum Lookup {
    Known(Option<Bytes>),
    OnDisk(Space),
}

impl Rows {
    pub fn on(space: Option<Space>) -> Self {
        Self { space, ..Self::default() }
    }

    pub fn set(&mut self, key: Key, value: Option<Bytes>) {
        self.unsaved_bytes += key.len() + value.as_ref().map_or(0, Bytes::len) + ROW_OVERHEAD_BYTES;
        self.changed.insert(key.into(), value);
    }

    pub fn put(&mut self, key: Key, value: Vec<u8>) {
        self.set(key, Some(value.into()));
    }

    pub fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.lookup(key).finish(key)
    }

    pub fn lookup(&self, key: &[u8]) -> Lookup {
        match (self.changed.get(key).or_else(|| self.frozen.as_ref()?.get(key)), &self.space) {
            (None, Some(space)) => Lookup::OnDisk(space.clone()),
            (value, _) => Lookup::Known(value.cloned().flatten()),
        }
    }

    pub fn remove_all(&mut self, range: Range<Key>) -> io::Result<()> {
        let mut found = Vec::new();
        let collect = |key: Bytes, _| {
            found.push(key.to_vec());
            Ok(ControlFlow::Continue(()))
        };
        scan(|range| self.view(range), range, Wanted::Keys, collect)?;
        found.into_iter().for_each(|key| self.set(key, None));
        Ok(())
    }

    pub fn view(&self, mut range: Range<Key>) -> View {
        let mut changed = Vec::new();
        for layer in self.frozen.as_deref().into_iter().chain([&self.changed]) {
            let mut rows = layer.range::<[u8], _>((Bound::Included(&*range.start), Bound::Excluded(&*range.end)));
            changed.extend(rows.by_ref().take(VIEW_ROWS).map(|(key, value)| (key.clone(), value.clone())));
            if let Some((first_left_out, _)) = rows.next() {
                range.end = first_left_out.to_vec();
            }
        }
        // Of two rows with one key, the later stays.
        let changed = changed.into_iter().filter(|(key, _)| **key < *range.end).collect();
        View { range, changed, disk: self.space.clone().map(|space| (space.clone(), space.view())) }
    }

    /// Sets the changes aside for a checkpoint. They stay readable until [`thaw`](Self::thaw).
    pub fn freeze(&mut self) -> Arc<Changes> {
        let mut changes = std::mem::take(&mut self.changed);
        // Left by a checkpoint that failed.
        if let Some(earlier) = self.frozen.take() {
            let later = std::mem::replace(&mut changes, Arc::unwrap_or_clone(earlier));
            changes.extend(later);
        }
        self.frozen.insert(Arc::new(changes)).clone()
    }

    /// Says that `space` now holds the frozen changes.
    pub fn thaw(&mut self, space: Space) {
        (self.frozen, self.space) = (None, Some(space));
    }
}

impl Lookup {
    pub fn finish(self, key: &[u8]) -> io::Result<Option<Bytes>> {
        match self {
            Self::Known(value) => Ok(value),
            Self::OnDisk(space) => space.get(key),
        }
    }
}

/// Hands `visit` the rows in `range`, in order, until it breaks. `view` is called for each stretch.
pub fn scan(
    view: impl Fn(Range<Key>) -> View,
    mut range: Range<Key>,
    wanted: Wanted,
    mut visit: impl FnMut(Bytes, Bytes) -> io::Result<ControlFlow<()>>,
) -> io::Result<()> {
    while range.start < range.end {
        let view = view(range.clone());
        range.start = view.range.end.clone();
        for row in view.rows(wanted) {
            if let (key, Some(value)) = row?
                && visit(key, value)?.is_break()
            {
                return Ok(());
            }
        }
    }
    Ok(())
}

impl View {
    fn rows(self, wanted: Wanted) -> impl Iterator<Item = io::Result<(Bytes, Option<Bytes>)>> {
        let Self { range, changed, disk } = self;
        let stored = disk.into_iter().flat_map(move |(space, view)| space.rows(&view, range.clone(), wanted));
        let mut stored = stored.peekable();
        let mut changed = changed.into_iter().peekable();
        std::iter::from_fn(move || {
            let before_change = |row: &io::Result<(Bytes, Bytes)>| match (row, changed.peek()) {
                (Ok((key, _)), Some((change, _))) => key < change,
                _ => true,
            };
            if let Some(row) = stored.next_if(before_change) {
                return Some(row.map(|(key, value)| (key, Some(value))));
            }
            let change = changed.next()?;
            stored.next_if(|row| row.as_ref().is_ok_and(|(key, _)| *key == change.0));
            Some(Ok(change))
        })
    }
}

impl Space {
    pub(super) fn rows(
        &self,
        view: &fjall::Snapshot,
        range: Range<Key>,
        wanted: Wanted,
    ) -> impl Iterator<Item = io::Result<(Bytes, Bytes)>> + use<> {
        let space = self.clone();
        view.range(&self.keyspace, range).map(move |row| {
            let (key, value) = row.into_inner_if(|_| wanted == Wanted::Values).map_err(|error| space.error(error))?;
            Ok((key.into(), value.map(Bytes::from).unwrap_or_default()))
        })
    }

    /// The stored keys of one kind that belong to days before `day`.
    pub fn keys_before(&self, kind: &[u8], day: u64) -> impl Iterator<Item = io::Result<Bytes>> + use<> {
        self.rows(&self.view(), kind.to_vec()..keys::day(kind, day), Wanted::Keys).map(|row| Ok(row?.0))
    }
}
