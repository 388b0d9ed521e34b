//! QUIC's settings, and what each costs.

use std::sync::Arc;
use std::time::Duration;

use fascicle_wire::frame::ALPN;
use quinn_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
pub use quinn_proto::{ClientConfig, ServerConfig};
use quinn_proto::{EndpointConfig, RandomConnectionIdGenerator, TransportConfig};
use rustls::server::{NoServerSessionStorage, ResolvesServerCert};

use crate::acks::Unhurried;
pub use crate::acks::sparse_acks;
use crate::pinned::{self, Fingerprint};

/// A connection that hears nothing for this long is over.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that hears nothing for this long asks whether its node is still there.
pub(crate) const PROBE_AFTER: Duration = Duration::from_secs(3);
/// What the other side may send ahead of our reading. It is held only while a session is not reading.
pub(crate) const RECEIVE_WINDOW_BYTES: u32 = 4 << 20;
/// The same, until a session has said that it trusts its client.
pub(crate) const STRANGER_WINDOW_BYTES: u32 = 32 << 10;
/// The bounds of what a connection holds unacknowledged. Between them it follows the congestion window.
pub(crate) const SEND_WINDOW_BYTES: std::ops::RangeInclusive<u64> = 64 << 10..=4 << 20;
/// A pump refuses connections past this many. Each costs about 30 KiB.
pub(crate) const MAX_CONNECTIONS: usize = 100_000;
/// Past this many unfinished handshakes, a client must first prove its address.
pub(crate) const MAX_UNPROVEN_HANDSHAKES: usize = 1024;

fn transport(receive_window_bytes: u32, streams: u8) -> Arc<TransportConfig> {
    let mut transport = TransportConfig::default();
    transport
        .max_concurrent_bidi_streams(streams.into())
        .max_concurrent_uni_streams(0u8.into())
        .stream_receive_window(RECEIVE_WINDOW_BYTES.into())
        .receive_window(receive_window_bytes.into())
        .datagram_receive_buffer_size(None)
        .ack_frequency_config(sparse_acks())
        .initial_rtt(Duration::from_millis(50))
        .max_idle_timeout(Some(IDLE_TIMEOUT.try_into().expect("the timeout is small")));
    Arc::new(transport)
}

pub fn client(fingerprint: Fingerprint) -> ClientConfig {
    let tls = QuicClientConfig::try_from(pinned::client_config(fingerprint, ALPN)).expect("ring has QUIC's cipher");
    let mut config = ClientConfig::new(Arc::new(Unhurried(Arc::new(tls))));
    config.transport_config(transport(RECEIVE_WINDOW_BYTES, 0));
    config
}

/// `certificates` gives the node's certificate, followed by its CA's.
pub fn server(certificates: Arc<dyn ResolvesServerCert>) -> ServerConfig {
    let mut tls = rustls::ServerConfig::builder_with_provider(pinned::provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("ring has TLS 1.3")
        .with_no_client_auth()
        .with_cert_resolver(certificates);
    tls.alpn_protocols = vec![ALPN.to_vec()];
    tls.session_storage = Arc::new(NoServerSessionStorage {});
    tls.send_tls13_tickets = 0;
    let mut config =
        ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).expect("ring has QUIC's cipher")));
    config.transport_config(transport(STRANGER_WINDOW_BYTES, 1));
    config
}

/// With the same `secret` after a restart, a node resets its old connections, so clients need not wait for a timeout.
pub(crate) fn endpoint(secret: &[u8]) -> EndpointConfig {
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, secret);
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, ring::hmac::sign(&key, b"resets").as_ref());
    let mut config = EndpointConfig::new(Arc::new(key));
    // The default ids have 24 random bits. Among thousands, an old one would match a new one, and get no reset.
    config.cid_generator(|| Box::new(RandomConnectionIdGenerator::new(8)));
    // A reset is smaller than the packet that caused it, so answering often amplifies nothing.
    config.min_reset_interval(Duration::ZERO);
    config
}
