//! The replicated log.

pub mod tail;
