//! What each node tells the others about the groups that it leads. Routing, the reconciler and the status all read it.
//!
//! A report is a hint. Whoever acts on an old one is refused by Raft, and tries again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fascicle_wire::Fault;
use futures_util::future::join_all;
use openraft::Instant as _;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use super::plan::Placement;
use super::request::Request;
use super::{Cluster, Roster, metrics};
use crate::peer::{Lane, SILENCE, VERSION};
use crate::raft::{GroupId, LogId, NodeId};

/// A replica is caught up if it has answered within this time, and has all that was committed before that.
const CAUGHT_UP_WITHIN: Duration = SILENCE;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Report {
    /// The sender's start, and a count within it, since reports can overtake one another.
    serial: (u64, u64),
    pub version: String,
    roster_version: u64,
    /// For a node that was last seen with an older one.
    roster: Option<Roster>,
    pub led: BTreeMap<GroupId, Led>,
    /// It is stopping, or its disk is full, hangs or is damaged.
    pub is_unfit: bool,
    /// What it has found damaged in its history.
    pub damage: Option<String>,
    /// It is about to stop for that.
    #[serde(default)]
    pub is_retiring: bool,
    pub elections: u64,
    pub feeds: usize,
}

/// A group that the sender owns, with a quorum behind it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Led {
    pub term: u64,
    pub placement: Placement,
    /// The entry that set its members.
    pub membership: Option<LogId>,
    /// That entry is committed, and no change of voters is under way.
    pub is_firm: bool,
}

pub(super) struct Reports {
    state: Mutex<State>,
    /// Held while this node's report is made, so that a later serial never has earlier facts.
    turn: Mutex<()>,
    /// Why the last report to each node failed.
    pub troubles: Mutex<BTreeMap<NodeId, Fault>>,
    /// Marked when a group's owner or placement changes.
    pub changed: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    serial: (u64, u64),
    /// The newest from each node, this one too.
    latest: BTreeMap<NodeId, Arc<Report>>,
    /// The newest of each group, even if its leader has given it up since.
    last_led: BTreeMap<GroupId, Led>,
    /// Two samples of each led group's commit index, [`CAUGHT_UP_WITHIN`] apart.
    commits: BTreeMap<GroupId, (Instant, [Option<u64>; 2])>,
}

impl Reports {
    pub fn new() -> Self {
        let state = State { serial: (fastrand::u64(..), 0), ..State::default() };
        Self {
            state: Mutex::new(state),
            turn: Mutex::default(),
            troubles: Mutex::default(),
            changed: watch::Sender::new(()),
        }
    }

    pub fn of(&self, node: NodeId) -> Option<Arc<Report>> {
        self.state.lock().latest.get(&node).cloned()
    }

    /// The group as its newest leader described it, and whether that one still says that it leads.
    pub fn group<T>(&self, group: GroupId, read: impl FnOnce(&Led, bool) -> T) -> Option<T> {
        let state = self.state.lock();
        let led = state.last_led.get(&group)?;
        let now = state.latest.get(&led.placement.leader).and_then(|report| report.led.get(&group));
        Some(read(led, now.is_some_and(|now| now.term == led.term)))
    }

    fn keep(&self, node: NodeId, report: Report) {
        let mut state = self.state.lock();
        let known = state.latest.get(&node);
        if known.is_some_and(|known| known.serial.0 == report.serial.0 && known.serial.1 > report.serial.1) {
            return;
        }
        let is_news = known.is_none_or(|known| (&known.led, known.is_unfit) != (&report.led, report.is_unfit));
        for (group, led) in &report.led {
            // Raft orders leaders by term, and within one by id.
            let rank = |led: &Led| (led.term, led.placement.leader);
            if state.last_led.get(group).is_none_or(|last| rank(last) <= rank(led)) {
                state.last_led.insert(*group, led.clone());
            }
        }
        state.latest.insert(node, Arc::new(report));
        // Before the channel's lock is taken: whoever waits on the channel may hold that while it reads the reports.
        drop(state);
        if is_news {
            self.changed.send_replace(());
        }
    }

    /// The group's commit index of at least [`CAUGHT_UP_WITHIN`] ago, or of when this node began to lead it.
    fn earlier_commit(&self, group: GroupId, committed: Option<u64>) -> Option<u64> {
        let mut state = self.state.lock();
        let (taken, samples) = state.commits.entry(group).or_insert((Instant::now(), [committed; 2]));
        if taken.elapsed() >= CAUGHT_UP_WITHIN {
            let is_stale = taken.elapsed() >= CAUGHT_UP_WITHIN * 2;
            (*taken, *samples) = (Instant::now(), [if is_stale { committed } else { samples[1] }, committed]);
        }
        samples[0]
    }
}

