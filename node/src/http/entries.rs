//! A thread's entries: appending them, and reading them as pages or as a stream.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use bytes::Bytes;
use fascicle_wire::api::Appended;
use fascicle_wire::journal::Read;
use fascicle_wire::payload::AgentError;
use fascicle_wire::{Code, Entry, EventTime, Fault, Filter, NewEntry, Payload, Projection, View, json};
use futures_util::{StreamExt, stream};
use serde::Deserialize;

use super::threads::page_size;
use super::{Answer, Body, Key, Path, Query, Refused, event_stream};
use crate::feed::{self, Framing, Reader};
use crate::{Caller, Service, now_ms};

/// A page ends at about this size, however few entries it has.
const PAGE_BYTES: u32 = 4 << 20;

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/v1/threads/{id}/entries", get(page).post(append))
        .route("/v1/threads/{id}/stream", get(follow))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Reading {
    /// As text, so that the refusal of a bad one can name the valid range.
    after: Option<String>,
    limit: Option<u32>,
    invocation_id: Option<String>,
    deltas: Option<bool>,
    #[serde(default)]
    view: View,
    follow: Option<bool>,
    /// The reader is the client whose leaving closes an ephemeral thread.
    #[serde(default)]
    attach: bool,
}

impl Reading {
    fn projection(&self, caller: &Caller) -> Projection {
        let filter = Filter {
            without_deltas: self.deltas == Some(false),
            invocation: self.invocation_id.clone(),
            ..Filter::default()
        };
        Projection { view: self.view, filter: caller.narrow(filter) }
    }
}

async fn append(
    State(service): State<Service>,
    caller: Caller,
    Path(id): Path<String>,
    key: Key,
    Body(entries): Body<Vec<NewEntry>>,
) -> Answer<Json<Appended>> {
    let request = key.request(&entries);
    Ok(Json(Appended { seq: service.append_entries(&caller, &id, entries, request).await? }))
}

async fn page(
    State(service): State<Service>,
    caller: Caller,
    Path(id): Path<String>,
    Query(reading): Query<Reading>,
) -> Answer {
    let after = cursor(&service, &caller, &id, reading.after.as_deref()).await?;
    let Projection { view, filter } = reading.projection(&caller);
    let read = Read { thread: id, after, filter, max_entries: page_size(reading.limit)?, max_bytes: PAGE_BYTES };
    Ok(([(header::CONTENT_TYPE, "application/json")], feed::page(service.log(), read, view).await?).into_response())
}

async fn follow(
    State(service): State<Service>,
    caller: Caller,
    Path(id): Path<String>,
    Query(reading): Query<Reading>,
    headers: HeaderMap,
) -> Answer {
    let resumed = headers.get("last-event-id").filter(|id| !id.is_empty());
    let resumed = resumed.map(|id| String::from_utf8_lossy(id.as_bytes()));
    let text = resumed.as_deref().or(reading.after.as_deref());
    let inside = text.filter(|_| reading.view != View::Entries).and_then(inside_entry);
    let after = cursor(&service, &caller, &id, inside.map(|(seq, _)| seq).or(text)).await?;
    let follow = reading.follow.unwrap_or(true);
    let mut reader = Reader::open(service.log(), &id, after, reading.projection(&caller), follow).await?;
    if let Some((_, index)) = inside {
        reader.resume_after_event(index);
    } else if resumed.is_some() && after == reader.head() && (!follow || is_closed_at(&service, &id, after).await?) {
        // The one answer after which an EventSource does not connect again.
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let attachment = reading.attach.then(|| service.attach(&caller, &id)).transpose()?;

    let sent = Arc::new(AtomicU64::new(after));
    // Boxed, since the state is moved for every event.
    let events = stream::unfold(Box::new((reader, sent.clone(), attachment)), |mut state| async {
        let (reader, sent, _) = &mut *state;
        let text = reader.next_text(Framing::Sse).await?;
        sent.store(reader.cursor(), Relaxed);
        Some((text, state))
    });
    // It also sends the headers on their way, through proxies that wait for a first byte.
    let opening = stream::iter([Ok(Bytes::from_static(b"retry: 1000\n\n"))]);
    Ok(event_stream(&service.clone(), &caller, opening.chain(events), move |fault| {
        if service.is_stopping() {
            // The client goes on from its cursor, here or elsewhere.
            return Bytes::new();
        }
        let is_entry = fault.code == Code::Unauthorized && reading.view == View::Entries;
        last_words(fault, is_entry.then(|| (id, sent.load(Relaxed)))).into()
    }))
}

/// The two halves of `seq.index`.
fn inside_entry(cursor: &str) -> Option<(&str, usize)> {
    let (seq, index) = cursor.split_once('.')?;
    Some((seq, index.parse().ok()?))
}

async fn cursor(service: &Service, caller: &Caller, thread: &str, text: Option<&str>) -> Result<u64, Fault> {
    caller.may_read(thread)?;
    service.check_length("the thread's id", thread)?;
    let Some(text) = text else { return Ok(0) };
    match text.parse() {
        Ok(cursor) => Ok(cursor),
        Err(_) => {
            let head = service.thread(thread).await?.seq;
            Err(Fault::bad_request(format_args!("use a cursor from 0 to {head}; {text:?} is not one")))
        }
    }
}

async fn is_closed_at(service: &Service, thread: &str, seq: u64) -> Result<bool, Fault> {
    service.thread(thread).await.map(|thread| thread.closed && thread.seq == seq)
}

/// Neither event has an `id:`, since neither is in the log.
fn last_words(fault: Fault, auth_error_at: Option<(String, u64)>) -> String {
    let mut text = String::new();
    if let Some((thread_id, seq)) = auth_error_at {
        let payload = Payload::AgentError(AgentError::Auth { message: fault.message.clone() });
        let time = EventTime { ms: now_ms(), seq };
        let entry = Entry { id: "auth-error".into(), time, thread_id, invocation_id: None, payload, billing: None };
        text += &format!("data: {}\n\n", json::to_line(&entry).unwrap_or_default());
    }
    text + &format!("event: fault\ndata: {}\n\n", json::to_line(&Refused::from(fault).body()).unwrap_or_default())
}
