//! The files that hold a replica's rows: how they are verified, and how they leave the disk.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use fjall::AbstractTree;
use rustix::io::Errno;
use xxhash_rust::xxh3::Xxh3Default;

use super::{SpaceInner, to_io};
use crate::health::{at, damage};
use crate::raft::{GroupId, group_name};
use crate::throttle::Throttle;

const READ_BYTES: usize = 256 << 10;

/// A file as fjall's list describes it. It never changes once it is listed.
#[derive(PartialEq)]
pub(crate) struct ListedFile {
    group: GroupId,
    path: PathBuf,
    checksum: u128,
}

impl SpaceInner {
    pub fn files(&self) -> Vec<ListedFile> {
        let list = self.keyspace.tree.current_version();
        let tables = list.iter_tables().map(|table| (table.path.as_path(), table.checksum()));
        let files = tables.chain(list.blob_files.iter().map(|blobs| (blobs.path(), blobs.checksum())));
        files
            .map(|(path, sum)| ListedFile { group: self.group, path: path.into(), checksum: sum.into_u128() })
            .collect()
    }

    /// Removes every row and file. Nobody else may be using the space.
    pub(super) fn empty(&self) -> io::Result<()> {
        // First what a failed write left, since a new list needs room too.
        self.remove_unlisted()?;
        if !self.files().is_empty() {
            self.keyspace.tree.clear().map_err(|error| to_io(error.into()))?;
            self.remove_unlisted()?;
        }
        Ok(())
    }

    fn remove_unlisted(&self) -> io::Result<()> {
        let (folder, tree) = (self.keyspace.path(), &self.keyspace.tree);
        tree.get_version_history_lock().maintenance(folder, u64::MAX).map_err(|error| to_io(error.into()))?;
        let listed: BTreeSet<_> = self.files().into_iter().map(|file| file.path).collect();
        for file in fs::read_dir(folder.join("tables"))?.chain(fs::read_dir(folder.join("blobs"))?) {
            let path = file?.path();
            if !listed.contains(&path) {
                // fjall may keep it open, and its bytes would stay for as long.
                File::create(&path)?;
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

impl ListedFile {
    /// Reads the file itself. A read of its rows could be answered from fjall's cache, and would empty that cache.
    pub fn verify(&self, throttle: &mut Throttle<'_>) -> io::Result<()> {
        let checked = match checksum(&self.path, throttle) {
            Ok(found) if found == self.checksum => Ok(()),
            Ok(_) => Err(damage("the file fails its checksum")),
            Err(error) if error.kind() == ErrorKind::NotFound || Errno::from_io_error(&error) == Some(Errno::IO) => {
                Err(damage(error))
            }
            Err(error) => Err(error),
        };
        checked.map_err(at(format_args!("{} in {}", group_name(self.group), self.path.display())))
    }
}

fn checksum(path: &Path, throttle: &mut Throttle<'_>) -> io::Result<u128> {
    let (mut file, mut hasher, mut buffer) = (File::open(path)?, Xxh3Default::new(), vec![0; READ_BYTES]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
        throttle.spend(count)?;
    }
    Ok(hasher.digest128())
}
