//! The QUIC gateway: one pump on each core, each with its own socket and connections.

mod appends;
mod call;
mod mailbox;
mod session;
mod subscriptions;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::num::NonZero;
use std::sync::Arc;
use std::thread::JoinHandle;

use axum::Router;
use fascicle_quic::{Acceptor, Pump, settings};
use tokio::runtime::{Builder, Handle};

use self::session::Session;
use crate::service::Service;

/// What the sessions share.
struct Context {
    service: Service,
    router: Router,
    /// Whatever can wait runs here, so that pumps only move bytes.
    runtime: Handle,
}

/// A port that is bound, and not yet served.
pub struct Sockets {
    sockets: Vec<UdpSocket>,
    address: SocketAddr,
}

impl Sockets {
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

pub struct Gateway {
    pumps: Vec<Pump<Session>>,
    threads: Vec<JoinHandle<()>>,
}

impl Gateway {
    pub fn bind(address: SocketAddr) -> io::Result<Sockets> {
        let sockets = fascicle_quic::bind(address, std::thread::available_parallelism().map_or(1, NonZero::get))?;
        Ok(Sockets { address: sockets[0].local_addr()?, sockets })
    }

    pub fn start(sockets: Sockets, service: Service, router: Router) -> io::Result<Self> {
        let identity = service.log().identity();
        let config = settings::server(identity.resolver());
        let context = Arc::new(Context { service, router, runtime: Handle::current() });
        let mut gateway = Self { pumps: Vec::new(), threads: Vec::new() };
        for socket in sockets.sockets {
            let context = context.clone();
            let session = Box::new(move || Session::new(context.clone()));
            let acceptor = Acceptor { config: config.clone(), secret: identity.key().secret_der().to_vec(), session };
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let (pump, task) = {
                let _entered = runtime.enter();
                Pump::new(socket, Some(acceptor))?
            };
            gateway.pumps.push(pump);
            gateway
                .threads
                .push(std::thread::Builder::new().name("pump".into()).spawn(move || runtime.block_on(task))?);
        }
        Ok(gateway)
    }

    /// Closes every connection, so that its client moves to another node at once.
    pub async fn shutdown(self) {
        drop(self.pumps);
        let _ = tokio::task::spawn_blocking(|| self.threads.into_iter().for_each(|thread| drop(thread.join()))).await;
    }
}
