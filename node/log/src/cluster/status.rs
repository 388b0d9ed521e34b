//! The cluster as this node sees it, after asking every member.

use fascicle_wire::cluster::{GroupStatus, NodeStatus, Standing, Status};

use super::Cluster;
use super::plan::{REPLICAS, Survey};
use crate::raft::{GroupId, META};

impl Cluster {
    pub async fn status(&self) -> Status {
        let answered = self.swap_reports().await;
        let answers = |node| node == self.me || answered.contains(&node);
        let survey = self.survey(answers);
        let shards: Vec<_> = (0..self.shards).map(|id| self.group_status(id, &survey)).collect();
        let metadata = self.group_status(META, &survey);
        let roster = self.members.now();
        let nodes = roster.present().map(|(id, member)| {
            let report = self.reports.of(id).filter(|_| answers(id));
            let addresses = if id == self.me { &self.addresses } else { &member.addresses };
            NodeStatus {
                id,
                address: addresses.client.clone(),
                peer_address: addresses.peer.clone(),
                standing: member.standing,
                live: answers(id),
                replicas: shards
                    .iter()
                    .filter(|shard| shard.voters.contains(&id) || shard.learners.contains(&id))
                    .count(),
                leads: shards.iter().filter(|shard| shard.leader == Some(id)).count(),
                elections: report.as_ref().map_or(0, |report| report.elections),
                feeds: report.as_ref().map_or(0, |report| report.feeds),
                version: report.map(|report| report.version.clone()),
            }
        });
        let nodes: Vec<_> = nodes.collect();
        let groups: Vec<_> = shards.iter().chain([&metadata]).collect();
        let is_catching_up = |node: &u64| survey.nodes.get(node).is_some_and(|node| node.live);
        let settled = survey.complete
            && survey.steps().is_empty()
            && !groups.iter().any(|group| group.behind.iter().any(is_catching_up))
            && nodes.iter().all(|node| node.standing != Standing::Leaving);
        let (protected, mut summary) = summarise(&nodes, &groups);
        for node in nodes.iter().filter(|node| node.live) {
            let damage = self.reports.of(node.id).and_then(|report| report.damage.clone());
            summary.extend(damage.map(|what| format!(" Node {} has damaged history: {what}.", node.id)));
        }
        Status {
            cluster: self.identity.cluster_id(),
            node: self.me,
            protected,
            summary,
            settled,
            nodes,
            shards,
            metadata,
        }
    }

    fn group_status(&self, id: GroupId, survey: &Survey) -> GroupStatus {
        let status = self.reports.group(id, |led, _| {
            let (placement, is_led) = (&led.placement, survey.groups.contains_key(&id));
            let is_down = |node: &u64| survey.nodes.get(node).is_none_or(|node| !node.live);
            GroupStatus {
                id: None,
                leader: is_led.then_some(placement.leader),
                term: led.term,
                voters: placement.voters.iter().copied().collect(),
                learners: placement.learners.iter().copied().collect(),
                behind: placement.holders().filter(|node| placement.behind.contains(node) || is_down(node)).collect(),
            }
        });
        GroupStatus { id: (id != META).then_some(id), ..status.unwrap_or_default() }
    }
}

fn summarise(nodes: &[NodeStatus], groups: &[&GroupStatus]) -> (bool, String) {
    let current_voters = |group: &GroupStatus| group.voters.iter().filter(|node| !group.behind.contains(node)).count();
    let leaderless = name_those(groups, |group| group.leader.is_none());
    let short = name_those(groups, |group| current_voters(group) < REPLICAS);
    let down: String =
        nodes.iter().filter(|node| !node.live).map(|node| format!(" Node {} is down.", node.id)).collect();
    let why = match (leaderless, short, nodes.len()) {
        (Some(those), ..) => format!("this node reaches no leader for {those}."),
        (_, None, _) => return (true, format!("Protected: any one node can fail, and nothing is lost.{down}")),
        (.., 1) => "there is one copy of the data. Three nodes protect it.".into(),
        (.., 2) => "with two nodes, the cluster stops if the leading one fails. A third protects it.".into(),
        (_, Some(those), _) => format!("fewer than three voters are up and caught up for {those}."),
    };
    (false, format!("Unprotected: {why}{down}"))
}

/// Users know of shards and of the metadata, not of groups.
fn name_those(groups: &[&GroupStatus], is_one: impl Fn(&GroupStatus) -> bool) -> Option<String> {
    let shards = || groups.iter().filter(|group| group.id.is_some());
    let counted = match shards().filter(|shard| is_one(shard)).count() {
        0 => None,
        count => Some(format!("{count} of {} shards", shards().count())),
    };
    let metadata = groups.iter().any(|group| group.id.is_none() && is_one(group)).then(|| "the metadata".to_owned());
    counted.into_iter().chain(metadata).reduce(|shards, metadata| format!("{shards} and {metadata}"))
}
