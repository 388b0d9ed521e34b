//! Checks fjall's lists of files before fjall acts on them.
//!
//! When it opens, fjall deletes what its lists do not name, and it does not verify them first. A flipped bit or a lost
//! file there would turn a little damage into the loss of a whole shard.

use std::fs;
use std::io;
use std::path::Path;

use xxhash_rust::xxh3::xxh3_128;

use crate::codec::Reader;
use crate::folder::missing;
use crate::health::{at, damage};

pub fn verify(dir: &Path) -> io::Result<()> {
    // Without either of these fjall would take the folder for a new one.
    for path in [dir.join("version"), dir.join("keyspaces/0/current")] {
        if !path.try_exists()? {
            return Err(missing(&path));
        }
    }
    for keyspace in fs::read_dir(dir.join("keyspaces"))? {
        let path = keyspace?.path();
        let current = path.join("current");
        if current.try_exists()? {
            verify_list(&path, &fs::read(&current)?)?;
        } else if has_tables(&path) {
            return Err(missing(&current));
        }
    }
    Ok(())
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
