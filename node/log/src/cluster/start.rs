//! What a node settles before its log opens: its peer socket, and which member of which cluster it is.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::Path;
use std::time::{Duration, Instant};

use fascicle_wire::{Code, Fault};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};

use super::identity::{self, Authority, Credentials};
use super::invitation::Invitation;
use super::{Addresses, Identity, Roster, file};
use crate::peer::{self, Application};
use crate::{MAX_SHARDS, NodeId, Options};

/// The key of a node that has asked to join. With it, asking again after a crash gives the same id.
const APPLICANT_FILE: &str = "applicant.json";
const PORT_FILE: &str = "peer-port.json";
/// A cluster may be between leaders.
const JOIN_WITHIN: Duration = Duration::from_secs(10);

/// What a cluster tells a node that it has admitted.
#[derive(Serialize, Deserialize)]
pub(crate) struct Admission {
    pub(super) node: NodeId,
    pub(super) authority: Authority,
    pub(super) shards: u16,
    pub(super) roster: Roster,
}

pub(super) struct Footing {
    pub identity: Identity,
    pub socket: UdpSocket,
    pub addresses: Addresses,
    pub roster: Roster,
    /// It has been admitted, and has not yet had a copy of the metadata.
    pub is_newcomer: bool,
}

impl Footing {
    /// Founds a cluster or joins one, unless the folder is already a member's.
    pub async fn find(options: &Options, has_data: bool) -> Result<Self, Fault> {
        let dir = &options.dir;
        let (stored, invitation) = (Credentials::load(dir)?, options.join.as_deref().map(str::parse::<Invitation>));
        let socket = bind(dir, options.peer_listen)?;
        let (addresses, host) = advertised(options, socket.local_addr().map_err(Fault::internal)?)?;
        let credentials = match (stored, &invitation) {
            (Some(credentials), _) if credentials.are_erased() => return Err(peer::removed(credentials.node)),
            (Some(credentials), _) => credentials,
            (None, _) if has_data => return Err(incomplete(dir, identity::FILE)),
            (None, None) if !(1..=MAX_SHARDS).contains(&options.shards) => {
                return Err(Fault::bad_request(format_args!("a cluster has from 1 to {MAX_SHARDS} shards")));
            }
            (None, None) => {
                // What an unfinished join left behind is not this cluster's.
                Roster::default().save(dir)?;
                forget_application(dir);
                let credentials = Credentials::found(options.shards)?;
                credentials.save(dir).map(|()| credentials)?
            }
            (None, Some(invitation)) => {
                let (key, admission) = join(dir, &socket, &invitation.clone()?, &addresses).await?;
                let Admission { node, authority, shards, roster } = admission;
                roster.save(dir)?;
                let credentials = Credentials { node, shards, authority, key };
                credentials.save(dir).map(|()| credentials)?
            }
        };
        let identity = Identity::new(credentials, &[host])?;
        if let Some(Ok(invitation)) = invitation
            && invitation.fingerprint != identity.fingerprint()
        {
            return Err(Fault::new(
                Code::Conflict,
                format_args!(
                    "{} holds the data of another cluster ({}) than the invitation's ({}). Nothing was changed; give \
                     --data an empty folder to join",
                    dir.display(),
                    identity.cluster_id(),
                    identity::cluster_id(&invitation.fingerprint)
                ),
            ));
        }
        let (me, mut roster) = (identity.node_id(), Roster::load(dir)?.unwrap_or_default());
        // The metadata group has a newer one, if the node has ever invited another.
        if roster.version == 0 {
            roster.insert(me, identity.key_digest(), addresses.clone());
        }
        if roster.present().all(|(node, _)| node != me) {
            Credentials::erase_keys(dir);
            return Err(peer::removed(me));
        }
        let is_newcomer = dir.join(APPLICANT_FILE).exists();
        // A voter that has forgotten its log could help to elect a leader that lacks acknowledged entries.
        if !has_data && !is_newcomer && (me != 1 || roster.version > 0) {
            return Err(incomplete(dir, "its log"));
        }
        Ok(Self { identity, socket, addresses, roster, is_newcomer })
    }
}

pub(super) fn forget_application(dir: &Path) {
    _ = std::fs::remove_file(dir.join(APPLICANT_FILE));
}

fn incomplete(dir: &Path, part: &str) -> Fault {
    Fault::internal(format_args!(
        "the data folder {} has lost {part}. Nothing was erased; put it back, restore a backup, or join the cluster \
         again from an empty folder",
        dir.display()
    ))
}

