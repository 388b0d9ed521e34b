//! QUIC between the nodes of a cluster, on an endpoint of its own. It knows who may talk, and not what they say.

mod accept;
mod exchange;
mod greeting;
mod link;
#[cfg(test)]
mod tests;
mod tls;

use std::net::UdpSocket;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fascicle_quic::pinned::Fingerprint;
use fascicle_wire::{Code, Fault};
use foldhash::HashMap;
use futures_util::FutureExt;
use parking_lot::Mutex;
use quinn::{ClientConfig, Connection, Endpoint, EndpointConfig, TokioRuntime};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;

pub(crate) use self::accept::{Host, removed};
pub(crate) use self::exchange::Exchange;
pub(crate) use self::greeting::{Application, VERSION};
use self::greeting::{Greeting, Purpose};
use self::link::Link;
pub(crate) use self::link::{Lane, SILENCE};
pub(crate) use self::tls::key_digest;
use crate::NodeId;
use crate::cluster::{Identity, Members};

/// For a greeting to be answered, or a stream to become free.
const OPEN_WITHIN: Duration = Duration::from_secs(5);

pub(crate) struct Peers {
    endpoint: Endpoint,
    client: ClientConfig,
    members: Members,
    address: String,
    incarnation: u64,
    links: Mutex<HashMap<NodeId, Arc<Link>>>,
    /// Connections are driven here, whoever opens them.
    runtime: Handle,
    /// Set when a member says that this node has been removed.
    expelled: watch::Sender<Option<Fault>>,
}

impl Peers {
    /// `address` is where the others reach `socket`. Nobody is answered before [`Self::serve`].
    pub fn new(
        socket: UdpSocket,
        address: String,
        identity: &Identity,
        members: Members,
        runtime: Handle,
    ) -> Result<Arc<Self>, Fault> {
        let _entered = runtime.enter();
        let server = Some(tls::server(identity)?);
        Ok(Arc::new(Self {
            endpoint: Endpoint::new(EndpointConfig::default(), server, socket, Arc::new(TokioRuntime))
                .map_err(Fault::internal)?,
            client: tls::client(identity.fingerprint(), identity.chain(), identity.key())?,
            members,
            address,
            incarnation: fastrand::u64(..),
            links: Mutex::default(),
            runtime: runtime.clone(),
            expelled: watch::Sender::new(None),
        }))
    }

    /// Starts an exchange. If this fails, the node has been sent nothing.
    pub async fn open(self: &Arc<Self>, node: NodeId, lane: Lane) -> Result<Exchange, Fault> {
        let link = self.link(node);
        let dial = link.connect(lane, |address| {
            let dialling = self.runtime.spawn(self.clone().dial(link.clone(), lane, address));
            async {
                dialling.await.unwrap_or_else(|_| Err((Instant::now(), Fault::unavailable("the node is stopping"))))
            }
            .boxed()
            .shared()
        });
        let connection = dial.await.map_err(|(_, fault)| fault)?;
        match timeout(OPEN_WITHIN, connection.open_bi()).await {
            Ok(Ok(stream)) => Ok(Exchange::new(stream, Some(link))),
            Ok(Err(error)) => Err(Fault::unavailable(format_args!("lost the connection to node {node}: {error}"))),
            Err(_) => Err(Fault::new(Code::Busy, format_args!("too many requests are open to node {node}"))),
        }
    }

    /// One message and its reply.
    pub async fn ask<T: DeserializeOwned>(
        self: &Arc<Self>,
        node: NodeId,
        lane: Lane,
        head: &impl Serialize,
        body: &[Bytes],
    ) -> Result<(T, Bytes), Fault> {
        let mut exchange = self.open(node, lane).await?;
        exchange.send_last(head, body).await?;
        exchange.reply().await
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        self.link(node).is_live()
    }

    /// Counted from this node's start at the earliest.
    pub fn silent_for(&self, node: NodeId) -> Duration {
        self.link(node).silent_for()
    }

    /// Fails what is open to a node that has fallen silent, rather than let it wait for QUIC's idle timeout.
    pub fn give_up_on(&self, node: NodeId) {
        self.link(node).close();
    }

    /// The roster has a new address for the node.
    pub fn moved(&self, node: NodeId) {
        self.link(node).forget_address();
    }

    /// Holds the reason once this node knows that it has been removed.
    pub fn expelled(&self) -> &watch::Sender<Option<Fault>> {
        &self.expelled
    }

    /// Tells the others, who would otherwise have to notice the silence.
    pub async fn close(&self) {
        self.endpoint.close(0u32.into(), b"stopping");
        _ = timeout(Duration::from_millis(200), self.endpoint.wait_idle()).await;
    }

    fn link(&self, node: NodeId) -> Arc<Link> {
        self.links.lock().entry(node).or_insert_with(|| Link::new(node)).clone()
    }

    async fn dial(
        self: Arc<Self>,
        link: Arc<Link>,
        lane: Lane,
        address: Option<String>,
    ) -> Result<Connection, (Instant, Fault)> {
        let node = link.node;
        let dial = async {
            let roster = self.members.now();
            let (_, member) =
                roster.present().find(|(id, _)| *id == node).ok_or_else(|| Fault::unavailable("it is not a member"))?;
            let address = address.as_deref().unwrap_or(&member.addresses.peer);
            let connection = greeting::connect(&self.endpoint, &self.client, address).await?;
            if tls::proven_key(&connection).as_ref() != Some(&member.key) {
                return Err(Fault::unavailable(format_args!("another node answers at {address}")));
            }
            let purpose = Purpose::Member { lane, incarnation: self.incarnation, address: self.address.clone() };
            let welcome = timeout(OPEN_WITHIN, Greeting::ours().send(&connection, &purpose)).await;
            link.welcomed(welcome.map_err(|_| Fault::unavailable("it does not answer"))??);
            link.hear();
            Ok(connection)
        };
        dial.await.map_err(|fault| {
            if fault.code == Code::Gone {
                self.expelled.send_replace(Some(fault.clone()));
            }
            (Instant::now(), Fault::unavailable(format_args!("node {node}: {fault}")))
        })
    }
}

/// Asks the node at `address` to admit the holder of `key`.
pub(crate) async fn apply<T: DeserializeOwned>(
    socket: &UdpSocket,
    cluster: Fingerprint,
    (certificate, key): (CertificateDer<'static>, PrivateKeyDer<'static>),
    address: &str,
    application: Application,
) -> Result<T, Fault> {
    // A socket of its own, since the node's is about to be given to its endpoint.
    let local = std::net::SocketAddr::new(socket.local_addr().map_err(Fault::internal)?.ip(), 0);
    let endpoint = Endpoint::client(local).map_err(Fault::internal)?;
    let connection = greeting::connect(&endpoint, &tls::client(cluster, vec![certificate], key)?, address).await?;
    let answer = timeout(OPEN_WITHIN * 2, Greeting::ours().send(&connection, &Purpose::Join(application))).await;
    answer.map_err(|_| Fault::unavailable(format_args!("the node at {address} does not answer")))?
}
