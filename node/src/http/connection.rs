//! What the server knows of one HTTP connection, in order to close it once it is of no use.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::response::Response;
use fascicle_wire::{Code, Fault};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Sleep, sleep};

use crate::Service;

pub struct Connection {
    service: Service,
    /// A place among the connections that have shown no token yet.
    stranger: Mutex<Option<OwnedSemaphorePermit>>,
    /// Requests whose route has not answered yet.
    working: AtomicUsize,
    moved_bytes: AtomicBool,
    /// The last answer was a refusal, so its request may not have been read to the end.
    has_refused: AtomicBool,
}

impl Connection {
    pub fn new(service: Service, stranger: OwnedSemaphorePermit) -> Arc<Self> {
        let (working, moved_bytes, has_refused) = Default::default();
        Arc::new(Self { service, stranger: Mutex::new(Some(stranger)), working, moved_bytes, has_refused })
    }

    /// Counts the connection among those that have shown a token, if there is room.
    pub fn recognise(&self) -> Result<(), Fault> {
        let mut stranger = self.stranger.lock();
        if stranger.is_some() {
            let (open, limit) = (&self.service.metrics().http_connections, self.service.limits().http_connections);
            open.fetch_update(Relaxed, Relaxed, |open| (open < limit).then_some(open + 1)).map_err(|_| {
                Fault::new(Code::Busy, format_args!("the node is at its limit of {limit} HTTP connections; retry"))
            })?;
            *stranger = None;
        }
        Ok(())
    }

    /// Keeps the connection from counting as idle while `route` runs.
    pub async fn work<E>(self: Arc<Self>, route: impl Future<Output = Result<Response, E>>) -> Result<Response, E> {
        struct Working(Arc<Connection>);
        impl Drop for Working {
            fn drop(&mut self) {
                self.0.working.fetch_sub(1, Relaxed);
                self.0.moved_bytes.store(true, Relaxed);
            }
        }
        self.working.fetch_add(1, Relaxed);
        let working = Working(self);
        route.await.inspect(|response| working.0.has_refused.store(!response.status().is_success(), Relaxed))
    }

    /// Resolves when the connection has shown no token in time, or has been silent for too long.
    pub async fn overdue(&self) {
        /// Looking a few times per period spares each read and write a look at the clock.
        const LOOKS: u32 = 4;
        let limits = self.service.limits();
        sleep(Duration::from_secs(limits.stall_s)).await;
        let mut silent_looks = 0;
        while silent_looks < LOOKS && self.stranger.lock().is_none() {
            sleep(Duration::from_secs(limits.idle_s) / LOOKS).await;
            let is_active = self.moved_bytes.swap(false, Relaxed) || self.working.load(Relaxed) > 0;
            silent_looks = if is_active { 0 } else { silent_looks + 1 };
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.stranger.get_mut().is_none() {
            self.service.metrics().http_connections.fetch_sub(1, Relaxed);
        }
    }
}

/// A socket that tells its connection when bytes move.
pub struct Watched {
    socket: TcpStream,
    connection: Arc<Connection>,
    linger: Option<Pin<Box<Sleep>>>,
}

impl Watched {
    pub fn new(socket: TcpStream, connection: Arc<Connection>) -> Self {
        Self { socket, connection, linger: None }
    }

    fn watch<T>(&mut self, poll: impl FnOnce(Pin<&mut TcpStream>) -> Poll<T>) -> Poll<T> {
        let result = poll(Pin::new(&mut self.socket));
        if result.is_ready() {
            self.connection.moved_bytes.store(true, Relaxed);
        }
        result
    }
}

impl AsyncRead for Watched {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.watch(|socket| socket.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.watch(|socket| socket.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.watch(|socket| socket.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    /// Closing on unread bytes resets the connection, and a client that is still sending its body would see that in
    /// place of the refusal. So what it sends is discarded for a while.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, connection, linger } = self.get_mut();
        if linger.is_none() {
            ready!(Pin::new(&mut *socket).poll_shutdown(cx))?;
        }
        if connection.has_refused.load(Relaxed) {
            let patience = Duration::from_secs(connection.service.limits().stall_s);
            let linger = linger.get_or_insert_with(|| Box::pin(sleep(patience)));
            let mut discarded = [0; 16 << 10];
            while linger.as_mut().poll(cx).is_pending() {
                let mut discarded = ReadBuf::new(&mut discarded);
                ready!(Pin::new(&mut *socket).poll_read(cx, &mut discarded))?;
                if discarded.filled().is_empty() {
                    break;
                }
            }
        }
        Poll::Ready(Ok(()))
    }
}
