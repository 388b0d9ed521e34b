//! Where replicas and leaders should be, decided from where they are. Nothing here remembers or performs anything, so
//! any node can take the work up at any point.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fascicle_wire::cluster::Standing;
use serde::{Deserialize, Serialize};

use crate::raft::{GroupId, META, NodeId};

/// How many nodes keep each group.
pub(super) const REPLICAS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub standing: Standing,
    pub live: bool,
    /// Silent for so long that its replicas should be made again elsewhere.
    pub gone: bool,
}

/// A group as its leader sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Placement {
    pub leader: NodeId,
    /// During a change of voters, the new ones.
    pub voters: BTreeSet<NodeId>,
    pub learners: BTreeSet<NodeId>,
    /// The voters and learners that are silent or have not caught up.
    pub behind: BTreeSet<NodeId>,
    /// A change of voters has begun and not ended.
    pub joint: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Step {
    AddLearner(NodeId),
    RemoveLearner(NodeId),
    /// Voters that it leaves out become learners.
    SetVoters(BTreeSet<NodeId>),
    MoveLeader(NodeId),
}

impl Placement {
    pub fn holders(&self) -> impl Iterator<Item = NodeId> {
        self.voters.union(&self.learners).copied()
    }

    pub fn holds(&self, node: NodeId) -> bool {
        self.voters.contains(&node) || self.learners.contains(&node)
    }
}

/// The cluster at one moment. Groups with no known leader are left out.
pub(super) struct Survey {
    pub nodes: BTreeMap<NodeId, Node>,
    pub groups: BTreeMap<GroupId, Placement>,
    /// Whether every group is in `groups`.
    pub complete: bool,
}

/// How much a node should be spared. The least comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reluctance {
    None,
    Draining,
    Gone,
    Leaving,
}

impl Survey {
    /// The steps worth taking, the most pressing first. Take one, then look again.
    pub fn steps(&self) -> Vec<(GroupId, Step)> {
        let for_each = |rule: &dyn Fn(GroupId, &Placement) -> Option<Step>| -> Vec<_> {
            self.groups.iter().filter_map(|(id, group)| Some((*id, rule(*id, group)?))).collect()
        };
        let mut steps = for_each(&|id, group| self.repair(id, group));
        // Evening out is a luxury, and is judged only on a cluster at rest.
        if steps.is_empty() && self.is_at_rest() {
            steps = for_each(&|id, group| self.better_home(id, group).map(Step::AddLearner));
            if steps.is_empty() {
                steps.extend(self.spread_leaders());
            }
        }
        steps
    }

    fn repair(&self, id: GroupId, group: &Placement) -> Option<Step> {
        if group.joint {
            return Some(Step::SetVoters(group.voters.clone()));
        }
        if let Some(voters) = self.best_voters(id, group).filter(|voters| *voters != group.voters) {
            let heir = self.heir(group, |node| voters.contains(&node)).filter(|_| !voters.contains(&group.leader));
            return Some(heir.map_or(Step::SetVoters(voters), Step::MoveLeader));
        }
        let spare_leader = || self.heir(group, |node| self.reluctance(node) < self.reluctance(group.leader));
        (self.surplus_learner(id, group).map(Step::RemoveLearner))
            .or_else(|| self.needed_learner(id, group).map(Step::AddLearner))
            .or_else(|| spare_leader().map(Step::MoveLeader))
    }

    /// Two voters would stop with either node, so fewer than three nodes have one.
    fn voter_count(&self) -> usize {
        if self.staying().count() >= REPLICAS { REPLICAS } else { 1 }
    }

    fn best_voters(&self, id: GroupId, group: &Placement) -> Option<BTreeSet<NodeId>> {
        let count = self.voter_count();
        let ready = |node: &NodeId| self.is_ready(group, *node) && self.reluctance(*node) != Reluctance::Leaving;
        let mut pool: Vec<_> =
            group.voters.iter().copied().chain(group.learners.iter().copied().filter(ready)).collect();
        if count == 1 {
            // All groups on one node: spread over two, they would be hurt by the loss of either.
            pool.retain(|node| self.is_live(*node));
            pool.sort_by_key(|node| (self.reluctance(*node), !group.voters.contains(node), *node));
        } else {
            pool.sort_by_key(|node| (self.burden(id, *node), !group.voters.contains(node), *node != group.leader));
        }
        let voters = pool.get(..count)?;
        let has_quorum = voters.iter().filter(|node| self.is_ready(group, **node)).count() > count / 2;
        has_quorum.then(|| voters.iter().copied().collect())
    }

