//! Carries out the plan. The leader of the metadata group chooses each step, and the group's own leader takes it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fascicle_wire::cluster::Standing;
use fascicle_wire::journal::Table;
use fascicle_wire::{Code, Fault};
use futures_util::future::join_all;
use openraft::raft::Precondition;
use openraft::{ChangeMembers, EmptyNode};
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use super::plan::{Node, Step, Survey};
use super::pulse::REPORT_EVERY;
use super::request::Request;
use crate::peer::Lane;
use crate::query::{Answer, Query};
use crate::raft::{GroupId, LogId, META, NodeId, group_name};

/// How long a leader's move waits for its shard to have no running work.
const QUIET_WITHIN: Duration = Duration::from_secs(60);
/// A node must have been up this long before work is evened out onto it, so that one in a crash loop attracts none.
const STEADY_AFTER: Duration = Duration::from_secs(2);
/// The service of [`Log::before_removal`](crate::Log::before_removal).
pub(super) const MAY_LEAVE: u8 = 0;
const STEP_WITHIN: Duration = Duration::from_secs(5);
const HANDOVER_WITHIN: Duration = Duration::from_secs(3);

impl Cluster {
    pub(super) async fn reconcile(self: Arc<Self>) {
        let (mut changed, mut ownership) = (self.reports.changed.subscribe(), self.local.queue(META).ownership());
        let (mut unsteady_at, mut retry_at) = (Instant::now(), BTreeMap::new());
        loop {
            self.company().await;
            _ = ownership.wait_for(Option::is_some).await;
            changed.mark_unchanged();
            let mut survey = self.survey(|node| self.is_live(node));
            self.finish_removals(&survey).await;
            if survey.nodes.values().any(|node| !node.live && !node.gone) {
                unsteady_at = Instant::now();
            }
            survey.complete &= unsteady_at.elapsed() >= STEADY_AFTER;
            let is_due = |group: &GroupId| retry_at.get(group).is_none_or(|at| *at <= Instant::now());
            let Some((group, step)) = survey.steps().into_iter().find(|(group, _)| is_due(group)) else {
                _ = timeout(REPORT_EVERY, changed.changed()).await;
                continue;
            };
            if let Err(fault) = self.order(group, step.clone()).await {
                tracing::debug!("{}: {step:?} must wait: {fault}", group_name(group));
                retry_at.insert(group, Instant::now() + REPORT_EVERY);
            }
        }
    }

    pub(super) fn survey(&self, answers: impl Fn(NodeId) -> bool) -> Survey {
        let roster = self.members.now();
        let nodes = roster.present().map(|(id, member)| {
            let has_its_address = |(other, with): (NodeId, &super::roster::Member)| {
                with.addresses.peer == member.addresses.peer && answers(other)
            };
            // Where another member answers in its place, as after a wipe, there is nothing to wait for.
            let gone = !answers(id)
                && (self.peers.silent_for(id) >= self.replace_after || roster.present().any(has_its_address));
            let live = answers(id) && self.reports.of(id).is_some_and(|report| !report.is_unfit);
            (id, Node { standing: member.standing, live, gone })
        });
        let led = self.groups().filter_map(|group| Some((group, self.led(group)?.placement)));
        let groups: BTreeMap<_, _> = led.filter(|(_, placement)| answers(placement.leader)).collect();
        Survey { nodes: nodes.collect(), complete: groups.len() == self.groups().count(), groups }
    }

    async fn finish_removals(&self, survey: &Survey) {
        let is_empty = |id| survey.complete && !survey.groups.values().any(|group| group.holds(id));
        for (id, _) in survey.nodes.iter().filter(|(id, node)| node.standing == Standing::Leaving && is_empty(**id)) {
            if self.is_live(*id) && !self.may_leave(*id).await {
                continue;
            }
            match self.set_standing(*id, Standing::Removed).await {
                Ok(()) => tracing::info!("node {id} is removed"),
                Err(fault) => tracing::debug!("the removal of node {id} must wait: {fault}"),
            }
        }
    }

    async fn may_leave(&self, node: NodeId) -> bool {
        let answer = timeout(STEP_WITHIN, self.call(node, MAY_LEAVE, Default::default())).await;
        // A node without the service keeps nothing outside the log.
        answer.is_ok_and(|answer| answer.err().is_none_or(|fault| fault.code == Code::NotOwner))
    }

    async fn order(&self, group: GroupId, step: Step) -> Result<(), Fault> {
        let led = self.led(group).ok_or_else(|| Fault::unavailable("it has no leader"))?;
        let (leader, membership) = (led.placement.leader, led.membership);
        if leader == self.me {
            self.take_step(group, membership, step).await?;
            self.report();
        } else {
            let request = Request::Step { group, membership, step };
            let asking = timeout(STEP_WITHIN * 2, self.peers.ask(leader, Lane::Control, &request, &[]));
            self.hear(leader, asking.await.map_err(Fault::unavailable)??.0);
        }
        Ok(())
    }