impl Cluster {
    /// This node's report, as of now.
    pub(super) fn report(&self) -> Report {
        let _turn = self.reports.turn.lock();
        let serial = {
            let serial = &mut self.reports.state.lock().serial;
            serial.1 += 1;
            *serial
        };
        let report = Report {
            serial,
            version: VERSION.into(),
            roster_version: self.members.now().version,
            roster: None,
            led: self.groups().filter_map(|group| Some((group, self.describe(group)?))).collect(),
            is_unfit: self.is_unfit(),
            damage: self.local.storage.health.damage(),
            is_retiring: self.retiring.load(SeqCst),
            elections: self.elections.count(),
            feeds: self.feeds.count(),
        };
        self.reports.keep(self.me, report.clone());
        report
    }

    pub(super) fn addressed(&self, mut report: Report, node: NodeId) -> Report {
        let roster = self.members.now();
        if self.reports.of(node).is_none_or(|theirs| theirs.roster_version < roster.version) {
            report.roster = Some(Roster::clone(&roster));
        }
        report
    }

    pub(super) fn hear(&self, node: NodeId, mut report: Report) {
        if let Some(roster) = report.roster.take() {
            self.members.adopt(roster);
        }
        self.reports.keep(node, report);
    }

    /// Swaps reports with every other member, and gives those that answered.
    pub(super) async fn swap_reports(&self) -> BTreeSet<NodeId> {
        let report = self.report();
        let swap = async |node| {
            // Nobody should wait for a node that is known to be down. It is still called, which is how it is found again.
            let within = if self.peers.silent_for(node) < SILENCE { SILENCE } else { SILENCE / 8 };
            let request = Request::Report(Box::new(self.addressed(report.clone(), node)));
            match timeout(within, self.peers.ask(node, Lane::Control, &request, &[])).await.ok()? {
                Ok((theirs, _)) => self.hear(node, theirs),
                Err(fault) => {
                    self.reports.troubles.lock().insert(node, fault);
                    return None;
                }
            }
            Some(node)
        };
        join_all(self.others().into_iter().map(swap)).await.into_iter().flatten().collect()
    }

    pub(super) fn describe(&self, group: GroupId) -> Option<Led> {
        self.lease_remaining(group)?;
        let metrics = metrics(&*self.local.group(group)?);
        let (stored, membership) = (&metrics.membership_config, metrics.membership_config.membership());
        let voters = membership.get_joint_config().last()?.clone();
        let joint = membership.get_joint_config().len() > 1;
        let committed = self.reports.earlier_commit(group, metrics.cluster_committed.map(|id| id.index));
        let needed = committed.max(stored.log_id().map(|id| id.index).filter(|_| !joint));
        let (replication, heartbeat) = metrics.replication.as_ref().zip(metrics.heartbeat.as_ref())?;
        let is_current = |node: &NodeId| {
            let matched = replication.get(node).copied().flatten().map(|id| id.index);
            let answered = heartbeat.get(node).copied().flatten();
            *node == self.me || matched >= needed && answered.is_some_and(|at| at.elapsed() < CAUGHT_UP_WITHIN)
        };
        let nodes = || membership.nodes().map(|(node, _)| *node);
        Some(Led {
            term: metrics.current_term,
            membership: *stored.log_id(),
            is_firm: !joint && stored.log_id() == metrics.committed_membership_config.log_id(),
            placement: Placement {
                leader: self.me,
                learners: nodes().filter(|node| !voters.contains(node)).collect(),
                behind: nodes().filter(|node| !is_current(node)).collect(),
                voters,
                joint,
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As `wait_for` does. A handover that waited for its heir in that way would otherwise never end.
    #[test]
    fn a_report_that_arrives_never_blocks_one_who_reads_the_reports_under_the_channels_lock() {
        let reports = Reports::new();
        std::thread::scope(|scope| {
            let _waiting = reports.changed.borrow();
            scope.spawn(|| reports.keep(2, Report::default()));
            let read = || reports.state.try_lock_for(Duration::from_secs(60)).expect("a deadlock").latest.len();
            while read() == 0 {
                std::thread::yield_now();
            }
        });
    }
}
