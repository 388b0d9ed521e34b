//! Without namespaces, a few calls are harmless or not depending on what they name: `chmod`, `listen`, `connect` and, on
//! older kernels, signals. seccomp holds them up, and the supervisor decides.
//!
//! It performs a call itself, on its own copy of the arguments, since the caller could change its memory after a check.

use std::{
    collections::VecDeque,
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, BufRead, BufReader},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, PermissionsExt},
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
    net::{
        AddressFamily,
        sockopt::{Timeout, set_socket_timeout, socket_domain, socket_timeout},
    },
    process::{Pid, PidfdFlags, PidfdGetfdFlags, getpgid, pidfd_getfd, pidfd_open},
};

use super::{kernel, syscalls, tree};

const MAX_LISTENERS: usize = 4096;

/// A server with a full backlog must not keep the supervisor from its other duties.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Broker {
    pub listener: OwnedFd,
    launcher: Pid,
    writable: [PathBuf; 3],
    /// The inodes of the sockets on which the capsule has listened.
    servers: VecDeque<u64>,
}

enum Outcome {
    Done,
    /// The kernel runs the call, under Landlock.
    Proceed,
}

impl Broker {
    pub fn new(listener: OwnedFd, launcher: Pid, writable: [PathBuf; 3]) -> Self {
        Self { listener, launcher, writable, servers: VecDeque::new() }
    }

    pub fn serve_one(&mut self) {
        // Receiving and answering fail when a signal has taken the caller away.
        let Ok(call) = kernel::next_held_call(self.listener.as_fd()) else { return };
        let (error, flags) = match self.decide(&call) {
            Ok(Outcome::Done) => (0, 0),
            Ok(Outcome::Proceed) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Err(error) => (-error.raw_os_error().unwrap_or(libc::EPERM), 0),
        };
        let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
        let _ = kernel::answer_held_call(self.listener.as_fd(), answer);
    }

    fn decide(&mut self, call: &libc::seccomp_notif) -> io::Result<Outcome> {
        let thread = Pid::from_raw(call.pid as i32).ok_or(Errno::SRCH)?;
        let caller = Caller(tree::status_field(thread, "Tgid").and_then(Pid::from_raw).ok_or(Errno::SRCH)?);
        let [first, second, third, ..] = call.data.args;
        match call.data.nr.into() {
            libc::SYS_fchmod => self.chmod(&caller.folder(first as i32), second),
            libc::SYS_fchmodat => self.chmod(&caller.path(first as i32, second)?, third),
            call if syscalls::old::CHMOD.contains(&call) => self.chmod(&caller.path(libc::AT_FDCWD, first)?, second),
            libc::SYS_listen => self.listen(caller.descriptor(first)?, second as i32),
            libc::SYS_connect => match caller.address(second)? {
                Some(address) => self.connect(caller.descriptor(first)?, address),
                None => Ok(Outcome::Proceed),
            },
            _ => self.signal(caller.0, first as i32),
        }
    }

    fn chmod(&self, path: &Path, mode: u64) -> io::Result<Outcome> {
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let pinned = format!("/proc/self/fd/{}", file.as_raw_fd());
        let real = fs::read_link(&pinned)?;
        if !self.writable.iter().any(|folder| real.starts_with(folder)) {
            return Err(Errno::PERM.into());
        }
        fs::set_permissions(pinned, Permissions::from_mode(mode as u32 & 0o1777))?;
        Ok(Outcome::Done)
    }

    fn listen(&mut self, socket: OwnedFd, backlog: i32) -> io::Result<Outcome> {
        let inode = rustix::fs::fstat(&socket)?.st_ino;
        if socket_domain(&socket)? != AddressFamily::UNIX && !self.servers.contains(&inode) {
            kernel::tie_to_loopback(socket.as_fd())?;
            self.servers.truncate(MAX_LISTENERS);
            self.servers.push_front(inode);
        }
        rustix::net::listen(&socket, backlog)?;
        Ok(Outcome::Done)
    }

