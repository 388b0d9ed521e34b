//! The keys of a group's notes. Each page and each check is one seek among them, however long the log is.

use std::fmt::Display;

use fascicle_wire::Fault;

/// A [`Settings`](super::Settings).
pub(super) const SETTINGS: &str = "settings";
/// By session id: a [`Participant`](super::Participant).
pub(super) const MEMBERS: &str = "member/";
/// By `thread_id`: a [`ThreadRoot`](super::ThreadRoot).
pub(super) const ROOTS: &str = "root/";
/// By entry and recipient: a required reply that is still awaited.
pub(super) const AWAITED: &str = "awaited/";

/// A number that sorts as text.
pub(super) struct Id(pub u64);

impl Display for Id {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

pub(super) fn parse_id(text: &str) -> Result<u64, Fault> {
    u64::from_str_radix(text, 16).map_err(Fault::internal)
}

pub(super) fn key(prefix: &str, id: u64) -> String {
    format!("{prefix}{}", Id(id))
}

/// By entry: the continuations of a Council thread.
pub(super) fn continuations(thread_id: u64) -> String {
    format!("in/{}/", Id(thread_id))
}

/// By recipient: the state of each reply that an entry requires.
pub(super) fn replies(entry_id: u64) -> String {
    format!("reply/{}/", Id(entry_id))
}

pub(super) fn awaited(entry_id: u64, recipient: &str) -> String {
    format!("{AWAITED}{}/{recipient}", Id(entry_id))
}

/// Newest first: the requests that a member has not answered in a Council thread.
pub(super) fn asks(thread_id: u64, recipient: &str) -> String {
    // The length keeps one id from being the start of another.
    format!("ask/{}/{}:{recipient}/", Id(thread_id), recipient.len())
}

pub(super) fn ask(thread_id: u64, recipient: &str, entry_id: u64) -> String {
    key(&asks(thread_id, recipient), !entry_id)
}
