//! The data folder: private to its user, held by one node, and marked with its format.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::health::{OpenError, at, damage};
use crate::store::Store;
use crate::wal::Wal;

/// The version of everything that is stored in a data folder.
pub const FORMAT: u32 = 1;

const STICKY: u32 = 0o1000;

/// A data folder that this process has locked.
pub(crate) struct Folder {
    dir: PathBuf,
    _lock: File,
}

impl Folder {
    pub fn lock(dir: &Path) -> Result<Self, OpenError> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(at(dir.display()))?;
        let lock = File::open(dir).map_err(at(dir.display()))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => OpenError::InUse(dir.to_owned()),
            TryLockError::Error(error) => at(dir.display())(error).into(),
        })?;
        Ok(Self { dir: dir.to_owned(), _lock: lock })
    }

    /// Locks the folder, and gives an unused one an empty log.
    pub fn open(dir: &Path) -> Result<Self, OpenError> {
        let folder = Self::lock(dir)?;
        let format = folder.format()?;
        if let Some(found) = format.filter(|found| *found > FORMAT) {
            return Err(OpenError::NewerFormat { dir: dir.to_owned(), found });
        }
        folder.make_private().map_err(at(dir.display()))?;
        match (format, folder.log().try_exists()?) {
            (Some(_), true) => {}
            (None, true) => return Err(missing(&dir.join("format")).into()),
            (Some(_), false) if !folder.new_log().try_exists()? => return Err(missing(&folder.log()).into()),
            (Some(_), false) => folder.adopt_new_log()?,
            (None, false) => folder.make_new_log().and_then(|()| folder.adopt_new_log())?,
        }
        Ok(folder)
    }

    pub fn raft(&self) -> PathBuf {
        self.log().join("raft")
    }

    pub fn state(&self) -> PathBuf {
        self.log().join("state")
    }

    /// Tells the next start about damage that only showed while the node ran.
    pub fn note_damage(&self, what: &str) -> io::Result<()> {
        write_synced(&self.log().join("damaged"), what.as_bytes())
    }

    pub fn noted_damage(&self) -> Option<String> {
        fs::read_to_string(self.log().join("damaged")).ok()
    }

    /// When the last whole sweep for deleted threads began, or else when the folder was made.
    pub fn last_sweep(&self) -> io::Result<SystemTime> {
        fs::metadata(self.log().join("swept")).or_else(|_| fs::metadata(self.dir.join("format")))?.modified()
    }

    pub fn note_sweep(&self, began: SystemTime) -> io::Result<()> {
        File::create(self.log().join("swept"))?.set_modified(began)
    }

    /// Moves the log, and these files that belong with it, into the folder `name`. An empty log takes its place.
    pub fn set_aside(&self, name: &str, files: &[&str]) -> io::Result<()> {
        // Should this be cut short, the next start must come here again. Without a log it does anyway.
        if self.log().try_exists()? && self.noted_damage().is_none() {
            self.note_damage("the log was being set aside")?;
        }
        let aside = self.dir.join(name);
        fs::create_dir_all(&aside)?;
        let move_aside = |file: &str| match fs::rename(self.dir.join(file), aside.join(file)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(at(aside.display())(error)),
            _ => sync_parent(&aside.join(file)).and_then(|()| sync_parent(&aside)),
        };
        files.iter().copied().try_for_each(move_aside)?;
        self.make_new_log()?;
        move_aside("log")?;
        self.adopt_new_log()
    }

    fn log(&self) -> PathBuf {
        self.dir.join("log")
    }

    /// A log is made under another name, so that one with parts missing is always damage, never a cut first start.
    fn new_log(&self) -> PathBuf {
        self.dir.join("log.new")
    }

    fn make_new_log(&self) -> io::Result<()> {
        let new = self.new_log();
        if new.try_exists()? {
            fs::remove_dir_all(&new)?;
        }
        fs::create_dir(&new).map_err(at(new.display()))?;
        Wal::create(&new.join("raft"))?;
        Store::create(&new.join("state"))?;
        sync_parent(&new.join("raft"))?;
        sync_parent(&new)?;
        write_synced(&self.dir.join("format"), format!("fascicle {FORMAT}\n").as_bytes())
    }

    fn adopt_new_log(&self) -> io::Result<()> {
        fs::rename(self.new_log(), self.log())?;
        sync_parent(&self.log())?;
        // The folder itself may be new too. Its parent need not be readable.
        sync_parent(&self.dir.canonicalize()?).ok();
        Ok(())
    }

    fn format(&self) -> io::Result<Option<u32>> {
        let path = self.dir.join("format");
        match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(at(path.display())(error)),
            Ok(text) => {
                let format = text.trim().strip_prefix("fascicle ").and_then(|number| number.parse().ok());
                format.map(Some).ok_or_else(|| damage(format_args!("{} names no format", path.display())))
            }
        }
    }

    pub fn make_private(&self) -> io::Result<()> {
        let mode = fs::metadata(&self.dir)?.permissions().mode();
        if mode & STICKY != 0 {
            return Err(io::Error::other("it is shared between users; give the node a folder of its own"));
        }
        if mode & 0o077 != 0 {
            fs::set_permissions(&self.dir, Permissions::from_mode(0o700))?;
        }
        Ok(())
    }
}

pub(crate) fn missing(path: &Path) -> io::Error {
    damage(format_args!("{} is missing", path.display()))
}

/// Makes it durable that `path` was created, renamed or removed.
pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    let dir = path.parent().unwrap_or(path);
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(at(dir.display()))
}

/// Creates or replaces a small file, durably and all at once.
pub(crate) fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let new = path.with_added_extension("new");
    let mut file = File::create(&new).map_err(at(new.display()))?;
    file.write_all(bytes).and_then(|()| file.sync_all()).map_err(at(new.display()))?;
    fs::rename(&new, path)?;
    sync_parent(path)
}