    fn surplus_learner(&self, id: GroupId, group: &Placement) -> Option<NodeId> {
        let too_many = id != META && self.staying().filter(|node| group.holds(*node)).count() > REPLICAS;
        let passed_over = |node| group.voters.len() == REPLICAS && self.is_ready(group, node);
        group.learners.iter().copied().find(|node| {
            self.reluctance(*node) == Reluctance::Leaving || too_many && (!self.is_live(*node) || passed_over(*node))
        })
    }

    fn needed_learner(&self, id: GroupId, group: &Placement) -> Option<NodeId> {
        let candidate = self.candidate(id, group)?;
        let as_good = |node: &NodeId| self.reluctance(*node) <= self.reluctance(candidate);
        // Every node keeps the metadata.
        (id == META || group.holders().filter(as_good).count() < REPLICAS).then_some(candidate)
    }

    fn better_home(&self, id: GroupId, group: &Placement) -> Option<NodeId> {
        let candidate = self.candidate(id, group)?;
        group.voters.iter().any(|voter| self.burden(id, candidate) < self.burden(id, *voter)).then_some(candidate)
    }

    /// The best node to receive a copy of the group. A node receives one copy at a time.
    fn candidate(&self, id: GroupId, group: &Placement) -> Option<NodeId> {
        let free = self.staying().filter(|node| self.is_live(*node) && !group.holds(*node));
        let best = free.min_by_key(|node| self.burden(id, *node))?;
        let receiving =
            self.groups.values().any(|other| other.learners.contains(&best) && other.behind.contains(&best));
        (!receiving).then_some(best)
    }

    /// Orders nodes by how unfit they are to keep this group.
    fn burden(&self, id: GroupId, node: NodeId) -> (Reluctance, usize) {
        let others = self.shards().filter(|(other, group)| id != META && *other != id && group.holds(node));
        (self.reluctance(node), others.count())
    }

    fn heir(&self, group: &Placement, fits: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let able = group.voters.iter().copied().filter(|node| *node != group.leader && self.is_ready(group, *node));
        able.filter(|node| fits(*node)).min_by_key(|node| (self.reluctance(*node), self.leads(*node)))
    }

    /// The last move in a chain that takes a shard from a node and, in the end, gives one to a node that leads at least
    /// two fewer. A chain is needed where those two have no shard in common.
    fn spread_leaders(&self) -> Option<(GroupId, Step)> {
        let mut givers: Vec<_> = self.nodes.keys().copied().collect();
        givers.sort_by_key(|node| std::cmp::Reverse(self.leads(*node)));
        givers.into_iter().find_map(|giver| {
            let (mut seen, mut queue) = (BTreeSet::from([giver]), VecDeque::from([giver]));
            while let Some(from) = queue.pop_front() {
                for (id, group) in self.shards().filter(|(_, group)| group.leader == from) {
                    for &to in &group.voters {
                        if self.reluctance(to) != Reluctance::None || !self.is_ready(group, to) || !seen.insert(to) {
                            continue;
                        }
                        if self.leads(to) + 2 <= self.leads(giver) {
                            return Some((id, Step::MoveLeader(to)));
                        }
                        queue.push_back(to);
                    }
                }
            }
            None
        })
    }

    fn is_at_rest(&self) -> bool {
        self.complete
            && self.nodes.values().all(|node| node.live || node.gone)
            && self.shards().all(|(_, group)| group.learners.is_empty())
    }

    fn shards(&self) -> impl Iterator<Item = (GroupId, &Placement)> {
        self.groups.iter().filter(|(id, _)| **id != META).map(|(id, group)| (*id, group))
    }

    fn leads(&self, node: NodeId) -> usize {
        self.shards().filter(|(_, group)| group.leader == node).count()
    }

    fn staying(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.keys().copied().filter(|node| self.reluctance(*node) != Reluctance::Leaving)
    }

    fn is_live(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|node| node.live)
    }

    fn is_ready(&self, group: &Placement, node: NodeId) -> bool {
        self.is_live(node) && !group.behind.contains(&node)
    }

    fn reluctance(&self, node: NodeId) -> Reluctance {
        match self.nodes.get(&node) {
            None | Some(Node { standing: Standing::Leaving | Standing::Removed, .. }) => Reluctance::Leaving,
            Some(Node { gone: true, .. }) => Reluctance::Gone,
            Some(Node { standing: Standing::Draining, .. }) => Reluctance::Draining,
            Some(_) => Reluctance::None,
        }
    }
}

#[cfg(test)]
mod tests;
