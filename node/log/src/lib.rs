//! The replicated log.

pub mod cluster;
pub mod tail;
