//! The node's ports: one number for HTTP and QUIC, and one for its peers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, anyhow};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket};

use crate::Settings;
use crate::quic::{Gateway, Sockets};

pub const PORTS_FILE: &str = "ports.json";
/// Thousands of readers may reconnect at once. The kernel lowers this to its own limit.
const BACKLOG: u32 = 16_384;
/// A port that is free for TCP can be taken for UDP.
const PICKS: usize = 50;

/// The port of the last start, which a port of 0 takes again. The log keeps its own for peers.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Ports {
    pub client: u16,
}

pub struct Listeners {
    pub tcp: TcpListener,
    pub udp: Sockets,
    /// Its port is still 0 if the log is to pick one.
    pub peer: SocketAddr,
}

impl Listeners {
    pub fn bind(settings: &Settings, dir: &Path) -> anyhow::Result<Self> {
        let stored = std::fs::read(dir.join(PORTS_FILE)).ok();
        let last: Ports = stored.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        let listen = settings.listen;
        let (tcp, udp) = match listen.port() {
            0 => bind_pair(SocketAddr::new(listen.ip(), last.client)).or_else(|_| pick_pair(listen)),
            _ => bind_pair(listen),
        }
        .map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => {
                anyhow!("{listen} is in use; stop what listens there, or choose another --listen")
            }
            _ => anyhow!("cannot listen on {listen}: {error}; choose another --listen"),
        })?;
        let peer = match (settings.peer_listen, listen.port()) {
            (Some(peer), _) => peer,
            (None, 0) => listen,
            (None, port) => {
                let next = port.checked_add(1).context("no port follows 65535; choose one with --peer-listen")?;
                SocketAddr::new(listen.ip(), next)
            }
        };
        Ok(Self { tcp, udp, peer })
    }
}

fn pick_pair(any_port: SocketAddr) -> io::Result<(TcpListener, Sockets)> {
    (1..PICKS).find_map(|_| bind_pair(any_port).ok()).map_or_else(|| bind_pair(any_port), Ok)
}

fn bind_pair(address: SocketAddr) -> io::Result<(TcpListener, Sockets)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // The connections of the last run linger for a minute.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let tcp = socket.listen(BACKLOG)?;
    let udp = Gateway::bind(tcp.local_addr()?)?;
    Ok((tcp, udp))
}

/// How a program on this machine reaches a socket that is bound to `address`.
pub fn from_here(address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, address.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, address.port()).into(),
        _ => address,
    }
}
