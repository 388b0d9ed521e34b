//! Turns a backup into the data folder of a lone node, from which a cluster can grow again.

use std::fs;
use std::io::{self, BufRead, Read};
use std::path::Path;

use bytes::Bytes;
use fascicle_wire::Fault;
use xxhash_rust::xxh3::xxh3_64;

use super::backup::{Header, MAGIC};
use super::identity::{Credentials, generate_key};
use crate::folder::{FORMAT, Folder, sync_parent};
use crate::machine::Machine;
use crate::raft::{MAX_SHARDS, META, group_name};
use crate::storage::Storage;
use crate::store::{Received, keys};
use crate::{OpenError, Options};

/// Fills `dir`, which must be empty or absent. It blocks. If it fails, the folder is left empty.
pub fn restore(mut backup: impl BufRead, dir: &Path) -> Result<(), OpenError> {
    let header = read_header(&mut backup)?;
    let folder = Folder::lock(dir)?;
    // A file system's root has this even when it is new.
    if let Some(file) = fs::read_dir(dir)?.flatten().find(|file| file.file_name() != "lost+found") {
        let (dir, file) = (dir.display(), file.file_name());
        return Err(Fault::bad_request(format_args!("{dir} holds {file:?}; restore into an empty folder")).into());
    }
    folder.make_private()?;
    let draft = dir.join("restoring");
    if let Err(error) = fill(&draft, header, backup) {
        _ = fs::remove_dir_all(&draft);
        return Err(error);
    }
    for file in fs::read_dir(&draft)?.collect::<io::Result<Vec<_>>>()? {
        fs::rename(file.path(), dir.join(file.file_name()))?;
    }
    fs::remove_dir(&draft)?;
    Ok(sync_parent(&draft)?)
}

fn fill(dir: &Path, Header { shards, authority }: Header, mut backup: impl BufRead) -> Result<(), OpenError> {
    let storage = Storage::open(&Options::new(dir))?;
    // A key of its own, so that the members of the old cluster never take it for one of them.
    let credentials = Credentials { node: 1, shards, authority, key: generate_key()? };
    for group in [META].into_iter().chain(0..shards) {
        let chunks = std::iter::from_fn(|| read_part(&mut backup).transpose());
        Received::from_chunks(&storage, group, chunks)
            .and_then(|rows| Machine::restore(&storage, group, credentials.node, rows, &keys::meta("cluster/")))
            .map_err(|error| Fault::bad_request(format_args!("cannot restore {}: {error}", group_name(group))))?;
    }
    Ok(credentials.save(dir)?)
}

fn read_header(backup: &mut impl BufRead) -> Result<Header, Fault> {
    let mut line = Vec::new();
    backup.take(64).read_until(b'\n', &mut line).map_err(Fault::bad_request)?;
    let format = str::from_utf8(&line).ok().and_then(|line| line.strip_prefix(MAGIC)?.trim().parse::<u32>().ok());
    let format = format.ok_or_else(|| Fault::bad_request("this is not a file that `fascicle backup` wrote"))?;
    if format > FORMAT {
        let message = format_args!("the backup has format {format}, newer than this release's {FORMAT}");
        return Err(Fault::bad_request(message));
    }
    let part = read_part(backup).map_err(Fault::bad_request)?.unwrap_or_default();
    let json = part.split_last_chunk().filter(|(json, checksum)| xxh3_64(json) == u64::from_le_bytes(**checksum));
    let header = json.and_then(|(json, _)| serde_json::from_slice::<Header>(json).ok());
    let header = header.filter(|header| (1..=MAX_SHARDS).contains(&header.shards));
    header.ok_or_else(|| Fault::bad_request("the backup's header is cut short or fails its checksum"))
}

/// `None` where the file ends before the part does. A wrong length costs no more memory than the file has bytes.
fn read_part(backup: &mut impl Read) -> io::Result<Option<Bytes>> {
    let mut read = |length: u32| {
        let mut bytes = Vec::new();
        let found = backup.take(length.into()).read_to_end(&mut bytes)?;
        io::Result::Ok((found == length as usize).then_some(bytes))
    };
    let Some(length) = read(4)?.and_then(|bytes| bytes.try_into().ok()) else { return Ok(None) };
    Ok(read(u32::from_le_bytes(length))?.map(Bytes::from))
}