    /// Refuses a step that was planned for other members than the group has now.
    pub(super) async fn take_step(&self, id: GroupId, membership: Option<LogId>, step: Step) -> Result<(), Fault> {
        let is_current = self.describe(id).is_some_and(|led| led.membership == membership);
        let raft = self.replica(id)?.raft.clone();
        if !is_current {
            return Err(Fault::new(Code::Conflict, "the group has changed"));
        }
        let change = match &step {
            Step::MoveLeader(heir) => {
                self.check_quiet(id).await?;
                let _turn = self.handing_over.lock().await;
                return self.hand_over(id, *heir).await;
            }
            Step::AddLearner(node) => ChangeMembers::AddNodes([(*node, EmptyNode::default())].into()),
            Step::RemoveLearner(node) => ChangeMembers::RemoveNodes([*node].into()),
            Step::SetVoters(voters) => {
                if !voters.contains(&self.me) {
                    self.check_quiet(id).await?;
                }
                ChangeMembers::ReplaceAllVoters(voters.clone())
            }
        };
        let unchanged = Precondition::LastMembershipLogId { last_membership_log_id: membership };
        let changing = timeout(STEP_WITHIN, raft.change_membership_if(change, true, [unchanged]));
        changing.await.map_err(Fault::unavailable)?.map_err(Fault::unavailable)?;
        tracing::debug!("{}: {step:?}", group_name(id));
        // Small groups catch up at once, and saying so spares the reconciler its wait for the next report.
        let until = Instant::now() + REPORT_EVERY;
        let is_behind = |node: &NodeId| self.is_live(*node);
        while Instant::now() < until && self.describe(id).is_some_and(|led| led.placement.behind.iter().any(is_behind))
        {
            sleep(Duration::from_millis(15)).await;
        }
        Ok(())
    }

    /// Refuses to move a leader while its shard has running work, up to [`QUIET_WITHIN`] after the first refusal.
    async fn check_quiet(&self, group: GroupId) -> Result<(), Fault> {
        let busy = Query::Notes { table: Table::Busy, thread: None, after: None, limit: 1 };
        let is_busy = group != META
            && matches!(self.replica(group)?.query(busy).await?, Answer::Notes(notes) if !notes.is_empty());
        let (mut waits, now) = (self.quiet_waits.lock(), Instant::now());
        let (first, last) = waits.entry(group).or_insert((now, now));
        // A move that was no longer asked for starts its wait anew.
        if now - std::mem::replace(last, now) > QUIET_WITHIN / 2 {
            *first = now;
        }
        if is_busy && now - *first < QUIET_WITHIN {
            return Err(Fault::new(Code::Busy, "it has running work"));
        }
        waits.remove(&group);
        Ok(())
    }

    /// Answers the writes that this node has taken, gives up ownership, and only then lets the heir stand.
    async fn hand_over(&self, id: GroupId, heir: NodeId) -> Result<(), Fault> {
        let (replica, queue) = (self.replica(id)?, self.local.queue(id));
        let _sealed = queue.seal(HANDOVER_WITHIN / 2).await;
        replica.raft.trigger().transfer_leader(heir).await.map_err(Fault::unavailable)?;
        let mut changed = self.reports.changed.subscribe();
        let succeeded =
            async { while self.owner(id).is_none_or(|owner| owner == self.me) && changed.changed().await.is_ok() {} };
        let late = |_| Fault::unavailable(format_args!("node {heir} did not take {} over", group_name(id)));
        timeout(HANDOVER_WITHIN, succeeded).await.map_err(late)
    }

    /// Hands every group that it can to the voter that leads least.
    pub(super) async fn hand_over_all(&self) {
        let _turn = self.handing_over.lock().await;
        if self.groups().all(|id| !self.local.queue(id).is_open()) {
            return;
        }
        // First, so that nothing is handed back.
        let answered = self.swap_reports().await;
        let mut fit: BTreeMap<_, _> = (answered.into_iter())
            .filter_map(|node| self.reports.of(node).filter(|report| !report.is_unfit).map(|it| (node, it.led.len())))
            .collect();
        let led: BTreeMap<_, _> = self.groups().filter_map(|id| Some((id, self.describe(id)?.placement))).collect();
        let moves = led.iter().filter_map(|(id, placement)| {
            let voters = fit.iter_mut().filter(|(node, _)| placement.voters.contains(node));
            let (heir, leads) = voters.min_by_key(|(node, leads)| (placement.behind.contains(node), **leads))?;
            *leads += 1;
            Some((*id, *heir))
        });
        let moves: Vec<_> = moves.collect();
        let moved =
            join_all(moves.iter().map(async |(id, heir)| self.hand_over(*id, *heir).await.is_ok() && *id != META));
        let moved = moved.await.into_iter().filter(|moved| *moved).count();
        if !moves.is_empty() {
            tracing::info!("handed over {moved} of {} shards", led.keys().filter(|id| **id != META).count());
        }
    }
}
