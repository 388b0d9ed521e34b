//! Mutual TLS and the QUIC settings of the peer endpoint.
//!
//! The handshake proves that each side holds the key in its certificate, and that the called side is of this cluster.
//! The key is then looked up in the roster. That happens after the handshake so that a refusal can carry its reason.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use fascicle_quic::pinned::{self, Fingerprint};
use fascicle_wire::Fault;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{ClientConfig, Connection, ServerConfig, TransportConfig};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{DigitallySignedStruct, DistinguishedName, SignatureScheme};

use crate::cluster::Identity;

/// It carries no version: the greeting does, where a mismatch can be explained.
const ALPN: &[u8] = b"fascicle-peer";
/// What a connection may hold in each direction, so a peer costs at most a few times this.
pub(super) const WINDOW_BYTES: u32 = 16 << 20;

pub(super) fn server(identity: &Identity) -> Result<ServerConfig, Fault> {
    let provider = pinned::provider();
    let mut tls = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(Fault::internal)?
        .with_client_cert_verifier(Arc::new(HoldsItsKey(provider.signature_verification_algorithms)))
        .with_cert_resolver(identity.resolver());
    tls.alpn_protocols = vec![ALPN.to_vec()];
    tls.send_tls13_tickets = 0;
    let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).map_err(Fault::internal)?));
    // Enough for a greeting. A member is given more.
    config.transport_config(transport(1, 16 << 10)).max_incoming(256);
    Ok(config)
}

pub(super) fn client(
    cluster: Fingerprint,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<ClientConfig, Fault> {
    let mut tls = pinned::client_config(cluster, ALPN);
    let certified = CertifiedKey::from_der(chain, key, tls.crypto_provider()).map_err(Fault::internal)?;
    tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(certified));
    let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).map_err(Fault::internal)?));
    config.transport_config(transport(0, WINDOW_BYTES));
    Ok(config)
}

fn transport(streams: u32, receive_window_bytes: u32) -> Arc<TransportConfig> {
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(streams.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window((WINDOW_BYTES / 4).into())
        .receive_window(receive_window_bytes.into())
        .ack_frequency_config(fascicle_quic::settings::sparse_acks())
        .send_window(WINDOW_BYTES.into())
        // The default, 333 ms, would make one lost packet of a handshake cost a second.
        .initial_rtt(Duration::from_millis(30))
        .keep_alive_interval(Some(Duration::from_secs(3)))
        .max_idle_timeout(Some(quinn::VarInt::from_u32(10_000).into()));
    Arc::new(config)
}

/// How the roster names the key in a certificate.
pub(crate) fn key_digest(certificate: &CertificateDer<'_>) -> Option<String> {
    let key = ParsedCertificate::try_from(certificate).ok()?.subject_public_key_info();
    Some(BASE64.encode(ring::digest::digest(&ring::digest::SHA256, &key)))
}

/// The digest of the key that the other side has proved to hold.
pub(super) fn proven_key(connection: &Connection) -> Option<String> {
    key_digest(connection.peer_identity()?.downcast::<Vec<CertificateDer<'_>>>().ok()?.first()?)
}

/// Asks only that the caller hold its certificate's key: one who joins has no signed certificate yet.
#[derive(Debug)]
struct HoldsItsKey(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for HoldsItsKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
