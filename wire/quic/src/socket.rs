//! A UDP socket that sends and receives many packets in one system call.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use quinn_proto::{EcnCodepoint, Transmit};
use quinn_udp::{BATCH_SIZE, RecvMeta, UdpSocketState};
use socket2::{Domain, Type};
use tokio::io::Interest;

/// The kernel may grant less: `net.core.rmem_max` and `wmem_max` cap it.
const KERNEL_BUFFER_BYTES: usize = 4 << 20;
/// The kernel joins the packets of one sender up to this size.
const MESSAGE_BYTES: usize = 64 << 10;
/// As many packets of 1,452 bytes as fit in one message.
const MAX_SEGMENTS: usize = 44;

/// Binds `count` sockets to one address. The kernel spreads senders over them.
pub fn bind(mut address: SocketAddr, count: usize) -> io::Result<Vec<std::net::UdpSocket>> {
    let mut sockets = Vec::with_capacity(count);
    for index in 0..count {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        socket.set_recv_buffer_size(KERNEL_BUFFER_BYTES)?;
        socket.set_send_buffer_size(KERNEL_BUFFER_BYTES)?;
        socket.set_nonblocking(true)?;
        // The first socket binds alone, so that it fails if another node has the port.
        socket.set_reuse_port(index > 0)?;
        socket.bind(&address.into())?;
        socket.set_reuse_port(count > 1)?;
        let socket = std::net::UdpSocket::from(socket);
        address = socket.local_addr()?;
        sockets.push(socket);
    }
    Ok(sockets)
}

pub(crate) struct Socket {
    io: tokio::net::UdpSocket,
    state: UdpSocketState,
    buffer: Box<[u8]>,
    metas: [RecvMeta; BATCH_SIZE],
}

impl Socket {
    pub fn new(socket: std::net::UdpSocket) -> io::Result<Self> {
        Ok(Self {
            state: UdpSocketState::new((&socket).into())?,
            io: tokio::net::UdpSocket::from_std(socket)?,
            buffer: vec![0; BATCH_SIZE * MESSAGE_BYTES].into(),
            metas: [RecvMeta::default(); BATCH_SIZE],
        })
    }

    pub fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }

    pub fn max_segments(&self) -> usize {
        self.state.max_gso_segments().min(MAX_SEGMENTS)
    }

    /// Asks the kernel, whatever the runtime last heard from it, and returns how many messages arrived.
    pub fn receive_now(&mut self) -> usize {
        // An error here is about one packet, as when an earlier one was refused, and QUIC copes with loss.
        receive(&self.io, &self.state, &mut self.buffer, &mut self.metas).unwrap_or(0)
    }

    pub fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        loop {
            if ready!(self.io.poll_recv_ready(cx)).is_err() {
                // The runtime is shutting down.
                return Poll::Pending;
            }
            let attempt = || receive(&self.io, &self.state, &mut self.buffer, &mut self.metas);
            if let Ok(count) = self.io.try_io(Interest::READABLE, attempt) {
                return Poll::Ready(count);
            }
        }
    }

    /// One of the messages last received: packets of `stride` bytes, of which the last may be shorter.
    pub fn message(&self, index: usize) -> (RecvMeta, BytesMut) {
        let meta = self.metas[index];
        (meta, self.buffer[index * MESSAGE_BYTES..][..meta.len].into())
    }

    pub async fn send(&self, transmit: &Transmit, packets: &[u8]) {
        let transmit = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| quinn_udp::EcnCodepoint::from_bits(ecn as u8)),
            contents: &packets[..transmit.size],
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        // This fails only when the kernel's buffer is full. Any other failure counts as a lost packet.
        let attempt = || self.state.send((&self.io).into(), &transmit);
        if attempt().is_err() {
            let _ = self.io.async_io(Interest::WRITABLE, attempt).await;
        }
    }
}

pub(crate) fn ecn(meta: &RecvMeta) -> Option<EcnCodepoint> {
    meta.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8))
}

fn receive(
    io: &tokio::net::UdpSocket,
    state: &UdpSocketState,
    buffer: &mut [u8],
    metas: &mut [RecvMeta],
) -> io::Result<usize> {
    let mut parts = buffer.chunks_mut(MESSAGE_BYTES);
    let mut parts: [_; BATCH_SIZE] = std::array::from_fn(|_| IoSliceMut::new(parts.next().unwrap_or_default()));
    state.recv(io.into(), &mut parts, metas)
}
