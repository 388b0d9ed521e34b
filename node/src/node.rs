//! Starts and stops the parts of a node, in order.

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Context;
use fascicle_actors::Definition;
use fascicle_client::Client;
use fascicle_log::{Log, Options};
use fascicle_wire::Fault;
use fascicle_wire::api::Access;
use futures_util::future::BoxFuture;
use serde::Serialize;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::http::{self, Origins, Tls};
use crate::listen::{self, Listeners, PORTS_FILE, Ports};
use crate::quic::Gateway;
use crate::registry::Source;
use crate::{Service, Settings, settings};

const CLIENT_FILE: &str = "client.json";
const CA_FILE: &str = "ca.pem";

/// A running node. Stop it with [`shutdown`](Self::shutdown).
pub struct Node {
    service: Service,
    front: Front,
    gateway: Gateway,
    http: AbortOnDropHandle<()>,
    _chores: JoinSet<()>,
}

/// Where clients on this machine find the node.
#[derive(Clone)]
struct Front {
    dir: PathBuf,
    address: SocketAddr,
    http_url: String,
}

impl Node {
    /// Returns once the node serves what it has stored, and has written `client.json`.
    pub async fn start(settings: Settings) -> anyhow::Result<Self> {
        Self::start_with(settings, []).await
    }

    /// [`start`](Self::start), with agents that are defined in Rust. They are in place before stored work resumes.
    ///
    /// Any node may come to own a thread, so give every node of a cluster the same ones.
    pub async fn start_with(settings: Settings, agents: impl IntoIterator<Item = Definition>) -> anyhow::Result<Self> {
        Self::start_boxed(settings, agents.into_iter().collect()).await
    }

    /// Its type is erased here because the future nests past the compiler's limit in the caller's crate.
    fn start_boxed(settings: Settings, agents: Vec<Definition>) -> BoxFuture<'static, anyhow::Result<Self>> {
        Box::pin(Self::start_parts(settings, agents))
    }

    async fn start_parts(mut settings: Settings, agents: Vec<Definition>) -> anyhow::Result<Self> {
        // Whatever can be wrong with the settings shows before the folder is touched.
        settings.check()?;
        let origins = Origins::parse(&settings.cors_origin)?;
        let own_tls = settings.tls_cert.clone().zip(settings.tls_key.clone()).map(Tls::from_files).transpose()?;
        let sources = Source::read_all(&settings.agent)?;
        let dir = settings::data_dir(settings.data.take())?;
        let Listeners { tcp, udp, peer } = Listeners::bind(&settings, &dir)?;
        let address = udp.local_addr();

        let log = Log::open(log_options(&settings, &dir, address, peer)).await?;
        // The folder is ours only now. Whoever waits for the file must not take the last run's for it.
        std::fs::remove_file(dir.join(CLIENT_FILE)).ok();
        write_json(&dir, PORTS_FILE, &Ports { client: address.port() })?;
        write_private(&dir, CA_FILE, log.identity().ca_pem().as_bytes())?;

        let tls = own_tls.or_else(|| (!address.ip().is_loopback()).then(|| Tls::from_identity(&log.identity())));
        let address = listen::from_here(address);
        let http_url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        let front = Front { dir: dir.clone(), address, http_url };

        let service = Service::start(log, Settings { data: Some(dir), ..settings }).await?;
        agents.into_iter().for_each(|agent| service.agents().register(agent));
        let folders: Vec<_> = service.settings().agent.iter().cloned().zip(sources).collect();
        for (dir, source) in &folders {
            service.deploy_at_start(source.clone()).await.map_err(|fault| fault.within(dir.display()))?;
        }
        let mut chores = service.start_chores();
        for (dir, source) in folders {
            chores.spawn(service.clone().reload_on_change(dir, source));
        }
        let router = http::router(service.clone());
        let gateway = Gateway::start(udp, service.clone(), router.clone()).context("cannot serve QUIC")?;
        let http = AbortOnDropHandle::new(tokio::spawn(http::serve(tcp, tls, service.clone(), origins.guard(router))));

        let access = front.access(&service)?;
        write_json(&front.dir, CLIENT_FILE, &access)?;
        chores.spawn(front.clone().keep_published(service.clone(), access));
        Ok(Self { service, front, gateway, http, _chores: chores })
    }

    pub fn service(&self) -> &Service {
        &self.service
    }

    pub fn data_dir(&self) -> &Path {
        &self.front.dir
    }

    pub fn http_url(&self) -> &str {
        &self.front.http_url
    }

    /// What `client.json` holds, with the root token.
    pub fn access(&self) -> Result<Access, Fault> {
        self.front.access(&self.service)
    }

    /// A QUIC connection to this node, with the root token.
    pub async fn client(&self) -> Result<Client, Fault> {
        Client::connect(&self.access()?).await
    }

    /// Resolves with the cause if storage fails. The process should then exit, without a shutdown.
    pub async fn failure(&self) -> String {
        self.service.log().failure().await
    }

    /// Answers the open requests and hands leadership over. Running invocations go on at the next owner or start.
    pub async fn shutdown(self) {
        let Self { service, gateway, http, _chores: mut chores, .. } = self;
        service.stop();
        tokio::join!(gateway.shutdown(), async { http.await.unwrap_or_default() });
        chores.shutdown().await;
        service.actors().shutdown();
        service.log().shutdown().await;
    }
}

