//! The first exchange on every connection between nodes.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::{Code, Fault};
use quinn::{ClientConfig, Connection, ConnectionError, Endpoint};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Exchange, Lane};
use crate::cluster::Addresses;

/// Rises when nodes of two versions could misunderstand each other.
const PROTOCOL: u32 = 1;
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
const CONNECT_WITHIN: Duration = Duration::from_secs(3);

/// The one shape that no version may change. Its body is the [`Purpose`].
#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub protocol: u32,
    pub version: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Purpose {
    /// Answered with the called node's incarnation.
    Member {
        lane: Lane,
        /// Differs at each start, which tells the called node that its own connections to the caller are dead.
        incarnation: u64,
        /// The caller may have moved since the roster was written.
        address: String,
    },
    Join(Application),
}

/// A request to become a member.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Application {
    pub secret: [u8; 16],
    pub addresses: Addresses,
}

impl Greeting {
    pub fn ours() -> Self {
        Self { protocol: PROTOCOL, version: VERSION.into() }
    }

    pub async fn send<T: DeserializeOwned>(&self, connection: &Connection, purpose: &Purpose) -> Result<T, Fault> {
        let mut exchange = Exchange::new(connection.open_bi().await.map_err(Fault::unavailable)?, None);
        exchange.send_last(self, &[Bytes::from(serde_json::to_vec(purpose).map_err(Fault::internal)?)]).await?;
        Ok(exchange.reply().await?.0)
    }

    pub async fn receive(exchange: &mut Exchange) -> Result<Purpose, Fault> {
        let (Self { protocol, version }, purpose) = exchange.receive().await?;
        if protocol != PROTOCOL {
            return Err(Fault::new(
                Code::Conflict,
                format_args!(
                    "incompatible versions: this node runs Fascicle {} (peer protocol {protocol}) and the cluster runs \
                     {VERSION} (peer protocol {PROTOCOL}); run the same version on every node",
                    version.escape_debug()
                ),
            ));
        }
        serde_json::from_slice(&purpose).map_err(Fault::bad_request)
    }
}

/// Connects to the first of a host's addresses that answers.
pub(super) async fn connect(endpoint: &Endpoint, config: &ClientConfig, address: &str) -> Result<Connection, Fault> {
    let unreachable = |why: &dyn std::fmt::Display| Fault::unavailable(format_args!("cannot reach {address}: {why}"));
    let attempt = |to: SocketAddr| async move {
        let connecting = endpoint.connect_with(config.clone(), to, "peer").map_err(|error| unreachable(&error))?;
        connecting.await.map_err(|error| match error {
            ConnectionError::TransportError(error) if error.reason.contains("another cluster") => {
                Fault::new(Code::Forbidden, format_args!("the node at {address} belongs to another cluster"))
            }
            error => unreachable(&error),
        })
    };
    let first = async {
        let found = tokio::net::lookup_host(address).await.map_err(|error| unreachable(&error))?;
        let attempts: Vec<_> = found.map(|to| Box::pin(attempt(to))).collect();
        if attempts.is_empty() {
            return Err(unreachable(&"the name has no address"));
        }
        Ok(futures_util::future::select_ok(attempts).await?.0)
    };
    tokio::time::timeout(CONNECT_WITHIN, first).await.unwrap_or_else(|_| Err(unreachable(&"no answer over UDP")))
}
