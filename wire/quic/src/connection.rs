//! One QUIC connection, its one stream, and its session. It is handed the time, and touches no socket.

use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;
use fascicle_wire::frame::{Decoder, PREAMBLE};
use fascicle_wire::{Code, Fault};
use quinn_proto::{ConnectionError, Dir, Event, ReadError, StreamEvent, StreamId, WriteError};

use crate::acks::Debt;
use crate::settings::{PROBE_AFTER, RECEIVE_WINDOW_BYTES, SEND_WINDOW_BYTES};
use crate::{Session, Turn};

/// What one connection may write before the others get their turn: about two full system calls.
const TURN_BYTES: usize = 136 << 10;

/// Buffers that all of a pump's connections share.
#[derive(Default)]
pub(crate) struct Scratch {
    chunks: Vec<Bytes>,
    output: Vec<u8>,
}

pub(crate) struct Connection<S> {
    pub quic: quinn_proto::Connection,
    /// `None` once the connection is over, while QUIC still answers stray packets.
    session: Option<S>,
    waker: Waker,
    stream: Option<StreamId>,
    input: Decoder,
    /// Written by the session, and not yet taken by QUIC.
    unsent: Bytes,
    readable: bool,
    trusted: bool,
    heard_at: Instant,
    /// When we sent something that has had no answer since.
    asked_at: Option<Instant>,
    /// Always empty in a node, which has the usual delay.
    pub debt: Debt,
}

impl<S: Session> Connection<S> {
    pub fn new(quic: quinn_proto::Connection, session: S, waker: Waker, now: Instant) -> Self {
        Self {
            quic,
            session: Some(session),
            waker,
            stream: None,
            input: Decoder::default(),
            unsent: Bytes::from_static(&PREAMBLE),
            readable: false,
            trusted: false,
            heard_at: now,
            asked_at: Some(now),
            debt: Debt::default(),
        }
    }

    pub fn heard(&mut self, packet_bytes: usize, now: Instant) {
        (self.heard_at, self.asked_at) = (now, None);
        if self.quic.side().is_client() {
            self.debt.add(packet_bytes, now);
        }
    }

    /// Takes QUIC's news, and gives the session a turn if it asked for one or has input.
    pub fn step(&mut self, mut wants_turn: bool, now: Instant, scratch: &mut Scratch) {
        while let Some(event) = self.quic.poll() {
            match event {
                Event::Connected if self.quic.side().is_client() => {
                    self.stream = self.quic.streams().open(Dir::Bi);
                    wants_turn = true;
                }
                Event::Stream(StreamEvent::Opened { dir }) => {
                    self.stream = self.stream.or(self.quic.streams().accept(dir));
                    (self.readable, wants_turn) = (true, true);
                }
                Event::Stream(StreamEvent::Readable { .. }) => (self.readable, wants_turn) = (true, true),
                // It queues behind the others, so that a connection with a backlog cannot hog the pump.
                Event::Stream(StreamEvent::Writable { .. }) => self.waker.wake_by_ref(),
                Event::ConnectionLost { reason } => self.end(explain(reason)),
                _ => {}
            }
        }
        if wants_turn && let Err(fault) = self.turn(now, scratch) {
            self.close(fault, now);
        }
    }

    fn turn(&mut self, now: Instant, scratch: &mut Scratch) -> Result<(), Fault> {
        self.flush()?;
        if self.readable && self.session.as_ref().is_some_and(S::wants_input) {
            self.read(&mut scratch.chunks)?;
        }
        let Some(session) = &mut self.session else { return Ok(()) };
        let room = if self.unsent.is_empty() { TURN_BYTES } else { 0 };
        let output = &mut scratch.output;
        output.clear();
        session.turn(Turn { input: &mut self.input, output, room, waker: &self.waker })?;
        if self.readable && session.wants_input() {
            self.waker.wake_by_ref();
        }
        if !self.trusted && session.is_trusted() {
            self.trusted = true;
            self.quic.set_receive_window(RECEIVE_WINDOW_BYTES.into());
        }
        if !output.is_empty() {
            assert!(room > 0, "a session writes only when it has room");
            // One chunk for the whole turn: QUIC scans its unacknowledged chunks for every packet.
            self.unsent = if output.len() > TURN_BYTES / 2 && output.len() > output.capacity() / 2 {
                std::mem::take(output).into()
            } else {
                Bytes::copy_from_slice(output)
            };
            self.asked_at.get_or_insert(now);
            self.flush()?;
        }
        Ok(())
    }

