//! The certificate that HTTP shows: the node's, or the operator's own.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Context;
use fascicle_log::cluster::Identity;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WantsServerCert;
use rustls::{ConfigBuilder, ServerConfig};
use tokio_rustls::TlsAcceptor;

pub struct Tls {
    acceptor: TlsAcceptor,
    files: Option<Files>,
}

struct Files {
    chain: PathBuf,
    key: PathBuf,
    last_tried: [Option<SystemTime>; 2],
}

impl Tls {
    pub fn from_identity(identity: &Identity) -> Self {
        Self { acceptor: acceptor(builder().with_cert_resolver(identity.resolver())), files: None }
    }

    pub fn from_files((chain, key): (PathBuf, PathBuf)) -> anyhow::Result<Self> {
        let mut files = Files { chain, key, last_tried: [None; 2] };
        files.last_tried = files.modified();
        Ok(Self { acceptor: files.load()?, files: Some(files) })
    }

    /// Takes up renewed files. While they are half written, the old certificate stays.
    pub fn acceptor(&mut self) -> TlsAcceptor {
        if let Some(files) = &mut self.files
            && let modified = files.modified()
            && std::mem::replace(&mut files.last_tried, modified) != modified
        {
            match files.load() {
                Ok(renewed) => self.acceptor = renewed,
                Err(error) => tracing::warn!("keeping the old certificate: {error:#}"),
            }
        }
        self.acceptor.clone()
    }
}

impl Files {
    fn modified(&self) -> [Option<SystemTime>; 2] {
        [&self.chain, &self.key].map(|path| path.metadata().and_then(|file| file.modified()).ok())
    }

    fn load(&self) -> anyhow::Result<TlsAcceptor> {
        let (chain_name, key_name) = (self.chain.display(), self.key.display());
        let chain = CertificateDer::pem_file_iter(&self.chain).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let chain = chain.with_context(|| format!("cannot read the certificate {chain_name}"))?;
        anyhow::ensure!(!chain.is_empty(), "{chain_name} holds no certificate in PEM form");
        let key = PrivateKeyDer::from_pem_file(&self.key)
            .with_context(|| format!("cannot read an unencrypted PEM key from {key_name}"))?;
        let config = builder().with_single_cert(chain, key);
        Ok(acceptor(config.with_context(|| format!("{key_name} is not the key of {chain_name}"))?))
    }
}

fn builder() -> ConfigBuilder<ServerConfig, WantsServerCert> {
    ServerConfig::builder_with_provider(fascicle_quic::pinned::provider())
        .with_safe_default_protocol_versions()
        .expect("ring has the default versions")
        .with_no_client_auth()
}

fn acceptor(mut config: ServerConfig) -> TlsAcceptor {
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Arc::new(config).into()
}
