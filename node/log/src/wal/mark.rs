//! The mark: which part of the Raft log is known to be on disk.
//!
//! A log alone cannot tell a write that a crash tore, which is harmless, from a cut or a flipped bit, which loses
//! acknowledged entries. The mark is written after each sync, so a fault before it is damage.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use crate::codec::Reader;
use crate::folder::{missing, write_synced};
use crate::health::{at, damage};

const COPY_BYTES: usize = 24;

pub struct Mark {
    file: File,
    /// Where the first segment that is still needed starts.
    pub start: u64,
    /// Everything before this position was synced.
    pub synced: u64,
}

impl Mark {
    pub fn create(dir: &Path) -> io::Result<()> {
        write_synced(&dir.join("mark"), encode(0, 0).as_flattened())
    }

    pub fn open(dir: &Path) -> io::Result<Self> {
        let path = dir.join("mark");
        if !path.try_exists()? {
            return Err(missing(&path));
        }
        let (start, synced) = (fs::read(&path).map_err(at(path.display()))?.chunks(COPY_BYTES).find_map(decode))
            .ok_or_else(|| damage(format_args!("{} fails its checksum", path.display())))?;
        let file = File::options().write(true).open(&path).map_err(at(path.display()))?;
        Ok(Self { file, start, synced })
    }

    /// It is not synced here. After a power loss it may lag, and so prove less.
    pub fn write(&self) -> io::Result<()> {
        self.file.write_all_at(encode(self.start, self.synced).as_flattened(), 0)
    }

    /// A handle to sync the mark with, while others go on writing it.
    pub fn file(&self) -> io::Result<File> {
        self.file.try_clone()
    }
}

/// Two copies, so that one flipped bit here does not stop a node whose log is whole.
fn encode(start: u64, synced: u64) -> [[u8; COPY_BYTES]; 2] {
    let mut copy = [0; COPY_BYTES];
    copy[..8].copy_from_slice(&start.to_le_bytes());
    copy[8..16].copy_from_slice(&synced.to_le_bytes());
    let checksum = xxh3_64(&copy[..16]);
    copy[16..].copy_from_slice(&checksum.to_le_bytes());
    [copy; 2]
}

fn decode(copy: &[u8]) -> Option<(u64, u64)> {
    let mut reader = Reader(copy);
    let mut next = || reader.array().map(u64::from_le_bytes);
    let (start, synced, checksum) = (next()?, next()?, next()?);
    (xxh3_64(&copy[..16]) == checksum).then_some((start, synced))
}
