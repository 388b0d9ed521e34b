//! The few small files that a node must read before its log is open.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use fascicle_wire::Fault;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    /// Of the content's JSON: a flipped digit would otherwise read as another node's id.
    checksum: u64,
    content: T,
}

/// `None` if there is no such file.
pub(super) fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Fault> {
    let refuse = |why: &dyn std::fmt::Display| Fault::internal(format_args!("cannot read {}: {why}", path.display()));
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(|error| refuse(&error))?,
    };
    let damaged = || refuse(&"it is damaged; restore a backup, or join the cluster again from an empty folder");
    let envelope: Envelope<&serde_json::value::RawValue> = serde_json::from_slice(&bytes).map_err(|_| damaged())?;
    if envelope.format != FORMAT {
        return Err(refuse(&format_args!("it has format {}, and this version reads {FORMAT}", envelope.format)));
    }
    if envelope.checksum != xxhash_rust::xxh3::xxh3_64(envelope.content.get().as_bytes()) {
        return Err(damaged());
    }
    serde_json::from_str(envelope.content.get()).map(Some).map_err(|_| damaged())
}

/// Replaces the file whole, readable by its owner alone, and syncs it.
pub(super) fn save(path: &Path, content: &impl Serialize) -> Result<(), Fault> {
    let write = || -> io::Result<()> {
        let content = serde_json::value::to_raw_value(content)?;
        let checksum = xxhash_rust::xxh3::xxh3_64(content.get().as_bytes());
        let draft = path.with_extension("draft");
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&serde_json::to_vec(&Envelope { format: FORMAT, checksum, content })?)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    };
    write().map_err(|error| Fault::internal(format_args!("cannot write {}: {error}", path.display())))
}

/// [`save`], after which the blocks of the earlier content are overwritten too.
pub(super) fn save_and_overwrite(path: &Path, content: &impl Serialize) -> Result<(), Fault> {
    let failed = |error| Fault::internal(format_args!("cannot overwrite {}: {error}", path.display()));
    let mut old = File::options().write(true).open(path).map_err(failed)?;
    save(path, content)?;
    let length = old.metadata().map_err(failed)?.len();
    old.write_all(&vec![0; length as usize]).and_then(|()| old.sync_all()).map_err(failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_digit_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file.json");
        assert_eq!(load::<[u64; 1]>(&path), Ok(None));
        save(&path, &[7]).unwrap();
        assert_eq!(load(&path), Ok(Some([7])));
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("[7]", "[6]")).unwrap();
        assert!(load::<[u64; 1]>(&path).unwrap_err().message.contains("damaged"));
    }
}
