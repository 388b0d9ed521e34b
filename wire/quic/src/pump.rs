//! The task that drives a socket and its connections.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam::queue::SegQueue;
use fascicle_wire::Fault;
use futures_util::task::AtomicWaker;
use quinn_proto::{ClientConfig, ConnectionHandle, DatagramEvent, Endpoint, EndpointConfig, Incoming, ServerConfig};
use quinn_udp::BATCH_SIZE;
use tokio::runtime::Handle;
use tokio::time::Sleep;

use crate::Session;
use crate::acks::Debt;
use crate::connection::{Connection, Scratch};
use crate::settings::{self, MAX_CONNECTIONS, MAX_UNPROVEN_HANDSHAKES};
use crate::socket::{self, Socket};
use crate::timers::{Armed, Timers};

/// How many woken connections are served before the socket is read again.
const TURNS_PER_ROUND: usize = 24;
/// How many full batches are read before woken connections are served again.
const READS_PER_ROUND: usize = 4;
/// How long a busy pump keeps its thread from other tasks.
const YIELD_AFTER: Duration = Duration::from_micros(500);

/// What a pump needs in order to accept connections.
pub struct Acceptor<S> {
    pub config: ServerConfig,
    /// The same at each start of a node, and known to nobody else.
    pub secret: Vec<u8>,
    pub session: Box<dyn FnMut() -> S + Send>,
}

/// A handle to a pump. Dropping it closes every connection and ends the pump.
pub struct Pump<S> {
    inbox: Arc<Inbox>,
    dials: Arc<SegQueue<Dial<S>>>,
}

struct Dial<S> {
    config: ClientConfig,
    address: SocketAddr,
    session: S,
}

/// How other threads reach the pump.
#[derive(Default)]
struct Inbox {
    /// Holds each connection at most once.
    woken: SegQueue<ConnectionHandle>,
    stopped: AtomicBool,
    pump: AtomicWaker,
    /// The pump waits, and nobody is about to wake it.
    asleep: AtomicBool,
    /// Only a node can count on its runtimes to go on running.
    is_node: bool,
}

impl Inbox {
    /// In a node, the runtime that has news first finishes what else is ready. One round of commits then makes one
    /// packet for each connection, rather than one for each shard.
    fn rouse(self: &Arc<Self>) {
        if !self.asleep.swap(false, Ordering::AcqRel) {
            return;
        }
        let alarm = Alarm(self.clone());
        if self.is_node
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async {
                tokio::task::yield_now().await;
                drop(alarm);
            });
        }
    }
}

/// Wakes the pump when it is dropped.
struct Alarm(Arc<Inbox>);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.pump.wake();
    }
}

/// A session's waker.
struct Signal {
    handle: ConnectionHandle,
    queued: AtomicBool,
    inbox: Arc<Inbox>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, Ordering::AcqRel) {
            self.inbox.woken.push(self.handle);
            self.inbox.rouse();
        }
    }
}

impl<S: Session> Pump<S> {
    /// Returns the handle, and the future to run on the current runtime.
    pub fn new(
        socket: std::net::UdpSocket,
        acceptor: Option<Acceptor<S>>,
    ) -> io::Result<(Self, impl Future<Output = ()> + Send + use<S>)> {
        let socket = Socket::new(socket)?;
        let config =
            acceptor.as_ref().map_or_else(EndpointConfig::default, |acceptor| settings::endpoint(&acceptor.secret));
        let server = acceptor.as_ref().map(|acceptor| Arc::new(acceptor.config.clone()));
        let inbox = Arc::new(Inbox { is_node: acceptor.is_some(), ..Inbox::default() });
        let handle = Self { inbox, dials: Arc::default() };
        let driver = Driver {
            endpoint: Endpoint::new(Arc::new(config), server, !socket.may_fragment(), None),
            socket,
            acceptor,
            inbox: handle.inbox.clone(),
            dials: handle.dials.clone(),
            slots: Vec::new(),
            handshakes: 0,
            timers: Timers::default(),
            scratch: Scratch::default(),
            packets: Vec::new(),
        };
        // The pump yields by the clock, so tokio need not also count what its sessions poll.
        Ok((handle, tokio::task::unconstrained(driver.run())))
    }

    /// Opens a connection. If that fails, the session is told as it would be later.
    pub fn connect(&self, config: ClientConfig, address: SocketAddr, session: S) {
        self.dials.push(Dial { config, address, session });
        self.inbox.pump.wake();
    }
}

