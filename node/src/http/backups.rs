//! A backup, fetched in numbered pieces, so that it passes through calls on either gateway and outlives a reconnect.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use bytes::Bytes;
use fascicle_log::Backup;
use fascicle_wire::api::{BackupBegun, Scope};
use fascicle_wire::{Code, Fault};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};

use super::{Answer, Body, Path};
use crate::{Caller, Service};

const PIECE_BYTES: usize = 2 << 20;
/// Each keeps old files from being deleted.
const MAX_OPEN: usize = 4;
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// A piece's number, and where it is wanted.
type Fetch = (u64, oneshot::Sender<Result<Bytes, Fault>>);
type Open = Arc<Mutex<HashMap<String, mpsc::Sender<Fetch>>>>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Wish {
    this_node: bool,
}

pub fn routes() -> Router<Service> {
    let routes = Router::new().route("/v1/backups", post(begin)).route("/v1/backups/{id}/{piece}", get(piece));
    routes.layer(Extension(Open::default()))
}

async fn begin(
    State(service): State<Service>,
    Extension(open): Extension<Open>,
    caller: Caller,
    Body(Wish { this_node }): Body<Wish>,
) -> Answer<Json<BackupBegun>> {
    caller.may(Scope::Admin)?;
    let (id, (sender, fetches)) = (service.log().mint_id(None), mpsc::channel(1));
    {
        let mut open = open.lock();
        open.retain(|_, backup| !backup.is_closed());
        if open.len() >= MAX_OPEN {
            return Err(Fault::new(Code::Busy, format_args!("{MAX_OPEN} backups are running; try again later")).into());
        }
        open.insert(id.clone(), sender);
    }
    let backup = service.log().backup(this_node).await?;
    tracing::info!(by = caller.token().id, "began a backup");
    let estimated_bytes = backup.estimated_bytes;
    tokio::spawn(hand_out(backup, fetches));
    Ok(Json(BackupBegun { id, estimated_bytes }))
}

async fn piece(
    Extension(open): Extension<Open>,
    caller: Caller,
    Path((id, number)): Path<(String, u64)>,
) -> Answer<Bytes> {
    caller.may(Scope::Admin)?;
    let unknown = || Fault::new(Code::NotFound, "this node has no such backup running; begin another");
    let (backup, (sender, piece)) = (open.lock().get(&id).cloned().ok_or_else(unknown)?, oneshot::channel());
    backup.send((number, sender)).await.map_err(|_| unknown())?;
    Ok(piece.await.map_err(|_| unknown())??)
}

/// Gives each piece in turn, or the last one again, until an empty one or a failure.
async fn hand_out(mut backup: Backup, mut fetches: mpsc::Receiver<Fetch>) {
    let (mut next, mut last) = (0, None);
    while let Ok(Some((number, answer))) = tokio::time::timeout(ABANDONED_AFTER, fetches.recv()).await {
        if number == next {
            (next, last) = (next + 1, Some(read_piece(&mut backup).await));
        }
        let has_ended = last.as_ref().is_some_and(|last| last.as_ref().map_or(true, Bytes::is_empty));
        let piece = last.clone().filter(|_| number == next - 1);
        _ = answer.send(piece.unwrap_or_else(|| Err(Fault::bad_request(format_args!("the next piece is {next}")))));
        if has_ended {
            return;
        }
    }
}

async fn read_piece(backup: &mut Backup) -> Result<Bytes, Fault> {
    let mut piece = Vec::new();
    while piece.len() < PIECE_BYTES
        && let Some(bytes) = backup.bytes.try_next().await?
    {
        piece.extend_from_slice(&bytes);
    }
    Ok(piece.into())
}
