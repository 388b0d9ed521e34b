//! Finding a group's owner, and what to say when there is none.

use std::time::Duration;

use fascicle_wire::Fault;
use tokio::time::{Instant, sleep, timeout_at};

use super::Cluster;
use super::reports::Led;
use crate::peer::SILENCE;
use crate::raft::{GroupId, NodeId, group_name};

/// How long a request waits for a group to have an owner. An election takes less than half of it.
pub(super) const OWNER_WITHIN: Duration = Duration::from_secs(4);
/// The least time between two tries of one request.
const RETRY_AFTER: Duration = Duration::from_millis(20);

impl Cluster {
    /// The group as its present owner describes it, if that node is known and answers.
    pub(super) fn led(&self, group: GroupId) -> Option<Led> {
        let led = self.reports.group(group, |led, is_current| is_current.then(|| led.clone()))??;
        self.is_live(led.placement.leader).then_some(led)
    }

    pub fn owner(&self, group: GroupId) -> Option<NodeId> {
        if self.local.queue(group).is_open() {
            return Some(self.me);
        }
        let leader = self.reports.group(group, |led, is_current| is_current.then_some(led.placement.leader))??;
        (leader != self.me && self.peers.is_live(leader)).then_some(leader)
    }

    /// Waits through an election, but not where there can be none.
    pub async fn await_owner(&self, group: GroupId, deadline: Instant) -> Result<NodeId, Fault> {
        let mut changed = self.reports.changed.subscribe();
        loop {
            if let Some(owner) = self.owner(group) {
                return Ok(owner);
            }
            self.check_majority(group)?;
            if timeout_at(deadline, changed.changed()).await.is_err() {
                let name = group_name(group);
                return Err(Fault::unavailable(format_args!("{name} has no leader that this node reaches; try again")));
            }
        }
    }

    /// Runs `attempt` against the group's owner, and again against its successors while that is safe: `attempt` must be
    /// harmless to repeat after any fault for which `repeats` is true.
    pub(super) async fn with_owner<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        group: GroupId,
        repeats: impl Fn(&Fault) -> bool,
        mut attempt: impl FnMut(NodeId) -> F,
    ) -> Result<T, Fault> {
        let deadline = Instant::now() + OWNER_WITHIN;
        loop {
            let owner = self.await_owner(group, deadline).await?;
            match self.unless_replaced(group, owner, attempt(owner)).await {
                Err(fault) if repeats(&fault) && Instant::now() < deadline => sleep(RETRY_AFTER).await,
                outcome => return outcome,
            }
        }
    }

    /// Stops waiting for an owner that has been replaced without a word.
    pub(super) async fn unless_replaced<T>(
        &self,
        group: GroupId,
        owner: NodeId,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let replaced = async {
            let mut changed = self.reports.changed.subscribe();
            while self.owner(group) == Some(owner) {
                _ = changed.changed().await;
            }
            // One that hands over in good order still answers what it has taken.
            let patience = Instant::now() + SILENCE;
            while Instant::now() < patience && (owner == self.me || self.peers.silent_for(owner) < SILENCE / 3) {
                sleep(RETRY_AFTER).await;
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = replaced => Err(Fault::unavailable(format_args!(
                "{} lost its leader during the request, which may or may not have taken effect; repeat it",
                group_name(group)
            ))),
        }
    }

    pub(super) fn is_live(&self, node: NodeId) -> bool {
        node == self.me || self.peers.is_live(node)
    }

    fn check_majority(&self, group: GroupId) -> Result<(), Fault> {
        let own = || Some(self.local.group(group)?.raft.voter_ids().collect());
        let reported = self.reports.group(group, |led, _| led.placement.voters.clone());
        let Some(voters) = reported.or_else(own).filter(|voters| !voters.is_empty()) else { return Ok(()) };
        let is_down = |node: &&NodeId| **node != self.me && self.peers.silent_for(**node) >= SILENCE;
        let down: Vec<_> = voters.iter().filter(is_down).map(|node| format!("node {node}")).collect();
        let reached = voters.len() - down.len();
        if reached > voters.len() / 2 {
            return Ok(());
        }
        Err(Fault::unavailable(format_args!(
            "no quorum for {}: this node reaches {reached} of its {} voters, and not {}. Use another node, or bring those back",
            group_name(group),
            voters.len(),
            down.join(" or ")
        )))
    }
}
