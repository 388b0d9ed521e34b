//! Accepts HTTP/1.1 and HTTP/2 connections, and bounds what each can hold.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use hyper::body::Incoming;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::connection::{Connection, Watched};
use super::seldom::seldom;
use super::tls::Tls;
use crate::Service;

/// Connections that have shown no token yet. Further ones wait in the kernel's queue.
const MAX_STRANGERS: usize = 4096;
/// The most that a request's head may take, and that waits in memory for a reader.
const BUFFER_BYTES: usize = 64 << 10;
const MAX_HTTP2_STREAMS: u32 = 1000;
/// How long a connection that is being closed has to finish its answers.
const GRACE: Duration = Duration::from_secs(3);

/// Serves until the service stops, and then until the open requests are answered.
pub async fn serve(listener: TcpListener, mut tls: Option<Tls>, service: Service, router: Router) {
    let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
    let mut connections = JoinSet::new();
    loop {
        let accept = async { (strangers.clone().acquire_owned().await, listener.accept().await) };
        let (place, socket) = tokio::select! {
            () = service.stopping() => break,
            Some(_) = connections.join_next() => continue,
            accepted = accept => match accepted {
                (Ok(place), Ok((socket, _))) => (place, socket),
                (_, failure) => {
                    tracing::warn!(cause = ?failure.err(), "cannot accept a connection");
                    // Out of descriptors, as a rule: trying again at once would spin.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            },
        };
        // A token must not wait for the next one. This fails only on a socket that is already dead.
        socket.set_nodelay(true).ok();
        let connection = Connection::new(service.clone(), place);
        let socket = Watched::new(socket, connection.clone());
        let (service, router) = (service.clone(), router.clone());
        match tls.as_mut().map(Tls::acceptor) {
            None => connections.spawn(converse(socket, connection, service, router)),
            Some(acceptor) => connections.spawn(async move {
                let patience = Duration::from_secs(service.limits().stall_s);
                let handshake = tokio::time::timeout(patience, acceptor.accept(socket));
                tokio::select! {
                    () = service.stopping() => {}
                    shaken = handshake => match shaken {
                        Ok(Ok(socket)) => converse(socket, connection, service, router).await,
                        Ok(Err(error)) => tracing::debug!(%error, "a TLS handshake failed"),
                        Err(_) => tracing::debug!("a TLS handshake stalled"),
                    },
                }
            }),
        };
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

async fn converse(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    connection: Arc<Connection>,
    service: Service,
    router: Router,
) {
    let (router, shared) = (TowerToHyperService::new(router), connection.clone());
    let routes = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(shared.clone());
        shared.clone().work(router.call(request))
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().header_read_timeout(None).max_buf_size(BUFFER_BYTES);
    builder.http2().max_concurrent_streams(MAX_HTTP2_STREAMS).max_send_buf_size(BUFFER_BYTES);
    builder.http2().max_header_list_size(BUFFER_BYTES as u32);
    let mut serving = pin!(builder.serve_connection(TokioIo::new(socket), routes));
    let unwanted = async {
        tokio::select! {
            () = connection.overdue() => {}
            () = service.stopping() => {}
        }
    };
    tokio::select! {
        _ = &mut serving => return,
        () = seldom(unwanted) => {}
    }
    serving.as_mut().graceful_shutdown();
    tokio::time::timeout(GRACE, serving).await.ok();
}
