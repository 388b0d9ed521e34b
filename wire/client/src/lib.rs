//! The QUIC client for Fascicle.
