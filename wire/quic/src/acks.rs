//! When packets are acknowledged.
//!
//! An acknowledgement is a packet that each side must handle, like any other. QUIC's usual delay of 25 ms would give a
//! subscriber of one thread an acknowledgement for nearly every packet, so a client lets small packets wait longer.
//! The price is TCP's: a lost packet with none after it is sent again only after that longer delay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn_proto::coding::Codec;
use quinn_proto::crypto::{self, rustls::QuicClientConfig};
use quinn_proto::transport_parameters::TransportParameters;
use quinn_proto::{AckFrequencyConfig, ConnectError, Side, VarInt};

/// For packets too few and small to fill any congestion window.
const TRICKLE_DELAY: Duration = Duration::from_millis(200);
const USUAL_DELAY: Duration = Duration::from_millis(25);
/// Every path carries this much, so a smaller packet held all that its sender had.
const FULL_PACKET_BYTES: usize = 1200;
const LEAST_WINDOW_BYTES: usize = 2 * FULL_PACKET_BYTES;

/// Transport parameters, from RFC 9000 and from the seventh draft of QUIC Acknowledgment Frequency.
const MAX_ACK_DELAY_MS: VarInt = VarInt::from_u32(0x0b);
const MIN_ACK_DELAY_US: VarInt = VarInt::from_u32(0xff04_de1b);

/// Asks the other side for one acknowledgement to eight packets.
pub fn sparse_acks() -> Option<AckFrequencyConfig> {
    let mut acks = AckFrequencyConfig::default();
    acks.ack_eliciting_threshold(VarInt::from_u32(7));
    Some(acks)
}

/// A client's TLS, which announces [`TRICKLE_DELAY`] as the least that it offers. quinn has no setting for that, and
/// by itself asks for no more than a round trip.
pub(crate) struct Unhurried(pub Arc<QuicClientConfig>);

impl crypto::ClientConfig for Unhurried {
    fn start_session(
        self: Arc<Self>,
        version: u32,
        server_name: &str,
        params: &TransportParameters,
    ) -> Result<Box<dyn crypto::Session>, ConnectError> {
        let params = with_trickle_delay(params).expect("quinn reads what it writes");
        self.0.clone().start_session(version, server_name, &params)
    }
}

fn with_trickle_delay(params: &TransportParameters) -> Option<TransportParameters> {
    let delays = [(MAX_ACK_DELAY_MS, TRICKLE_DELAY.as_millis()), (MIN_ACK_DELAY_US, TRICKLE_DELAY.as_micros())];
    let (mut written, mut changed) = (Vec::new(), Vec::new());
    let mut put = |id: VarInt, value: &[u8]| {
        [id, VarInt::from_u32(value.len() as u32)].iter().for_each(|number| number.encode(&mut changed));
        changed.extend_from_slice(value);
    };
    params.write(&mut written);
    let mut rest = &written[..];
    while !rest.is_empty() {
        let (id, length) = (VarInt::decode(&mut rest).ok()?, VarInt::decode(&mut rest).ok()?);
        let value = rest.split_off(..length.into_inner() as usize)?;
        if delays.iter().all(|(replaced, _)| id != *replaced) {
            put(id, value);
        }
    }
    for (id, delay) in delays {
        let mut value = Vec::new();
        VarInt::from_u32(delay as u32).encode(&mut value);
        put(id, &value);
    }
    TransportParameters::read(Side::Server, &mut &changed[..]).ok()
}

/// What a client has received since it last sent anything. More than a trickle may have filled the node's congestion
/// window, and must not wait for the longer delay.
#[derive(Default)]
pub(crate) struct Debt {
    bytes: usize,
    pub due: Option<Instant>,
}

impl Debt {
    pub fn add(&mut self, packet_bytes: usize, now: Instant) {
        self.bytes += packet_bytes;
        if self.due.is_none() && (packet_bytes >= FULL_PACKET_BYTES || self.bytes >= LEAST_WINDOW_BYTES) {
            self.due = Some(now + USUAL_DELAY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_trickle_waits_for_the_longer_delay() {
        let now = Instant::now();
        let due = |packets: &[usize]| {
            let mut debt = Debt::default();
            packets.iter().zip(0..).for_each(|(bytes, ms)| debt.add(*bytes, now + Duration::from_millis(ms)));
            debt.due.map(|due| (due - now).as_millis())
        };
        assert_eq!([due(&[300; 7]), due(&[1200, 1200]), due(&[900; 4])], [None, Some(25), Some(27)]);
    }
}
