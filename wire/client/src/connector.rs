//! The sockets on which clients connect.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use fascicle_quic::Pump;
use fascicle_quic::settings::ClientConfig;
use fascicle_wire::Fault;
use fascicle_wire::api::Access;
use parking_lot::Mutex;

use crate::Client;
use crate::link::Link;

/// Makes clients that share one UDP socket and one task. Use it for many connections; [`Client::connect`] is enough
/// for one.
#[derive(Clone, Default)]
pub struct Connector {
    /// For IPv4 and for IPv6, each made on first use.
    pumps: Arc<Mutex<[Option<Pump<Link>>; 2]>>,
}

impl Connector {
    pub fn new() -> Self {
        Self::default()
    }

    /// Connects to the first of the addresses that answers.
    pub async fn connect(&self, access: &Access) -> Result<Client, Fault> {
        Client::start(self.clone(), access).await
    }

    pub(crate) fn dial(&self, config: ClientConfig, address: SocketAddr, link: Link) -> io::Result<()> {
        let slot = &mut self.pumps.lock()[usize::from(address.is_ipv6())];
        let pump = match slot {
            Some(pump) => pump,
            None => {
                let any: IpAddr =
                    if address.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
                let (pump, task) = Pump::new(fascicle_quic::bind((any, 0).into(), 1)?.remove(0), None)?;
                tokio::spawn(task);
                slot.insert(pump)
            }
        };
        pump.connect(config, address, link);
        Ok(())
    }
}
