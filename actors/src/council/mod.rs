//! Council: one shared log for each group of threads, with pings between them.
//!
//! ```text
//! publish ─► the group's log ─► its outbox ─► a member's inbox ─► that member's next model call
//!                  ▲                                │
//!                  └──── the member's outbox ◄──────┘  seen, gave up, joined, complaint
//! ```
//!
//! A group's log is the thread `council:GROUP`. Its actor orders the publications, and keeps the indexes as notes, so
//! any node reads a page straight from the journal. Whatever must cross from one shard to another commits first, in an
//! outbox, and is safe to deliver twice.

mod courier;
mod draft;
mod group;
mod handle;
mod improve;
mod inbox;
mod index;
mod member;
mod outbox;
mod pages;
mod requests;
mod roster;
mod seat;
mod team;
mod turnstile;

use std::sync::Arc;

use fascicle_wire::api::{CreateThread, ThreadInfo};
use fascicle_wire::journal::Note;
use fascicle_wire::{Code, Fault};

pub use self::draft::{Audience, Draft};
pub use self::handle::Council;
pub use self::improve::{Annotation, Complaint, ComplaintQuery, Failure, Settings};
pub use self::pages::{Page, ReadQuery, SessionPage, ThreadRoot, ThreadsQuery};
pub(crate) use self::roster::Presence;
pub use self::roster::{MemberState, MembersQuery, Participant};
pub use self::seat::Seat;
pub(crate) use self::team::leads;
pub use self::team::{Spawn, Spawned};
use crate::{Extension, Thread};

/// What `doc("council")` gives a model.
pub const GUIDE: &str = include_str!("guide.md");

/// Past this many wakes in a row, a member may still answer but may ping nobody.
pub const MAX_HOPS: u32 = 32;

const LOG_PREFIX: &str = "council:";
const GROUP_BYTES: usize = 128;

/// The id of the thread that is a group's log.
pub fn log_id(group: &str) -> String {
    format!("{LOG_PREFIX}{group}")
}

pub fn is_log(thread: &str) -> bool {
    thread.starts_with(LOG_PREFIX)
}

/// The group that a thread is a member of. One with no agent could not read a ping, and is a member of none.
pub(crate) fn group_of(info: &ThreadInfo) -> Option<&str> {
    info.agent.as_ref().and(info.group.as_deref())
}

fn check_group(group: &str) -> Result<(), Fault> {
    if group.trim().is_empty() || group.len() > GROUP_BYTES || group.contains(|c: char| c.is_control() || c == '/') {
        let message = format_args!("a group's name is 1 to {GROUP_BYTES} bytes, with no slash or control character");
        return Err(Fault::bad_request(message));
    }
    Ok(())
}

/// Checks a new thread's id and group. A new member gets the note that will enrol it.
pub(crate) fn check_create(id: &str, request: &CreateThread) -> Result<Option<Note>, Fault> {
    if is_log(id) {
        return Err(Fault::bad_request(format_args!("ids that start with {LOG_PREFIX:?} are kept for Council's logs")));
    }
    let Some(group) = &request.group else { return Ok(None) };
    check_group(group)?;
    Ok(request.agent.as_ref().map(|_| outbox::first_note(log_id(group), courier::Letter::Join)))
}

pub(crate) fn attach(thread: &Thread) -> Option<Arc<dyn Extension>> {
    match thread.id().strip_prefix(LOG_PREFIX) {
        Some(name) => Some(group::Group::attach(thread, name)),
        None => Some(member::Member::attach(thread, group_of(thread.info())?)),
    }
}

pub(crate) fn only_by_publishing() -> Fault {
    Fault::new(
        Code::Conflict,
        "this thread is a Council group's log: only publishing adds to it, and it is never closed",
    )
}

/// The start of `text`, within `bytes` even with the mark of a cut. Says whether it was cut.
fn shorten(text: &str, bytes: usize) -> (String, bool) {
    const MARK: char = '…';
    if text.len() <= bytes {
        return (text.to_owned(), false);
    }
    (format!("{}{MARK}", &text[..text.floor_char_boundary(bytes - MARK.len_utf8())]), true)
}
