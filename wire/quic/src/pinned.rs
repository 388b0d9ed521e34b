//! Trust by fingerprint. A token or an invitation names its cluster's CA, so a client needs no certificate file.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// The first half of the SHA-256 of a CA's certificate.
pub type Fingerprint = [u8; 16];

pub fn fingerprint(ca: &[u8]) -> Fingerprint {
    let digest = ring::digest::digest(&ring::digest::SHA256, ca);
    *digest.as_ref().first_chunk().expect("SHA-256 has 32 bytes")
}

/// What every token of a cluster starts with. Its secret follows.
pub fn token_prefix(fingerprint: Fingerprint) -> String {
    format!("fsc_{:032x}_", u128::from_be_bytes(fingerprint))
}

pub fn fingerprint_in_token(token: &str) -> Option<Fingerprint> {
    let (hex, _secret) = token.strip_prefix("fsc_")?.split_once('_').filter(|(hex, _)| hex.len() == 32)?;
    u128::from_str_radix(hex, 16).ok().map(u128::to_be_bytes)
}

/// ring, with the cheapest cipher first and without P-384. Encryption is a large part of fan-out, and P-384 would cost a
/// millisecond for each of the thousands of clients that return after a restart.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but needs nothing beyond a C compiler to build")]
pub fn provider() -> Arc<CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider.kx_groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
    Arc::new(provider)
}

/// TLS 1.3 that accepts any node of the cluster with this fingerprint, under any name.
pub fn client_config(fingerprint: Fingerprint, alpn: &[u8]) -> ClientConfig {
    let provider = provider();
    let mut config = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("ring has TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedCa { fingerprint, provider }))
        .with_no_client_auth();
    config.alpn_protocols = vec![alpn.to_vec()];
    config.resumption = rustls::client::Resumption::disabled();
    config
}

/// Accepts a chain of a certificate and the CA that signed it, if the CA has the fingerprint.
#[derive(Debug)]
struct PinnedCa {
    fingerprint: Fingerprint,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for PinnedCa {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let ca = rest.iter().find(|ca| fingerprint(ca) == self.fingerprint);
        let mut roots = RootCertStore::empty();
        roots.add(ca.ok_or_else(|| Error::General("the node belongs to another cluster".into()))?.clone())?;
        let algorithms = self.provider.signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(&ParsedCertificate::try_from(leaf)?, &roots, &[], now, algorithms)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, cert, signature, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, cert, signature, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