impl<S> Drop for Pump<S> {
    fn drop(&mut self) {
        self.inbox.stopped.store(true, Ordering::Release);
        self.inbox.pump.wake();
    }
}

struct Slot<S> {
    connection: Connection<S>,
    signal: Arc<Signal>,
    armed: Armed,
    handshaking: bool,
}

struct Driver<S> {
    socket: Socket,
    endpoint: Endpoint,
    acceptor: Option<Acceptor<S>>,
    inbox: Arc<Inbox>,
    dials: Arc<SegQueue<Dial<S>>>,
    /// By handle.
    slots: Vec<Option<Box<Slot<S>>>>,
    handshakes: usize,
    timers: Timers,
    scratch: Scratch,
    packets: Vec<u8>,
}

impl<S: Session> Driver<S> {
    async fn run(mut self) {
        let mut sleep = pin!(tokio::time::sleep(Duration::ZERO));
        let mut yielded_at = Instant::now();
        while !self.inbox.stopped.load(Ordering::Acquire) {
            let was_idle = self.inbox.woken.is_empty();
            let mut messages = if was_idle { self.wait(sleep.as_mut()).await } else { self.socket.receive_now() };
            for read in 1.. {
                self.receive(messages).await;
                if messages < BATCH_SIZE || read == READS_PER_ROUND {
                    break;
                }
                messages = self.socket.receive_now();
            }
            self.expire().await;
            while let Some(dial) = self.dials.pop() {
                self.dial(dial);
            }
            // A session that wakes itself waits for the next round.
            for _ in 0..self.inbox.woken.len().min(TURNS_PER_ROUND) {
                let Some(handle) = self.inbox.woken.pop() else { break };
                let Some(slot) = self.slot(handle) else { continue };
                slot.signal.queued.swap(false, Ordering::AcqRel);
                self.serve(handle, true).await;
            }
            if yielded_at.elapsed() > YIELD_AFTER {
                tokio::task::yield_now().await;
                yielded_at = Instant::now();
            }
        }
        for index in 0..self.slots.len() {
            if let Some(slot) = &mut self.slots[index] {
                slot.connection.close(Fault::unavailable("the other side is shutting down"), Instant::now());
                self.serve(ConnectionHandle(index), false).await;
            }
        }
    }

    /// Waits until there is anything to do, and returns how many messages arrived.
    async fn wait(&mut self, mut sleep: Pin<&mut Sleep>) -> usize {
        let deadline = self.timers.next().map(tokio::time::Instant::from_std);
        // Waking early for a timer that has since moved costs less than moving the sleep each time.
        if let Some(deadline) = deadline.filter(|deadline| sleep.is_elapsed() || *deadline < sleep.deadline()) {
            sleep.as_mut().reset(deadline);
        }
        let woken = poll_fn(|cx| {
            self.inbox.pump.register(cx.waker());
            self.inbox.asleep.swap(true, Ordering::AcqRel);
            if let Poll::Ready(messages) = self.socket.poll_receive(cx) {
                return Poll::Ready(messages);
            }
            let called =
                !self.inbox.woken.is_empty() || !self.dials.is_empty() || self.inbox.stopped.load(Ordering::Acquire);
            if called || (deadline.is_some() && sleep.as_mut().poll(cx).is_ready()) {
                Poll::Ready(0)
            } else {
                Poll::Pending
            }
        });
        let messages = woken.await;
        self.inbox.asleep.store(false, Ordering::Release);
        messages
    }

    async fn receive(&mut self, messages: usize) {
        // Consecutive packets of one connection are answered together.
        let mut touched = None;
        for index in 0..messages {
            let now = Instant::now();
            let (meta, mut message) = self.socket.message(index);
            while !message.is_empty() {
                let packet = message.split_to(meta.stride.clamp(1, message.len()));
                let packet_bytes = packet.len();
                self.packets.clear();
                let handle = match self.endpoint.handle(
                    now,
                    meta.addr,
                    meta.dst_ip,
                    socket::ecn(&meta),
                    packet,
                    &mut self.packets,
                ) {
                    Some(DatagramEvent::ConnectionEvent(handle, event)) => self.slot(handle).map(|slot| {
                        slot.connection.quic.handle_event(event);
                        slot.connection.heard(packet_bytes, now);
                        handle
                    }),
                    Some(DatagramEvent::NewConnection(incoming)) => self.accept(incoming, now).await,
                    Some(DatagramEvent::Response(transmit)) => {
                        self.socket.send(&transmit, &self.packets).await;
                        None
                    }
                    None => None,
                };
                if let Some(handle) = handle
                    && let Some(previous) = touched.replace(handle).filter(|previous| *previous != handle)
                {
                    self.serve(previous, false).await;
                }
            }
        }
        if let Some(handle) = touched {
            self.serve(handle, false).await;
        }
    }

