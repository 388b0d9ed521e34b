//! A node's disk, which a test can deprive of power, fill, hang or break. `disk.c` does the node's side.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Launch, Node};

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR"));
    // Under another name first, since another run of the tests may be using the last one.
    let (built, library) = (dir.join(format!("disk-{}.so", std::process::id())), dir.join("disk.so"));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rig/disk.c");
    let flags = ["-shared", "-fPIC", "-pthread", "-O1", source, "-o"];
    assert!(Command::new("cc").args(flags).arg(&built).status().unwrap().success());
    fs::rename(built, &library).unwrap();
    library
});

#[derive(Clone, Copy, Debug)]
pub enum DiskFault {
    /// Writes fail for lack of room.
    Full,
    /// Syncs do not return.
    Hung,
    /// Syncs report an error.
    Failing,
    /// Syncs report success, and do nothing.
    Lying,
}

impl Launch {
    /// Puts the data folder on a disk that keeps only what is synced.
    pub fn on_test_disk(self) -> Self {
        let (data, synced) = (self.data(), self.synced());
        [&data, &synced].iter().try_for_each(fs::create_dir_all).unwrap();
        self.env("LD_PRELOAD", &*LIBRARY).env("DISK_DATA", data.canonicalize().unwrap()).env("DISK_SYNCED", synced)
    }

    fn synced(&self) -> PathBuf {
        self.root().join("synced")
    }

    fn switch(&self, fault: DiskFault) -> PathBuf {
        self.synced().join(format!("{fault:?}").to_lowercase())
    }
}

impl Node {
    pub fn break_disk(&self, fault: DiskFault) {
        File::create(self.launch.switch(fault)).unwrap();
    }

    pub fn mend_disk(&self, fault: DiskFault) {
        fs::remove_file(self.launch.switch(fault)).unwrap();
    }

    /// Kills the node, and leaves in its folder only the bytes and the names that it had synced. It mends every fault.
    pub fn lose_power(&mut self) {
        self.kill();
        let (data, synced) = (self.data(), self.launch.synced());
        let inode = data.metadata().unwrap().ino();
        fs::remove_dir_all(&data).unwrap();
        recover_folder(&synced, &inode.to_string(), &data);
        fs::remove_dir_all(&synced).and_then(|()| fs::create_dir(&synced)).unwrap();
    }
}

fn recover_folder(synced: &Path, inode: &str, to: &Path) {
    fs::create_dir(to).unwrap();
    for line in fs::read_to_string(synced.join(inode)).unwrap_or_default().lines() {
        match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["d", inode, name] => recover_folder(synced, inode, &to.join(name)),
            // A file whose name was synced and whose bytes were not is empty.
            [_, inode, name] => {
                fs::hard_link(synced.join(inode), to.join(name)).or_else(|_| fs::write(to.join(name), "")).unwrap()
            }
            _ => panic!("{line:?} is no line of a folder"),
        }
    }
}

/// Flips one bit in the middle of a file.
pub fn flip_a_bit(path: &Path) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let (at, mut byte) = (file.metadata().unwrap().len() / 2, [0]);
    file.read_exact_at(&mut byte, at).and_then(|()| file.write_all_at(&[byte[0] ^ 4], at)).unwrap();
}

pub fn cut_in_half(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(path.metadata().unwrap().len() / 2).unwrap();
}
