//! Furnishes new namespaces: a root folder with only what is granted, and a loopback network.

use std::{
    ffi::CString,
    fs, io,
    os::{fd::AsFd, unix::fs::symlink},
    path::{Path, PathBuf},
};

use rustix::{
    mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind_recursive, mount_change, unmount},
    net::{AddressFamily, SocketType, socket},
    process::{Gid, Uid, chdir, pivot_root},
};

use super::{grants::Access, kernel};
use crate::Config;

/// Writable, in memory and the capsule's own, for programs that ignore `TMPDIR`.
pub const MEMORY_FOLDERS: [&str; 2] = ["/tmp", "/dev/shm"];

pub fn flags(config: &Config) -> i32 {
    let network = if config.network { 0 } else { libc::CLONE_NEWNET };
    libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | network
}

/// The user keeps their own ids, so files have the same owner inside and out.
pub fn map_user(uid: Uid, gid: Gid) -> io::Result<()> {
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
    fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))
}

pub fn furnish(config: &Config, grants: &[(PathBuf, Access)]) -> io::Result<()> {
    let root = config.mount_point();
    let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
    let plain = MountFlags::NOSUID | MountFlags::NODEV;
    let size = CString::new(format!("size={}m", config.limits.memory_mib.div_ceil(4)))?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount("tmpfs", &root, "tmpfs", plain, size.as_c_str())?;
    for folder in MEMORY_FOLDERS.into_iter().chain(["/proc"]) {
        fs::create_dir_all(inside(folder.as_ref()))?;
    }
    for (path, access) in grants {
        let target = inside(path);
        if path.is_dir() {
            fs::create_dir_all(&target)?;
        } else if !target.exists() {
            fs::create_dir_all(target.parent().unwrap_or(&root))?;
            fs::File::create(&target)?;
        }
        mount_bind_recursive(path, &target)?;
        // A device can still be written through a read-only mount, but its mode cannot be changed.
        if *access != Access::Write {
            kernel::make_read_only(&target)?;
        }
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), root.join("dev").join(name))?;
    }
    // Read-only, because root needs no capability to write to `/proc/sys`.
    mount("proc", root.join("proc"), "proc", plain | MountFlags::NOEXEC | MountFlags::RDONLY, None)?;
    chdir(&root)?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    chdir("/")?;
    if !config.network {
        kernel::raise_loopback(socket(AddressFamily::INET, SocketType::DGRAM, None)?.as_fd())?;
    }
    Ok(())
}
