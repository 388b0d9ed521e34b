//! Who a node is: its id, its key, and its cluster's certificate authority.
//!
//! Every member holds the authority's key, so each signs its own certificate and any of them can admit another. A
//! certificate therefore proves only the cluster. Which node a peer is follows from its key, which the roster lists.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fascicle_wire::Fault;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    SerialNumber,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

use super::{file, rebuild};

pub(super) const FILE: &str = "identity.json";
const DAY: Duration = Duration::from_secs(86_400);
/// Some clients refuse a certificate that lasts over 398 days.
const VALID_FOR: Duration = DAY.saturating_mul(365);
/// For clients whose clocks are slow.
const BACKDATED_BY: Duration = DAY.saturating_mul(30);
const RENEW_AFTER: Duration = DAY.saturating_mul(30);

/// A cluster's certificate authority, as PEM.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Authority {
    certificate: String,
    key: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Credentials {
    pub node: u64,
    /// Fixed when the cluster is founded.
    pub shards: u16,
    pub authority: Authority,
    /// The node's own key, as PEM.
    pub key: String,
}

/// A node's id, and the certificate that it shows to clients and peers. Cheap to clone.
#[derive(Clone)]
pub struct Identity(Arc<Inner>);

struct Inner {
    credentials: Credentials,
    authority_der: CertificateDer<'static>,
    key_der: PrivateKeyDer<'static>,
    names: Vec<String>,
    current: Mutex<(SystemTime, Arc<CertifiedKey>)>,
}

impl Identity {
    /// The certificate is valid for `hosts`, for loopback, and for `node-ID`.
    pub(super) fn new(credentials: Credentials, hosts: &[String]) -> Result<Self, Fault> {
        let authority_der =
            CertificateDer::from_pem_slice(credentials.authority.certificate.as_bytes()).map_err(unusable)?;
        let key_der = PrivateKeyDer::from_pem_slice(credentials.key.as_bytes()).map_err(unusable)?;
        let own = ["localhost".into(), "127.0.0.1".into(), "::1".into(), format!("node-{}", credentials.node)];
        let mut names: Vec<String> = hosts.iter().map(|host| host.trim_matches(['[', ']']).into()).chain(own).collect();
        names.sort();
        names.dedup();
        let now = SystemTime::now();
        let current = Mutex::new((now, credentials.certify(&names, &authority_der, now)?));
        Ok(Self(Arc::new(Inner { credentials, authority_der, key_der, names, current })))
    }

    pub fn node_id(&self) -> u64 {
        self.0.credentials.node
    }

    /// The start of the authority's fingerprint, in hex.
    pub fn cluster_id(&self) -> String {
        cluster_id(&self.fingerprint())
    }

    /// The first 16 bytes of the SHA-256 of the authority's certificate.
    pub fn fingerprint(&self) -> [u8; 16] {
        fascicle_quic::pinned::fingerprint(&self.0.authority_der)
    }

    /// The authority's certificate, for clients that take a file of roots.
    pub fn ca_pem(&self) -> &str {
        &self.0.credentials.authority.certificate
    }

    /// Today's `[leaf, authority]`. A server should use [`Self::resolver`], which renews it.
    pub fn chain(&self) -> Vec<CertificateDer<'static>> {
        self.0.certified(SystemTime::now()).cert.clone()
    }

    pub fn key(&self) -> PrivateKeyDer<'static> {
        self.0.key_der.clone_key()
    }

    /// For `with_cert_resolver`: a certificate that renews itself.
    pub fn resolver(&self) -> Arc<dyn ResolvesServerCert> {
        self.0.clone()
    }

    pub(crate) fn key_digest(&self) -> String {
        crate::peer::key_digest(&self.chain()[0]).expect("this node made the certificate")
    }

    /// A secret that every member derives alike from `seed`, and nobody else can.
    pub(super) fn derive_secret(&self, seed: &str) -> [u8; 16] {
        let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, self.0.credentials.authority.key.as_bytes());
        *ring::hmac::sign(&key, seed.as_bytes()).as_ref().first_chunk().expect("SHA-256 has 32 bytes")
    }

    pub(super) fn credentials(&self) -> &Credentials {
        &self.0.credentials
    }
}

impl Inner {
    fn certified(&self, now: SystemTime) -> Arc<CertifiedKey> {
        let mut current = self.current.lock();
        // A clock that was set back may have made the certificate too young.
        if now.duration_since(current.0).unwrap_or_else(|early| early.duration() * 2) >= RENEW_AFTER {
            match self.credentials.certify(&self.names, &self.authority_der, now) {
                Ok(renewed) => *current = (now, renewed),
                Err(fault) => tracing::error!("cannot renew this node's certificate: {fault}"),
            }
        }
        current.1.clone()
    }
}

impl ResolvesServerCert for Inner {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.certified(SystemTime::now()))
    }
}

impl fmt::Debug for Inner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}", self.credentials.node)
    }
}

impl Credentials {
    /// For the first node of a new cluster.
    pub(super) fn found(shards: u16) -> Result<Self, Fault> {
        Ok(Self { node: 1, shards, authority: Authority::generate()?, key: generate_key()? })
    }

    pub(super) fn load(dir: &Path) -> Result<Option<Self>, Fault> {
        file::load(&dir.join(FILE))
    }

    pub(super) fn save(&self, dir: &Path) -> Result<(), Fault> {
        file::save(&dir.join(FILE), self)
    }

