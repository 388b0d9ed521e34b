//! Small messages with file descriptors, between the node, the supervisor and the launcher.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, IoSlice, IoSliceMut, Read, Seek, Write},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    net::{
        AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
        SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
    },
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Exit, Role, Tier};

const MAX_MESSAGE_BYTES: usize = 4096;
const MAX_DESCRIPTORS: usize = 6;

/// From the node, on the lifeline.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// With a parcel of the `Config`, then the lease if there is one.
    Configure,
    /// With a status socket, a parcel of a [`Launch`], stdin, stdout, stderr and, for a shell, the file for its state.
    Spawn,
    /// With a status socket and the worker's end of its connection.
    Worker(Role),
}

/// To the node, on the status socket of one process. The node kills the process by closing that socket.
#[derive(Serialize, Deserialize)]
pub enum Status {
    Started { pid: i32, tier: Tier },
    Failed(String),
    Lapsed,
    Exited(Exit),
}

/// From the node, on a status socket: ask the process to end, then kill it.
#[derive(Serialize, Deserialize)]
pub struct Terminate;

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub script: String,
    pub cwd: PathBuf,
    pub env: BTreeMap<String, String>,
}

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds)), "too many descriptors");
    sendmsg(socket, &[IoSlice::new(&serde_json::to_vec(message)?)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// A closed socket is an error.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [0; MAX_MESSAGE_BYTES];
    let length = recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            fds.extend(received);
        }
    }
    Ok((serde_json::from_slice(&bytes[..length])?, fds))
}

pub fn memory_file() -> io::Result<File> {
    Ok(memfd_create(c"capsule", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

/// A value too large for a message travels as a file in memory.
pub fn parcel(value: &impl Serialize) -> io::Result<File> {
    let mut file = memory_file()?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.rewind()?;
    Ok(file)
}

pub fn unpack<T: DeserializeOwned>(parcel: OwnedFd) -> io::Result<T> {
    let mut bytes = Vec::new();
    File::from(parcel).read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}
