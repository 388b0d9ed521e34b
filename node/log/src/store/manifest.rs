//! Checks fjall's lists of files before fjall acts on them.
//!
//! When it opens, fjall deletes what its lists do not name, and it does not verify them first. A flipped bit or a lost
//! file there would turn a little damage into the loss of a whole shard.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

use crate::codec::Reader;
use crate::folder::{missing, sync_parent};
use crate::health::{at, damage};

pub fn verify(dir: &Path) -> io::Result<()> {
    // Without either of these fjall would take the folder for a new one.
    for path in [dir.join("version"), dir.join("keyspaces/0/current")] {
        if !path.try_exists()? {
            return Err(missing(&path));
        }
    }
    for keyspace in fs::read_dir(dir.join("keyspaces"))? {
        let keyspace = keyspace?;
        let (path, current) = (keyspace.path(), keyspace.path().join("current"));
        if current.try_exists()? {
            verify_list(&path, &fs::read(&current)?)?;
        } else if has_tables(&path) && !farewell(dir, keyspace.file_name().display()).try_exists()? {
            return Err(missing(&current));
        }
    }
    Ok(())
}

/// Says that a keyspace is being deleted, so that finding it half gone is no damage.
pub fn announce_deletion(farewell: &Path) -> io::Result<()> {
    File::create(farewell)?;
    sync_parent(farewell)
}

/// Once fjall has opened, every announced deletion is over, and it may use those numbers again.
pub fn forget_deletions(dir: &Path) -> io::Result<()> {
    for file in fs::read_dir(dir)? {
        let path = file?.path();
        if path.extension().is_some_and(|extension| extension == "deleted") {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

pub fn farewell(dir: &Path, keyspace: impl Display) -> PathBuf {
    dir.join(format!("{keyspace}.deleted"))
}

fn has_tables(keyspace: &Path) -> bool {
    fs::read_dir(keyspace.join("tables")).is_ok_and(|mut tables| tables.next().is_some())
}

/// `current` holds the number of the present list, and its checksum.
fn verify_list(keyspace: &Path, current: &[u8]) -> io::Result<()> {
    let broken = || damage(format_args!("the list of files in {} fails its checksum", keyspace.display()));
    let mut reader = Reader(current);
    let (number, checksum) = reader.array().zip(reader.array()).ok_or_else(broken)?;
    let list = keyspace.join(format!("v{}", u64::from_le_bytes(number)));
    if !list.try_exists()? {
        return Err(missing(&list));
    }
    let list = fs::read(&list).map_err(at(list.display()))?;
    if xxh3_128(&list) == u128::from_le_bytes(checksum) { Ok(()) } else { Err(broken()) }
}
