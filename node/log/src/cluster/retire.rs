//! A member with damaged history stops, to be [rebuilt](super::rebuild), but only once the others can do without it.
//!
//! Its Raft log is whole, so its votes and acknowledgements are still good. It leads nothing meanwhile, being unfit.
//! Were each node to stop as soon as it found damage, two flipped bits could stop a cluster.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Cluster;
use super::plan::Placement;
use super::pulse::REPORT_EVERY;
use crate::raft::NodeId;

impl Cluster {
    pub(super) async fn retire_if_damaged(self: Arc<Self>) {
        let what = self.local.storage.health.await_damage().await;
        self.company().await;
        loop {
            // Said before the others are asked: of two nodes that try at once, at least one hears of the other.
            self.retiring.store(true, SeqCst);
            if self.can_be_spared(&self.swap_reports().await) {
                return self.local.storage.stop_for_rebuild(what);
            }
            self.retiring.store(false, SeqCst);
            tokio::time::sleep(REPORT_EVERY.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    fn can_be_spared(&self, answered: &BTreeSet<NodeId>) -> bool {
        let stays =
            |node: &NodeId| answered.contains(node) && self.reports.of(*node).is_some_and(|report| !report.is_retiring);
        let survey = self.survey(|node| node == self.me || stays(&node));
        let goes_on = |group: &Placement| {
            let staying = group.voters.iter().filter(|node| stays(node) && !group.behind.contains(node));
            // A damaged node does not count as live, and this one will be filled from the leader's copy.
            let is_led_well = survey.nodes.get(&group.leader).is_some_and(|leader| leader.live);
            is_led_well && !group.joint && staying.count() > group.voters.len() / 2
        };
        survey.complete && survey.groups.values().all(goes_on)
    }
}
