//! A [`Machine`], as openraft sees it. A snapshot is the machine's last checkpoint.

use std::io;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};

use super::{LogId, Snapshot, SnapshotMeta, StoredMembership, TypeConfig};
use crate::machine::Machine;
use crate::store::SnapshotData;

#[derive(Clone)]
pub struct StateMachine(pub(crate) Arc<Machine>);

impl StateMachine {
    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Machine) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let machine = self.0.clone();
        tokio::task::spawn_blocking(move || work(&machine).inspect_err(|error| machine.storage.fail(error))).await?
    }
}

impl RaftStateMachine<TypeConfig> for StateMachine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let SnapshotMeta { last_log_id, last_membership } = self.0.applied();
        Ok((last_log_id, last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<TypeConfig>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let outcomes = self.0.apply(entry).inspect_err(|error| self.0.storage.fail(error))?;
            if let Some(responder) = responder {
                responder.send(outcomes);
            }
            // A long backlog must not hold up the other groups' heartbeats.
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, data: SnapshotData) -> io::Result<()> {
        let meta = meta.clone();
        self.on_disk(move |machine| machine.install(meta, data)).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        self.on_disk(Machine::snapshot).await
    }
}

impl RaftSnapshotBuilder<TypeConfig> for StateMachine {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.on_disk(|machine| {
            machine.checkpoint()?;
            machine.snapshot()?.ok_or_else(|| io::Error::other("the replica was removed"))
        })
        .await
    }
}