    async fn accept(&mut self, incoming: Incoming, now: Instant) -> Option<ConnectionHandle> {
        let crowded = self.handshakes >= MAX_UNPROVEN_HANDSHAKES;
        let response = match &mut self.acceptor {
            Some(_) if crowded && incoming.may_retry() => self.endpoint.retry(incoming, &mut self.packets).ok(),
            Some(acceptor) if self.endpoint.open_connections() < MAX_CONNECTIONS => {
                match self.endpoint.accept(incoming, now, &mut self.packets, None) {
                    Ok((handle, quic)) => {
                        let session = (acceptor.session)();
                        self.insert(handle, quic, session, now);
                        return Some(handle);
                    }
                    Err(error) => error.response,
                }
            }
            _ => Some(self.endpoint.refuse(incoming, &mut self.packets)),
        };
        self.socket.send(&response?, &self.packets).await;
        None
    }

    fn dial(&mut self, Dial { config, address, mut session }: Dial<S>) {
        let now = Instant::now();
        // The certificate is checked against the cluster's CA, whatever its name.
        match self.endpoint.connect(now, config, address, "fascicle") {
            Ok((handle, quic)) => self.insert(handle, quic, session, now),
            Err(error) => session.closed(Fault::unavailable(error)),
        }
    }

    fn insert(&mut self, handle: ConnectionHandle, quic: quinn_proto::Connection, session: S, now: Instant) {
        let signal = Arc::new(Signal { handle, queued: AtomicBool::new(false), inbox: self.inbox.clone() });
        signal.wake_by_ref();
        let connection = Connection::new(quic, session, Waker::from(signal.clone()), now);
        if self.slots.len() <= handle.0 {
            self.slots.resize_with(handle.0 + 1, || None);
        }
        self.slots[handle.0] = Some(Box::new(Slot { connection, signal, armed: Armed::default(), handshaking: true }));
        self.handshakes += 1;
    }

    fn slot(&mut self, handle: ConnectionHandle) -> Option<&mut Slot<S>> {
        self.slots.get_mut(handle.0)?.as_deref_mut()
    }

    async fn expire(&mut self) {
        let now = Instant::now();
        while let Some((deadline, handle)) = self.timers.pop(now) {
            let Some(Some(slot)) = self.slots.get_mut(handle.0) else { continue };
            if !slot.armed.fire(deadline) {
                continue;
            }
            match slot.connection.deadline() {
                Some(deadline) if deadline > now => self.timers.arm(handle, &mut slot.armed, deadline),
                _ => {
                    slot.connection.expire(now);
                    self.serve(handle, false).await;
                }
            }
        }
    }

    /// Steps a connection, sends what it has, and sets its timer.
    async fn serve(&mut self, handle: ConnectionHandle, woken: bool) {
        let Some(Some(slot)) = self.slots.get_mut(handle.0) else { return };
        let now = Instant::now();
        slot.connection.step(woken, now, &mut self.scratch);
        let quic = &mut slot.connection.quic;
        while let Some(event) = quic.poll_endpoint_events() {
            if let Some(answer) = self.endpoint.handle_event(handle, event) {
                quic.handle_event(answer);
            }
        }
        self.packets.clear();
        while let Some(transmit) = quic.poll_transmit(now, self.socket.max_segments(), &mut self.packets) {
            self.socket.send(&transmit, &self.packets).await;
            self.packets.clear();
            slot.connection.debt = Debt::default();
        }
        if slot.handshaking && !quic.is_handshaking() {
            slot.handshaking = false;
            self.handshakes -= 1;
        }
        if quic.is_drained() {
            self.slots[handle.0] = None;
        } else if let Some(deadline) = slot.connection.deadline() {
            self.timers.arm(handle, &mut slot.armed, deadline);
        }
    }
}