    /// Erases the keys in the folder of a node that is no member any more, and in what a rebuild set aside there.
    pub(super) fn erase_keys(dir: &Path) {
        let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
        let set_aside = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(rebuild::SET_ASIDE));
        for dir in set_aside.map(|entry| entry.path()).chain([dir.to_owned()]) {
            if let Err(fault) = Self::blank_keys(&dir) {
                tracing::error!("the cluster's key is still in this removed node's folder; delete the folder: {fault}");
            }
        }
    }

    /// The id stays, so that a later start can say why it is refused.
    fn blank_keys(dir: &Path) -> Result<(), Fault> {
        let Some(mut credentials) = Self::load(dir)?.filter(|credentials| !credentials.are_erased()) else {
            return Ok(());
        };
        (credentials.key, credentials.authority.key) = Default::default();
        file::save_and_overwrite(&dir.join(FILE), &credentials)
    }

    pub(super) fn are_erased(&self) -> bool {
        self.key.is_empty()
    }

    fn certify(
        &self,
        names: &[String],
        authority_der: &CertificateDer<'static>,
        now: SystemTime,
    ) -> Result<Arc<CertifiedKey>, Fault> {
        let mut params = CertificateParams::new(names)
            .map_err(|_| Fault::bad_request("an advertised host must be an IP address or an ASCII host name"))?;
        params.distinguished_name.push(DnType::CommonName, format!("Fascicle node {}", self.node));
        (params.not_before, params.not_after) = ((now - BACKDATED_BY).into(), (now + VALID_FOR).into());
        // The default serial follows from the key, which renewal keeps, and browsers refuse a repeated one.
        params.serial_number = Some(SerialNumber::from(fastrand::u64(1..1 << 63)));
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let authority_key = KeyPair::from_pem(&self.authority.key).map_err(unusable)?;
        let issuer = Issuer::from_ca_cert_der(authority_der, authority_key).map_err(unusable)?;
        let key = KeyPair::from_pem(&self.key).map_err(unusable)?;
        let leaf = params.signed_by(&key, &issuer).map_err(unusable)?;
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let key = rustls::crypto::ring::sign::any_ecdsa_type(&key).map_err(unusable)?;
        Ok(Arc::new(CertifiedKey::new(vec![leaf.into(), authority_der.clone()], key)))
    }
}

impl Authority {
    fn generate() -> Result<Self, Fault> {
        let key = new_key().map_err(unusable)?;
        // The default validity, 1975 to 4096, stays: tokens pin this certificate, so it can never be replaced.
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("Fascicle cluster {:08x}", fastrand::u32(..)));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self { certificate: params.self_signed(&key).map_err(unusable)?.pem(), key: key.serialize_pem() })
    }
}

/// P-256, since the default curve makes a handshake cost 2 ms.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub(super) fn generate_key() -> Result<String, Fault> {
    Ok(new_key().map_err(unusable)?.serialize_pem())
}

/// What a node shows before it is admitted: no more than its key.
pub(super) fn self_signed(key: &str) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), Fault> {
    let key = KeyPair::from_pem(key).map_err(unusable)?;
    let certificate = CertificateParams::default().self_signed(&key).map_err(unusable)?;
    Ok((certificate.into(), PrivateKeyDer::Pkcs8(key.serialize_der().into())))
}

pub(super) fn cluster_id(fingerprint: &[u8; 16]) -> String {
    format!("{:016x}", u128::from_be_bytes(*fingerprint) >> 64)
}

fn unusable(error: impl fmt::Display) -> Fault {
    Fault::internal(format_args!("cannot make this node's certificate: {error}"))
}

#[cfg(test)]
impl Identity {
    /// The first nodes of a new cluster.
    pub(crate) fn several<const N: usize>() -> [Self; N] {
        let authority = Authority::generate().unwrap();
        std::array::from_fn(|index| {
            let (node, key) = (index as u64 + 1, generate_key().unwrap());
            Self::new(Credentials { node, shards: 1, authority: authority.clone(), key }, &[]).unwrap()
        })
    }
}

#[cfg(test)]
mod tests {
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;

    fn verifies(identity: &Identity, certified: &CertifiedKey, name: &str, at: SystemTime) -> bool {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(identity.ca_pem().as_bytes()).unwrap()).unwrap();
        let provider = fascicle_quic::pinned::provider();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
        let at = UnixTime::since_unix_epoch(at.duration_since(SystemTime::UNIX_EPOCH).unwrap());
        verifier.verify_server_cert(&certified.cert[0], &[], &name.try_into().unwrap(), &[], at).is_ok()
    }

    #[test]
    fn a_restart_keeps_the_cluster_and_certifies_the_new_host() {
        let folder = tempfile::tempdir().unwrap();
        let first = Identity::new(Credentials::found(1).unwrap(), &["old.example".into()]).unwrap();
        first.credentials().save(folder.path()).unwrap();
        let second = Identity::new(Credentials::load(folder.path()).unwrap().unwrap(), &["10.1.2.3".into()]).unwrap();
        assert_eq!((first.fingerprint(), 1), (second.fingerprint(), second.node_id()));
        let now = SystemTime::now();
        let valid = |name| verifies(&first, &second.0.certified(now), name, now);
        assert!(["10.1.2.3", "localhost", "127.0.0.1", "node-1"].into_iter().all(valid));
        assert!(!valid("old.example"));
    }

    #[test]
    fn a_node_that_runs_for_years_renews_its_certificate() {
        let [identity] = Identity::several();
        let (now, later) = (SystemTime::now(), SystemTime::now() + DAY * 800);
        assert!(!verifies(&identity, &identity.0.certified(now), "localhost", later));
        assert!(verifies(&identity, &identity.0.certified(later), "localhost", later));
    }
}