impl Front {
    fn access(&self, service: &Service) -> Result<Access, Fault> {
        let others = service.log().client_addresses().borrow().iter().skip(1).cloned().collect::<Vec<_>>();
        let quic = [self.address.to_string()].into_iter().chain(others).collect();
        Ok(Access { http: self.http_url.clone(), quic, token: service.tokens().root()? })
    }

    /// Writes `client.json` again when the members or the root token change.
    async fn keep_published(self, service: Service, mut written: Access) {
        let (mut meta, mut members) = (service.log().meta_changes(), service.log().client_addresses());
        loop {
            if let Ok(access) = self.access(&service)
                && (&access.quic, &access.token) != (&written.quic, &written.token)
            {
                match write_json(&self.dir, CLIENT_FILE, &access) {
                    Ok(()) => written = access,
                    Err(error) => tracing::warn!("{error:#}"),
                }
            }
            tokio::select! {
                Ok(()) = meta.changed() => {}
                Ok(()) = members.changed() => {}
                else => return,
            }
        }
    }
}

fn log_options(settings: &Settings, dir: &Path, address: SocketAddr, peer_listen: SocketAddr) -> Options {
    Options {
        shards: settings.shards,
        peer_listen,
        advertise: settings.advertise.clone(),
        peer_advertise: settings.peer_advertise.clone(),
        replace_after: std::time::Duration::from_secs(settings.replace_after_s),
        client_port: address.port(),
        join: settings.join.clone(),
        tail_budget_bytes: settings.limits.tails_bytes,
        checkpoint_bytes: settings.limits.checkpoint_bytes,
        scan_every: settings.scan_every,
        erase_every: settings.erase_every,
        ..Options::new(dir)
    }
}

fn write_json(dir: &Path, name: &str, value: &impl Serialize) -> anyhow::Result<()> {
    write_private(dir, name, (serde_json::to_string_pretty(value)? + "\n").as_bytes())
}

/// Readers see the old file or the new one, whole, and only this user can read it.
fn write_private(dir: &Path, name: &str, bytes: &[u8]) -> anyhow::Result<()> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(bytes)?;
        // A node must come back on the same ports after a power loss too.
        file.as_file().sync_all()?;
        file.persist(dir.join(name)).map_err(|failure| failure.error)?;
        std::fs::File::open(dir)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", dir.join(name).display()))
}
