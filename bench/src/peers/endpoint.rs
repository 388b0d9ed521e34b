//! A peer's port on loopback, and its certificate.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use fascicle_loadtest::host::{Server, Site};
use rustls::pki_types::ServerName;
use rustls::{CipherSuite, ClientConfig, RootCertStore};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::pipe::{Pipe, READ_BYTES};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Security {
    Plain,
    Tls,
}

pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
    connector: TlsConnector,
}

pub struct Endpoint {
    pub address: SocketAddr,
    pub tls: Option<Tls>,
}

impl Endpoint {
    pub fn new(site: &Site, security: Security) -> Result<Self> {
        Ok(Self { address: free_address()?, tls: (security == Security::Tls).then(|| Tls::new(site)).transpose()? })
    }

    pub async fn listening(&self, server: &mut Server) -> Result<()> {
        server.started(async || self.dial().await.ok().map(drop)).await
    }

    pub async fn connect(&self) -> Result<Pipe> {
        self.secure(self.dial().await?).await
    }

    pub async fn dial(&self) -> Result<TcpStream> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        // A reset leaves no socket in TIME_WAIT, so repeated runs do not use up the ports.
        stream.set_zero_linger()?;
        Ok(stream)
    }

    /// Starts TLS, if the endpoint has it.
    pub async fn secure(&self, stream: TcpStream) -> Result<Pipe> {
        let Some(tls) = &self.tls else { return Ok(Pipe::new(stream)) };
        // rustls would ask the kernel for 4 KiB at a time.
        let stream = BufReader::with_capacity(READ_BYTES, stream);
        Ok(Pipe::new(tls.connector.connect(ServerName::try_from("localhost")?, stream).await?))
    }
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

impl Tls {
    fn new(site: &Site) -> Result<Self> {
        let signer = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let signed = rcgen::CertificateParams::new(["localhost".into()])?.self_signed(&signer)?;
        let (certificate, key) = (site.path("certificate.pem"), site.path("key.pem"));
        fs::write(&certificate, signed.pem())?;
        fs::write(&key, signer.serialize_pem())?;
        let mut roots = RootCertStore::empty();
        roots.add(signed.der().clone())?;
        // The quickest cipher on a processor with AES instructions.
        let mut provider = Arc::unwrap_or_clone(fascicle_quic::pinned::provider());
        provider.cipher_suites.retain(|suite| suite.suite() == CipherSuite::TLS13_AES_128_GCM_SHA256);
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { certificate, key, connector: Arc::new(config).into() })
    }
}
