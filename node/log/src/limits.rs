//! What is refused before it is proposed, since a write that broke `apply` would break every replica at every start.

use fascicle_wire::journal::{Action, RequestId, Write};
use fascicle_wire::{Code, Fault};

use crate::MetaChange;
use crate::query::Query;

/// The longest id, name or key. A row's key is made of at most three, and must stay under fjall's 64 KiB.
const MAX_KEY_BYTES: usize = 16 << 10;
const MAX_WRITE_BYTES: usize = 1 << 30;

/// Checks a write, and gives about its encoded size.
#[inline]
pub fn check_write(write: &Write) -> Result<usize, Fault> {
    let mut records = write.batch.iter();
    if records.by_ref().count() != write.batch.count() as usize || !records.0.is_empty() {
        return Err(Fault::bad_request("the batch does not hold as many whole entries as it says"));
    }
    if write.thread.is_empty() {
        return Err(Fault::bad_request("a thread's id cannot be empty"));
    }
    if write.fence.is_none() && write.receipts.len() > 1 {
        return Err(Fault::bad_request("only a fenced write can answer several requests"));
    }
    let mut bytes = key(&write.thread)? + write.batch.bytes().len();
    if let Action::Create(spec) = &write.action {
        for text in [&spec.agent, &spec.name, &spec.group].into_iter().flatten() {
            bytes += key(text)?;
        }
    }
    for receipt in &write.receipts {
        bytes += request(&receipt.request)? + receipt.answer.len();
    }
    for note in &write.notes {
        bytes += key(&note.key)? + note.value.as_ref().map_or(0, |value| value.len());
    }
    size(bytes)
}

pub fn check_meta(changes: &[MetaChange]) -> Result<usize, Fault> {
    let sizes = changes.iter().map(|change| {
        let values = change.value.iter().chain(change.expect.iter().flatten());
        Ok(key(&change.key)? + values.map(|value| value.len()).sum::<usize>())
    });
    size(sizes.sum::<Result<_, Fault>>()?)
}

pub fn check_query(query: &Query) -> Result<(), Fault> {
    let texts = match query {
        Query::Thread(thread) => [Some(thread), None, None],
        Query::Threads { after, .. } => [after.as_ref(), None, None],
        Query::Read(read) => [Some(&read.thread), None, None],
        Query::Recall { thread, request: id } => request(id).map(|_| [Some(thread), None, None])?,
        Query::Note { thread, key, .. } => [Some(thread), Some(key), None],
        Query::Notes { thread, after, .. } => {
            [thread.as_ref(), after.as_ref().map(|after| &after.0), after.as_ref().map(|after| &after.1)]
        }
    };
    texts.into_iter().flatten().try_for_each(|text| key(text).map(drop))
}

#[inline]
fn request(request: &RequestId) -> Result<usize, Fault> {
    match request {
        RequestId::Key { key: text, .. } => key(text),
        RequestId::Producer { .. } => Ok(32),
    }
}

#[inline]
fn key(text: &str) -> Result<usize, Fault> {
    within("an id, name or key", text.len(), MAX_KEY_BYTES)
}

#[inline]
fn size(bytes: usize) -> Result<usize, Fault> {
    within("a write", bytes, MAX_WRITE_BYTES)
}

#[inline]
fn within(what: &str, bytes: usize, limit: usize) -> Result<usize, Fault> {
    if bytes > limit {
        return Err(Fault::new(Code::TooLarge, format_args!("{what} of {bytes} bytes is past the limit of {limit}")));
    }
    Ok(bytes)
}