/// Port 0 is the port of the last start, if that is still free.
fn bind(dir: &Path, listen: SocketAddr) -> Result<UdpSocket, Fault> {
    let at = |port| fascicle_quic::bind(SocketAddr::new(listen.ip(), port), 1).map(|mut sockets| sockets.remove(0));
    let path = dir.join(PORT_FILE);
    let stored = if listen.port() == 0 { file::load::<u16>(&path)? } else { None };
    if let Some(Ok(socket)) = stored.map(at) {
        return Ok(socket);
    }
    let socket = at(listen.port()).map_err(|error| {
        Fault::bad_request(format_args!(
            "cannot listen for peers on UDP {listen}: {error}; choose another with --peer-listen"
        ))
    })?;
    if listen.port() == 0 {
        file::save(&path, &socket.local_addr().map_err(Fault::internal)?.port())?;
    }
    Ok(socket)
}

/// Where others reach this node, and the host that its certificate must name.
fn advertised(options: &Options, bound: SocketAddr) -> Result<(Addresses, String), Fault> {
    let host = match (&options.advertise, bound.ip()) {
        (Some(host), _) => host.trim().trim_matches(['[', ']']).to_ascii_lowercase(),
        (None, ip) if ip.is_unspecified() => "127.0.0.1".into(),
        (None, ip) => ip.to_string(),
    };
    if !is_host(&host) {
        return Err(Fault::bad_request(format_args!(
            "--advertise takes a host name or IP address that others can reach, with no port or scheme, not {host:?}"
        )));
    }
    let with_port = |port| if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let peer = match options.peer_advertise.as_deref().map(str::trim) {
        None => with_port(bound.port()),
        Some(address) if host_of(address).is_some_and(is_host) => address.into(),
        Some(other) => return Err(Fault::bad_request(format_args!("--peer-advertise takes HOST:PORT, not {other:?}"))),
    };
    Ok((Addresses { peer, client: with_port(options.client_port) }, host))
}

fn is_host(host: &str) -> bool {
    host.parse::<IpAddr>()
        .map_or_else(|_| rustls::pki_types::DnsName::try_from(host).is_ok(), |ip| !ip.is_unspecified())
}

fn host_of(address: &str) -> Option<&str> {
    let (host, port) = address.rsplit_once(':')?;
    port.parse::<std::num::NonZeroU16>().ok().map(|_| host.trim_matches(['[', ']']))
}

pub(super) fn is_loopback(address: &str) -> bool {
    host_of(address).is_some_and(|host| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()))
}

/// Gives this node's new key and the cluster's answer.
async fn join(
    dir: &Path,
    socket: &UdpSocket,
    invitation: &Invitation,
    addresses: &Addresses,
) -> Result<(String, Admission), Fault> {
    if is_loopback(&addresses.peer) && !invitation.addresses.iter().any(|address| is_loopback(address)) {
        return Err(Fault::bad_request(
            "cannot join: the other nodes could not reach this one on loopback. Add --listen 0.0.0.0:7420 --advertise \
             HOST, where HOST is this machine's name or address",
        ));
    }
    let path = dir.join(APPLICANT_FILE);
    let key = file::load(&path)?.map_or_else(identity::generate_key, Ok)?;
    file::save(&path, &key)?;
    let application = Application { secret: invitation.secret, addresses: addresses.clone() };
    let ask = async |address: &str| -> Result<Admission, Fault> {
        peer::apply(socket, invitation.fingerprint, identity::self_signed(&key)?, address, application.clone()).await
    };
    let started = Instant::now();
    loop {
        // All at once, since some may be down. The key makes them agree.
        let mut answers: FuturesUnordered<_> = invitation.addresses.iter().map(|address| ask(address)).collect();
        let mut faults = Vec::new();
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(admission) => return Ok((key.clone(), admission)),
                Err(fault) => faults.push(fault),
            }
        }
        let verdict = faults.iter().find(|fault| !fault.code.is_transient());
        if verdict.is_some() || started.elapsed() > JOIN_WITHIN {
            let mut fault = verdict.unwrap_or(&faults[0]).clone().within("cannot join");
            if verdict.is_none() && invitation.addresses.iter().all(|address| is_loopback(address)) {
                fault
                    .message
                    .push_str("; the invitation came from a node on loopback, so it works only on that machine");
            }
            return Err(fault);
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
