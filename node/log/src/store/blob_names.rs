//! Makes the names of new blob files durable before a list of files refers to them.
//!
//! fjall syncs a blob file but not its folder, and POSIX lets a power loss drop such a name.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fjall::compaction::filter::{CompactionFilter, CompactionFilterResult, Context, Factory, ItemAccessor, Verdict};

use crate::health::at;

pub fn sync(keyspace: &Path) -> io::Result<()> {
    let blobs = keyspace.join("blobs");
    File::open(&blobs).and_then(|blobs| blobs.sync_all()).map_err(at(blobs.display()))
}

/// A filter that keeps every row. Its end is the one moment between a merge's writing its files and publishing them.
#[derive(Clone, Default)]
pub struct AfterMerge(Arc<Mutex<Merge>>);

#[derive(Default)]
struct Merge {
    keyspace: PathBuf,
    error: Option<io::Error>,
}

impl AfterMerge {
    /// Runs a merge in `keyspace`. Only one runs at a time.
    pub fn around(&self, keyspace: &Path, merge: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.merge().keyspace = keyspace.to_owned();
        merge()?;
        self.merge().error.take().map_or(Ok(()), Err)
    }

    fn merge(&self) -> MutexGuard<'_, Merge> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Factory for AfterMerge {
    fn name(&self) -> &str {
        "sync blob names"
    }

    fn make_filter(&self, _: &Context) -> Box<dyn CompactionFilter> {
        Box::new(self.clone())
    }
}

impl CompactionFilter for AfterMerge {
    fn filter_item(&mut self, _: ItemAccessor<'_>, _: &Context) -> CompactionFilterResult {
        Ok(Verdict::Keep)
    }

    fn finish(self: Box<Self>) {
        let mut merge = self.merge();
        merge.error = sync(&merge.keyspace).err();
    }
}
