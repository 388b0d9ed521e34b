//! Reads the Raft log back at start-up.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use openraft::LogIdOptionExt;

use super::group_log::{GroupLog, Place};
use super::mark::Mark;
use super::record::Record;
use crate::folder::{missing, sync_parent};
use crate::health::{at, damage};
use crate::raft::{GroupId, group_name};

#[derive(Default)]
pub struct Recovered {
    pub groups: BTreeMap<GroupId, GroupLog>,
    pub segments: BTreeMap<u64, Arc<File>>,
    pub end: u64,
}

/// A segment is named for the position of its first byte.
pub fn segment_path(dir: &Path, start: u64) -> PathBuf {
    dir.join(format!("{start:016x}.wal"))
}

pub fn open_segment(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path).map_err(at(path.display()))
}

/// Changes nothing unless the whole log is sound.
pub fn recover(dir: &Path, mark: &Mark) -> io::Result<Recovered> {
    let mut starts = BTreeSet::new();
    for file in fs::read_dir(dir)? {
        let name = file?.file_name();
        starts.extend(name.to_str().and_then(|name| u64::from_str_radix(name.strip_suffix(".wal")?, 16).ok()));
    }
    if !starts.contains(&mark.start) {
        return Err(missing(&segment_path(dir, mark.start)));
    }
    let mut log = Recovered { end: mark.start, ..Recovered::default() };
    let mut last = mark.start;
    for &start in starts.range(mark.start..) {
        // A segment is started only once the one before it is synced.
        if start != log.end {
            return Err(broken(dir, last, log.end));
        }
        let path = segment_path(dir, start);
        log.replay(fs::read(&path).map_err(at(path.display()))?.into()).map_err(at(path.display()))?;
        log.segments.insert(start, Arc::new(open_segment(&path)?));
        last = start;
    }
    if log.end < mark.synced {
        return Err(broken(dir, last, log.end));
    }
    for (group, log) in &log.groups {
        if log.first().is_some_and(|first| first.log_id.index > log.purged.next_index()) {
            return Err(damage(format_args!("{} lacks the first entries of {}", dir.display(), group_name(*group))));
        }
    }

    // What a killed process wrote may still be only in the page cache, and from here on it counts as stored.
    let file = &log.segments[&last];
    file.set_len(log.end - last).and_then(|()| file.sync_all()).map_err(at(dir.display()))?;
    sync_parent(&segment_path(dir, last))?;
    mark.file()?.sync_data()?;
    starts.range(..mark.start).try_for_each(|start| fs::remove_file(segment_path(dir, *start)))?;
    Ok(log)
}

fn broken(dir: &Path, start: u64, position: u64) -> io::Error {
    let (path, offset) = (segment_path(dir, start), position - start);
    damage(format_args!("the Raft log is cut or changed at byte {offset} of {}", path.display()))
}

impl Recovered {
    /// Takes a segment's records, up to the first that is not whole.
    fn replay(&mut self, mut bytes: Bytes) -> io::Result<()> {
        while let Some((group, record, size)) = Record::get(&bytes, self.end) {
            let log = self.groups.entry(group).or_default();
            match record {
                Record::Entry(entry) => log.push(Place { log_id: entry.log_id, position: self.end, size }, None)?,
                Record::Change(change) => log.change(change),
            }
            bytes.advance(size as usize);
            self.end += u64::from(size);
        }
        Ok(())
    }
}
