//! What a node does unasked: it follows its shards and the metadata, and removes what has outlived its time.

use std::time::Duration;

use fascicle_actors::council;
use fascicle_actors::{Control, Outcome};
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::Table;
use fascicle_wire::{Code, Fault};
use tokio::task::JoinSet;

use super::Service;
use crate::{meta, now_ms};

const TIDY_EVERY: Duration = Duration::from_secs(600);
const PAGE: usize = 1000;

impl Service {
    pub(crate) fn start_chores(&self) -> JoinSet<()> {
        let mut chores = JoinSet::new();
        for shard in 0..self.log().shard_count() {
            chores.spawn(self.clone().follow_ownership(shard));
        }
        chores.spawn(self.clone().follow_metadata());
        chores.spawn(self.clone().keep_tidy());
        chores.spawn(self.clone().hand_over_workspaces());
        chores.spawn(self.clone().remove_leftover_workspaces());
        chores.spawn(self.clone().report_sandbox());
        chores
    }

    /// Calls `visit` for every thread of the cluster.
    pub(super) async fn each_thread<F: Future<Output = Result<(), Fault>>>(
        &self,
        mut visit: impl FnMut(ThreadInfo) -> F,
    ) -> Result<(), Fault> {
        let mut after = None;
        loop {
            let page = self.log().threads(after.as_deref(), PAGE).await?;
            for thread in page.threads {
                match visit(thread).await {
                    Err(fault) if fault.code != Code::Gone => return Err(fault),
                    _ => {}
                }
            }
            if !page.has_more {
                return Ok(());
            }
            after = page.next_cursor;
        }
    }

    async fn follow_ownership(self, shard: u16) {
        let mut ownership = self.log().ownership(shard);
        loop {
            let epoch = *ownership.borrow_and_update();
            match epoch {
                Some(epoch) => self.actors().gain(shard, epoch).await,
                None => self.actors().lose(shard),
            }
            if ownership.changed().await.is_err() {
                return self.actors().lose(shard);
            }
        }
    }

    async fn follow_metadata(self) {
        let mut changes = self.log().meta_changes();
        loop {
            self.tokens().end_revoked();
            let agents = self.0.agents.clone();
            tokio::task::spawn_blocking(move || agents.prepare());
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn keep_tidy(self) {
        let retentions = [self.settings().retain_closed, self.settings().retain_idle].into_iter().flatten();
        let period = retentions.map(|time| time / 4).fold(TIDY_EVERY, Duration::min);
        loop {
            tokio::time::sleep(period).await;
            // One node is enough, and the owner of the first shard is as good as any.
            if self.log().ownership(0).borrow().is_some()
                && let Err(fault) = self.tidy().await
            {
                tracing::warn!(%fault, "cannot remove expired records; trying again later");
            }
        }
    }

    async fn tidy(&self) -> Result<(), Fault> {
        let mut stale = meta::stale_receipts(self.log())?;
        stale.extend(self.tokens().expired()?.into_iter().chain(self.ledger().stale_accounts()));
        for changes in stale.chunks(PAGE) {
            self.log().meta_write(changes.to_vec()).await?;
        }
        if self.settings().retain_closed.or(self.settings().retain_idle).is_none() {
            return Ok(());
        }
        let root = &self.root().await?;
        self.each_thread(|thread| async move {
            if self.has_outlived(&thread)
                && !self.has_work(&thread).await?
                // The page may be old by now.
                && self.has_outlived(&self.log().thread(&thread.id).await?)
            {
                self.control(root, &thread.id, Control::Delete, None).await?;
                tracing::info!(thread = thread.id, "deleted a thread past its retention");
            }
            Ok(())
        })
        .await
    }

    async fn has_work(&self, thread: &ThreadInfo) -> Result<bool, Fault> {
        let is_busy = !self.log().notes(Table::Busy, &thread.id, None, 1).await?.is_empty();
        // Deleting a group's log would retire its name under its members.
        if let Some(group) = thread.group.as_deref().filter(|_| council::is_log(&thread.id)) {
            let everyone = council::MembersQuery { idle: true, group_id: None };
            return Ok(is_busy || !self.actors().council(group)?.members(everyone).await?.is_empty());
        }
        if is_busy || thread.closed || thread.agent.is_none() {
            return Ok(is_busy);
        }
        // A thread that is held, or waits for an approval, sleeps with its work.
        let state = self.ask_actor(&thread.id, Control::State, None).await?;
        Ok(!matches!(state, Outcome::State(state) if state.invocation_id.is_none() && state.queued.is_empty()))
    }

    fn has_outlived(&self, thread: &ThreadInfo) -> bool {
        let age = Duration::from_millis(now_ms().saturating_sub(thread.updated_ms));
        let settings = self.settings();
        // A setting for closed threads is the more particular one, so it holds even where it is the longer.
        settings.retain_closed.filter(|_| thread.closed).or(settings.retain_idle).is_some_and(|time| age >= time)
    }
}
