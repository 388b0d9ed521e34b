//! What the server knows of one HTTP connection, in order to close it once it is of no use.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};
use std::time::Duration;

use fascicle_wire::{Code, Fault};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::Service;

pub struct Connection {
    service: Service,
    /// A place among the connections that have shown no token yet.
    stranger: Mutex<Option<OwnedSemaphorePermit>>,
    /// Requests whose route has not answered yet.
    working: AtomicUsize,
    moved_bytes: AtomicBool,
}

impl Connection {
    pub fn new(service: Service, stranger: OwnedSemaphorePermit) -> Arc<Self> {
        let stranger = Mutex::new(Some(stranger));
        Arc::new(Self { service, stranger, working: AtomicUsize::new(0), moved_bytes: AtomicBool::new(false) })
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
    pub async fn work<T>(self: Arc<Self>, route: impl Future<Output = T>) -> T {
        struct Working(Arc<Connection>);
        impl Drop for Working {
            fn drop(&mut self) {
                self.0.working.fetch_sub(1, Relaxed);
                self.0.moved_bytes.store(true, Relaxed);
            }
        }
        self.working.fetch_add(1, Relaxed);
        let _working = Working(self);
        route.await
    }

    /// Resolves when the connection has shown no token in time, or has been silent for too long.
    pub async fn overdue(&self) {
        /// Looking a few times per period spares each read and write a look at the clock.
        const LOOKS: u32 = 4;
        let limits = self.service.limits();
        tokio::time::sleep(Duration::from_secs(limits.stall_s)).await;
        let mut silent_looks = 0;
        while silent_looks < LOOKS && self.stranger.lock().is_none() {
            tokio::time::sleep(Duration::from_secs(limits.idle_s) / LOOKS).await;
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
pub struct Watched(pub TcpStream, pub Arc<Connection>);

impl Watched {
    fn watch<T>(&mut self, poll: impl FnOnce(Pin<&mut TcpStream>) -> Poll<T>) -> Poll<T> {
        let result = poll(Pin::new(&mut self.0));
        if result.is_ready() {
            self.1.moved_bytes.store(true, Relaxed);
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
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
