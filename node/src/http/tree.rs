//! One stream for a thread and all its subagents.

use axum::Router;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::routing::get;
use bytes::Bytes;
use fascicle_client::{Entries, Tree};
use fascicle_log::Log;
use fascicle_wire::{Code, Fault, Filter, Projection, json};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use serde::Deserialize;

use super::{Answer, Path, Query, Refused, event_stream};
use crate::feed::Reader;
use crate::{Caller, Service};

pub fn routes() -> Router<Service> {
    Router::new().route("/v1/threads/{id}/tree", get(follow))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Following {
    after: Option<String>,
    deltas: Option<bool>,
    follow: Option<bool>,
}

async fn follow(
    State(service): State<Service>,
    caller: Caller,
    Path(id): Path<String>,
    Query(Following { after, deltas, follow }): Query<Following>,
    headers: HeaderMap,
) -> Answer {
    caller.may_read(&id)?;
    caller.may_see_internals()?;
    let root = service.thread(&id).await?;
    // Anyone who may append to it could announce any thread as its child.
    if root.agent.is_none() {
        return Err(Fault::new(Code::Conflict, "the thread has no agent, and so no subagents; use its stream").into());
    }
    let resumed = headers.get("last-event-id").and_then(|id| id.to_str().ok()).filter(|id| !id.is_empty());
    let cursor = resumed.or(after.as_deref()).unwrap_or("0");
    if cursor.split(',').next().and_then(|seq| seq.parse::<u64>().ok()).is_some_and(|seq| seq > root.seq) {
        return Err(Fault::bad_request(format_args!("the cursor is past the last entry; use 0 to {}", root.seq)).into());
    }
    let (log, filter) = (service.log().clone(), Filter { without_deltas: deltas == Some(false), ..Filter::default() });
    let open = move |thread: &str, after| {
        entries(log.clone(), thread.to_owned(), after, filter.clone(), follow != Some(false))
    };
    let events = stream::unfold(Tree::resume(&id, cursor, open).await?, async |mut tree: Tree| {
        let entry = tree.next().await?.and_then(|entry| json::to_line(&entry));
        Some((entry.map(|entry| Bytes::from(format!("id: {}\ndata: {entry}\n\n", tree.cursor()))), tree))
    });
    let opening = stream::iter([Ok(Bytes::from_static(b"retry: 1000\n\n"))]);
    Ok(event_stream(&service, &caller, opening.chain(events), |fault| {
        format!("event: fault\ndata: {}\n\n", json::to_line(&Refused::from(fault).body()).unwrap_or_default()).into()
    }))
}

fn entries(log: Log, thread: String, after: u64, filter: Filter, follow: bool) -> Entries {
    let opened = async move {
        let reader = Reader::open(&log, &thread, after, Projection { filter, ..Projection::default() }, follow).await?;
        let runs = stream::unfold(reader, async |mut reader: Reader| Some((reader.next_runs().await?, reader)));
        let decode =
            move |runs: Vec<fascicle_wire::Run>| Vec::from_iter(runs.iter().flat_map(|run| run.entries(&thread)));
        Ok::<_, Fault>(runs.map_ok(decode).map_ok(stream::iter).try_flatten())
    };
    opened.try_flatten_stream().boxed()
}
