//! The one timer of a node that has peers: heartbeats, reports, and what follows from silence.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::Cluster;
use crate::peer::SILENCE;
use crate::raft::{HEARTBEAT, NodeId};

const HEARTBEATS_PER_REPORT: u32 = 4;
pub(super) const REPORT_EVERY: Duration = HEARTBEAT.saturating_mul(HEARTBEATS_PER_REPORT);

impl Cluster {
    /// Beats all groups at once, so that their heartbeats to a peer share one packet and one wake-up.
    pub(super) async fn pulse(self: Arc<Self>) {
        let mut beats = interval(HEARTBEAT);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut silent = BTreeSet::new();
        for beat in (0..HEARTBEATS_PER_REPORT).cycle() {
            self.company().await;
            beats.tick().await;
            let leading = self.groups().filter_map(|id| self.local.group(id)).filter(|group| group.raft.is_leader());
            let heartbeats = join_all(leading.map(async |group| group.raft.trigger().heartbeat().await));
            _ = timeout(HEARTBEAT, heartbeats).await;
            self.note_silences(&mut silent);
            if beat == 0 {
                self.spawn(|cluster| async move { cluster.swap_reports().await });
                self.review_feeds();
                self.abandon_unconfirmed();
            }
        }
    }

    /// Tells the others at once when this node gains or loses a group, or the roster changes.
    pub(super) async fn announce(self: Arc<Self>) {
        let mut ownerships: Vec<_> = self.groups().map(|group| self.local.queue(group).ownership()).collect();
        let mut roster = self.members.changes();
        loop {
            // Marked before the report is made, so that no change goes untold.
            ownerships.iter_mut().for_each(|ownership| ownership.mark_unchanged());
            self.spawn(|cluster| async move { cluster.swap_reports().await });
            tokio::select! {
                _ = select_all(ownerships.iter_mut().map(|ownership| Box::pin(ownership.changed()))) => {}
                _ = roster.changed() => {}
            }
        }
    }

    /// The slow work that reports call for.
    pub(super) async fn tidy(self: Arc<Self>) {
        loop {
            self.company().await;
            tokio::time::sleep(REPORT_EVERY).await;
            if self.is_unfit() {
                self.hand_over_all().await;
            }
            for id in self.groups().filter(|id| self.local.group(*id).is_some()) {
                if let Some(led) = self.led(id)
                    && let Err(fault) = self.erase_if_unwanted(id, &led).await
                {
                    tracing::warn!("cannot erase a replica that has moved: {fault}");
                }
            }
        }
    }

    /// An owner that no quorum confirms has probably been replaced, and should keep nobody waiting.
    fn abandon_unconfirmed(&self) {
        let unconfirmed = self.groups().filter(|id| self.unconfirmed_for(*id).is_some_and(|time| time > SILENCE));
        unconfirmed.for_each(|id| self.local.queue(id).close());
    }

    fn note_silences(&self, silent: &mut BTreeSet<NodeId>) {
        for node in self.others() {
            if self.peers.silent_for(node) < SILENCE {
                if silent.remove(&node) {
                    self.reports.troubles.lock().remove(&node);
                    tracing::info!("node {node} answers again");
                    self.reports.changed.send_replace(());
                }
            } else if silent.insert(node) {
                match self.reports.troubles.lock().remove(&node) {
                    Some(fault) => tracing::warn!("node {node} is down ({fault})"),
                    None => tracing::warn!("node {node} has not answered for {SILENCE:?}"),
                }
                self.peers.give_up_on(node);
                self.reports.changed.send_replace(());
            }
        }
    }
}