    fn connect(&self, socket: OwnedFd, address: SocketAddr) -> io::Result<Outcome> {
        let ip = address.ip().to_canonical();
        if !ip.is_loopback() && !ip.is_unspecified() {
            return Err(Errno::NETUNREACH.into());
        }
        let listeners = listeners_on(address.port());
        if listeners.is_empty() || listeners.iter().any(|inode| !self.servers.contains(inode)) {
            return Err(Errno::CONNREFUSED.into());
        }
        let timeout = socket_timeout(&socket, Timeout::Send)?;
        set_socket_timeout(&socket, Timeout::Send, Some(CONNECT_TIMEOUT))?;
        let connected = rustix::net::connect(&socket, &address);
        set_socket_timeout(&socket, Timeout::Send, timeout)?;
        Ok(connected.map(|()| Outcome::Done)?)
    }

    /// The target is a number, which the caller cannot change, so the kernel may go on with it.
    fn signal(&self, caller: Pid, target: i32) -> io::Result<Outcome> {
        let ours = tree::walk(tree::children(self.launcher), drop);
        let allowed = match Pid::from_raw(target.saturating_abs()) {
            None => ours.contains(&caller),
            Some(group) if target < 0 => ours.iter().any(|pid| getpgid(Some(*pid)) == Ok(group)),
            Some(thread) => {
                ours.contains(&tree::status_field(thread, "Tgid").and_then(Pid::from_raw).ok_or(Errno::SRCH)?)
            }
        };
        if allowed { Ok(Outcome::Proceed) } else { Err(Errno::PERM.into()) }
    }
}

/// The inodes of all the host's TCP sockets that listen on `port`.
fn listeners_on(port: u16) -> Vec<u64> {
    let (mut inodes, port) = (Vec::new(), format!(":{port:04X}"));
    for table in ["/proc/net/tcp", "/proc/net/tcp6"].map(File::open).into_iter().flatten() {
        for line in BufReader::new(table).lines().skip(1).map_while(Result::ok) {
            // The kernel lists the sockets that listen, state 0A, before all others.
            let [_, local, _, "0A", _, _, _, _, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                break;
            };
            if local.ends_with(&port) {
                inodes.push(inode.parse().unwrap_or(0));
            }
        }
    }
    inodes
}

struct Caller(Pid);

impl Caller {
    fn descriptor(&self, fd: u64) -> io::Result<OwnedFd> {
        Ok(pidfd_getfd(pidfd_open(self.0, PidfdFlags::empty())?, fd as i32, PidfdGetfdFlags::empty())?)
    }

    /// Zeros stand for what lies past the end of the mapping.
    fn memory<const N: usize>(&self, address: u64) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        File::open(format!("/proc/{}/mem", self.0))?.read_at(&mut bytes, address)?;
        Ok(bytes)
    }

    fn folder(&self, fd: i32) -> PathBuf {
        if fd == libc::AT_FDCWD { format!("/proc/{}/cwd", self.0) } else { format!("/proc/{}/fd/{fd}", self.0) }.into()
    }

    fn path(&self, folder: i32, address: u64) -> io::Result<PathBuf> {
        let bytes = self.memory::<4096>(address)?;
        let path = Path::new(OsStr::from_bytes(bytes.split(|byte| *byte == 0).next().unwrap_or_default()));
        Ok(match path.strip_prefix("/proc/self") {
            Ok(own) => Path::new("/proc").join(self.0.to_string()).join(own),
            Err(_) => self.folder(folder).join(path),
        })
    }

    /// `None` for anything but an internet address.
    fn address(&self, address: u64) -> io::Result<Option<SocketAddr>> {
        let bytes = self.memory::<24>(address)?;
        let ip = match u16::from_ne_bytes([bytes[0], bytes[1]]).into() {
            libc::AF_INET => Ipv4Addr::new(bytes[4], bytes[5], bytes[6], bytes[7]).into(),
            libc::AF_INET6 => IpAddr::from(std::array::from_fn::<u8, 16, _>(|index| bytes[8 + index])),
            _ => return Ok(None),
        };
        Ok(Some(SocketAddr::new(ip, u16::from_be_bytes([bytes[2], bytes[3]]))))
    }
}
