//! Gets workspaces off a node that no longer owns their threads, so that it can be stopped or removed.

use std::time::Duration;

use fascicle_actors::capsule::Workspaces;
use fascicle_wire::{Code, Fault};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::{Operation, Service};

const SWEEP_PAUSE: Duration = Duration::from_millis(500);
/// Finds the folders of threads that were deleted on another node.
const SWEEP_EVERY: Duration = Duration::from_secs(600);
const COUNT_TIME: Duration = Duration::from_secs(3);

impl Service {
    pub(super) fn offer_handover(&self) {
        self.offer::<Adopt>();
        self.offer::<Count>();
    }

    /// How many open threads have their files on `node`. `None` if it does not answer.
    pub async fn workspaces_on(&self, node: u64) -> Option<usize> {
        timeout(COUNT_TIME, self.on_node(node, &Count)).await.ok()?.ok()
    }

    /// Hands each workspace here to its thread's owner without waiting for a command, so that a node can be drained
    /// and removed.
    pub(super) async fn hand_over_workspaces(self) {
        let owners = || (0..self.log().shard_count()).map(|shard| self.log().owner(shard)).collect::<Vec<_>>();
        let (mut swept, mut due, mut patience) = (Vec::new(), Instant::now(), SWEEP_PAUSE);
        loop {
            sleep(SWEEP_PAUSE).await;
            if swept == owners() && Instant::now() < due {
                continue;
            }
            swept = owners();
            let mut is_done = true;
            for thread in self.workspaces_of_others(Workspaces::threads).await {
                is_done &= self.hand_over(&thread).await.inspect_err(|fault| tracing::debug!(thread, %fault)).is_ok();
            }
            patience = if is_done { SWEEP_PAUSE } else { SWEEP_EVERY.min(patience * 2) };
            due = Instant::now() + if is_done { SWEEP_EVERY } else { patience };
        }
    }

    /// The open threads whose files are here while another node owns them.
    pub async fn workspaces_to_hand_over(&self) -> Vec<String> {
        self.workspaces_of_others(Workspaces::movable).await
    }

    async fn workspaces_of_others(&self, list: fn(&Workspaces) -> Vec<String>) -> Vec<String> {
        let (log, workspaces) = (self.log(), self.capsules().workspaces().clone());
        let is_others = |shard| log.owner(shard).is_some_and(|node| node != log.identity().node_id());
        if !(0..log.shard_count()).any(is_others) {
            return Vec::new();
        }
        let mut threads = tokio::task::spawn_blocking(move || list(&workspaces)).await.unwrap_or_default();
        threads.retain(|thread| is_others(log.shard_of(thread)));
        threads
    }

    async fn hand_over(&self, thread: &str) -> Result<(), Fault> {
        let workspaces = self.capsules().workspaces();
        match self.thread(thread).await {
            Err(fault) if fault.code == Code::Gone => workspaces.remove(thread).await,
            // Nothing runs in it again, and its log can no longer record a move.
            Ok(info) if info.closed => workspaces.keep_here(thread).map_err(Fault::internal)?,
            found => {
                found?;
                let holder = self.on_owner(self.log().shard_of(thread), Adopt(thread.to_owned())).await?;
                if holder != Some(self.log().identity().node_id()) && !self.owns(thread) {
                    workspaces.set_aside(thread).map_err(Fault::internal)?;
                }
            }
        }
        Ok(())
    }
}

/// To a thread's owner: fetch its workspace now. The answer is the node that holds it afterwards.
#[derive(Clone, Serialize, Deserialize)]
struct Adopt(String);

impl Operation for Adopt {
    const SERVICE: u8 = 0x34;
    type Output = Option<u64>;

    async fn perform(self, service: &Service) -> Result<Option<u64>, Fault> {
        let (_awake, session) = service.session(&self.0).await?;
        session.fetch_workspace().await
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Count;

impl Operation for Count {
    const SERVICE: u8 = 0x36;
    type Output = usize;

    async fn perform(self, service: &Service) -> Result<usize, Fault> {
        let workspaces = service.capsules().workspaces().clone();
        tokio::task::spawn_blocking(move || workspaces.movable().len()).await.map_err(Fault::internal)
    }
}