    fn read(&mut self, chunks: &mut Vec<Bytes>) -> Result<(), Fault> {
        let Some(stream) = self.stream else { return Ok(()) };
        let mut stream = self.quic.recv_stream(stream);
        let mut reader = stream.read(true).map_err(Fault::unavailable)?;
        let ended = loop {
            match reader.next(usize::MAX) {
                Ok(Some(chunk)) => chunks.push(chunk.bytes),
                Err(ReadError::Blocked) => break false,
                Ok(None) | Err(ReadError::Reset(_)) => break true,
            }
        };
        // The pump transmits after every step anyway.
        let _ = reader.finalize();
        self.input.feed(chunks);
        chunks.clear();
        self.readable = false;
        if ended { Err(Fault::bad_request("the stream must stay open for as long as the connection")) } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<(), Fault> {
        let Some(stream) = self.stream.filter(|_| !self.unsent.is_empty() && !self.quic.is_closed()) else {
            return Ok(());
        };
        // Bytes that QUIC cannot send soon are better left in the tail, which all subscribers share.
        let window = self.quic.congestion_state().window().saturating_mul(2);
        self.quic.set_send_window(window.clamp(*SEND_WINDOW_BYTES.start(), *SEND_WINDOW_BYTES.end()));
        while !self.unsent.is_empty() {
            match self.quic.send_stream(stream).write_chunks(std::slice::from_mut(&mut self.unsent)) {
                Ok(_) => {}
                Err(WriteError::Blocked) => break,
                Err(error) => return Err(Fault::unavailable(error)),
            }
        }
        Ok(())
    }

    /// When [`Self::expire`] next has something to do.
    pub fn deadline(&mut self) -> Option<Instant> {
        [self.quic.poll_timeout(), self.silence_deadline(), self.debt.due].into_iter().flatten().min()
    }

    fn silence_deadline(&self) -> Option<Instant> {
        let patience = self.session.as_ref()?.patience()?;
        Some(self.asked_at.map_or(self.heard_at + PROBE_AFTER, |asked_at| asked_at + patience + 4 * self.quic.rtt()))
    }

    pub fn expire(&mut self, now: Instant) {
        self.quic.handle_timeout(now);
        if self.debt.due.take_if(|due| *due <= now).is_some() {
            // The acknowledgement rides along.
            self.quic.ping();
        }
        if self.silence_deadline().is_some_and(|deadline| deadline <= now) {
            match self.asked_at.replace(now) {
                None => self.quic.ping(),
                Some(_) => self.close(Fault::unavailable("no answer"), now),
            }
        }
    }

    pub fn close(&mut self, fault: Fault, now: Instant) {
        self.quic.close(now, fault.code.http_status().into(), fault.message.clone().into());
        self.end(fault);
    }

    fn end(&mut self, reason: Fault) {
        (self.input, self.unsent, self.stream) = Default::default();
        if let Some(mut session) = self.session.take() {
            session.closed(reason);
        }
    }
}

fn explain(error: ConnectionError) -> Fault {
    match error {
        ConnectionError::ApplicationClosed(close) => {
            let status = u16::try_from(close.error_code.into_inner()).unwrap_or_default();
            Fault::new(Code::from_http_status(status), String::from_utf8_lossy(&close.reason))
        }
        // QUIC's codes from 0x100 to 0x1ff are TLS alerts. This side raised it, so it did not accept the certificate.
        ConnectionError::TransportError(error) if u64::from(error.code) >> 8 == 1 => Fault::new(
            Code::Unauthorized,
            format_args!("the token does not fit the node's certificate: {}", error.reason),
        ),
        error => Fault::unavailable(error),
    }
}
