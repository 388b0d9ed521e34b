//! The system calls that have no safe wrapper. Forking is sound because the supervisor never starts a thread.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    io, mem,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    panic::{self, AssertUnwindSafe},
    path::Path,
    process::Command,
    ptr,
    time::Duration,
};

use rustix::process::{Pid, Signal, getpid, set_child_subreaper, set_parent_process_death_signal, setsid};
use seccompiler::sock_filter;

fn checked(result: impl Into<i64>) -> io::Result<i64> {
    let result = result.into();
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Closes every descriptor but the standard three. No owner of one may be used or dropped afterwards.
pub fn close_inherited() -> io::Result<()> {
    // SAFETY: it is called only at the start of a process, which never returns to the frames that own descriptors.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) }).map(drop)
}

/// Runs `child` in a copy of this process, in new `namespaces`, with `socket` and no other descriptor of
/// ours. A copy starts faster than a new program, and shares the pages that loading this one has dirtied.
pub fn fork(namespaces: i32, socket: BorrowedFd<'_>, child: impl FnOnce(OwnedFd) -> io::Result<()>) -> io::Result<Pid> {
    // SAFETY: with one thread no lock is held across the copy. Without a new stack, `clone` behaves as `fork`.
    let pid =
        checked(unsafe { libc::syscall(libc::SYS_clone, (namespaces | libc::SIGCHLD) as libc::c_long, 0, 0, 0, 0) })?;
    if let Some(pid) = Pid::from_raw(pid as i32) {
        return Ok(pid);
    }
    let result = panic::catch_unwind(AssertUnwindSafe(|| {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // SAFETY: both descriptors are open.
        checked(unsafe { libc::dup2(socket.as_raw_fd(), 0) })?;
        close_inherited()?;
        // SAFETY: nothing else in the copy uses its stdin.
        child(unsafe { OwnedFd::from_raw_fd(0) })
    }));
    // SAFETY: it ends the copy without running the destructors of the original.
    unsafe { libc::_exit(i32::from(!matches!(result, Ok(Ok(()))))) }
}

fn child_signal(how: i32) -> io::Result<libc::sigset_t> {
    // SAFETY: a zeroed set is valid, and the pointers are to that local.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGCHLD);
        checked(libc::sigprocmask(how, &set, ptr::null_mut()))?;
        Ok(set)
    }
}

/// Children that exit leave no zombie.
pub fn forget_children() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// A descriptor that is readable when a child has exited.
pub fn child_exits() -> io::Result<OwnedFd> {
    let set = child_signal(libc::SIG_BLOCK)?;
    // SAFETY: the set is initialised, and the new descriptor has no other owner.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        Ok(OwnedFd::from_raw_fd(checked(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))? as RawFd))
    }
}

/// Makes the command a session of its own and the reaper of its orphans, so that all it starts stays below it while it
/// runs, `setsid` or not. `extra` is a descriptor and the number that it gets there.
pub fn isolate(command: &mut Command, extra: Option<(RawFd, RawFd)>) {
    let prepare = move || {
        setsid()?;
        set_child_subreaper(Some(getpid()))?;
        child_signal(libc::SIG_UNBLOCK)?;
        if let Some((from, to)) = extra {
            // SAFETY: the caller keeps `from` open, and the program is about to be replaced.
            checked(unsafe { libc::dup2(from, to).min(libc::fcntl(to, libc::F_SETFD, 0)) })?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(prepare) };
}

/// Makes a mount and all below it read-only.
pub fn make_read_only(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let attributes: [u64; 4] = [libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID, 0, 0, 0];
    let (flags, size) = (libc::AT_RECURSIVE, size_of_val(&attributes));
    // SAFETY: the array has the layout of `struct mount_attr`, and both pointers outlive the call.
    checked(unsafe { libc::syscall(libc::SYS_mount_setattr, libc::AT_FDCWD, path.as_ptr(), flags, &attributes, size) })
        .map(drop)
}

pub fn raise_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: a zeroed request is valid, and it outlives the call.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        checked(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)).map(drop)
    }
}

/// Without a capability, a socket that is tied to a device cannot be untied.
pub fn tie_to_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    let name = c"lo".as_ptr().cast();
    // SAFETY: the name is three bytes long.
    checked(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name, 3) }).map(drop)
}

/// The version of Landlock that the kernel offers, or 0.
pub fn landlock_version() -> i64 {
    // SAFETY: with this flag the call reads no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0usize, 1) }.max(0)
}

/// Installs a seccomp filter, and returns the descriptor on which the calls that it holds up arrive.
pub fn install_with_listener(filter: &[sock_filter]) -> io::Result<OwnedFd> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
    let (operation, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: both `sock_filter` types have the kernel's layout, and the new descriptor has no other owner.
    unsafe { Ok(OwnedFd::from_raw_fd(checked(libc::syscall(libc::SYS_seccomp, operation, flags, &program))? as RawFd)) }
}

pub fn next_held_call(listener: BorrowedFd<'_>) -> io::Result<libc::seccomp_notif> {
    // SAFETY: the kernel wants a zeroed structure, and fills it.
    unsafe {
        let mut call = mem::zeroed();
        checked(libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call))?;
        Ok(call)
    }
}

pub fn answer_held_call(listener: BorrowedFd<'_>, answer: libc::seccomp_notif_resp) -> io::Result<()> {
    // SAFETY: the answer outlives the call.
    checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) }).map(drop)
}

/// A clock that all processes share, and that counts time spent suspended.
pub fn since_boot() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn fill_random(bytes: &mut [u8]) -> io::Result<()> {
    // SAFETY: the pointer and the length are those of one slice. Requests of this size are never cut short.
    bytes
        .chunks_mut(256)
        .try_for_each(|part| checked(unsafe { libc::getentropy(part.as_mut_ptr().cast(), part.len()) }).map(drop))
}
