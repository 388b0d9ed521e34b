//! A node's start as a member, and its orderly stop.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fascicle_wire::Fault;
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout};

use super::start::{self, Footing};
use super::{Cluster, Members, forward, replica, reports};
use crate::local::Local;
use crate::peer::Peers;
use crate::raft::{GroupId, META};
use crate::{OpenError, Options};

/// How long a member that starts waits for news of the cluster, before it serves what it has.
const NEWS_WITHIN: Duration = Duration::from_secs(3);
/// How long a new member waits for its first copy of the metadata, without which it knows no token.
const FIRST_COPY_WITHIN: Duration = Duration::from_secs(120);

impl Cluster {
    pub async fn start(local: Arc<Local>, options: &Options) -> Result<Arc<Self>, OpenError> {
        let stored = local.stored_groups();
        let Footing { identity, socket, addresses, roster, is_newcomer } =
            Footing::find(options, !stored.is_empty()).await?;
        let (me, shards, members) = (identity.node_id(), identity.credentials().shards, Members::new(roster));
        let cluster = Arc::new(Self {
            me,
            shards,
            dir: options.dir.clone(),
            peer_address: socket.local_addr()?,
            replace_after: options.replace_after,
            peers: Peers::new(socket, addresses.peer.clone(), &identity, members.clone(), local.runtime().clone())?,
            client_addresses: Default::default(),
            reports: reports::Reports::new(),
            elections: Arc::default(),
            custody: replica::Custody::load(&options.dir, [META].into_iter().chain(0..shards))?,
            forwarding: forward::Forwarding::new(shards),
            feeds: Default::default(),
            services: Default::default(),
            quiet_waits: Default::default(),
            handing_over: Default::default(),
            stopping: false.into(),
            retiring: false.into(),
            stopped: Default::default(),
            identity,
            addresses,
            members,
            local,
        });
        let halt = Halt(cluster.clone());
        cluster.spawn(|_| async move {
            let _until_the_runtime_ends = halt;
            std::future::pending::<()>().await;
        });
        tokio::select! {
            started = cluster.start_groups(stored, is_newcomer) => started?,
            reason = cluster.local.storage.health.failure() => return Err(Fault::internal(reason).into()),
        }
        Ok(cluster)
    }

    async fn start_groups(self: &Arc<Self>, mut groups: BTreeSet<GroupId>, is_newcomer: bool) -> Result<(), OpenError> {
        self.start_replica(META).await?;
        self.adopt_stored_roster();
        // Also after a first start that was cut short.
        let is_founder = self.members.now().members.keys().eq(&[1]);
        groups.extend(self.groups().filter(|_| is_founder));
        let groups = try_join_all(groups.into_iter().map(|id| self.start_replica(id))).await?;
        self.start_tasks();
        try_join_all(groups.iter().map(async |group| {
            if is_founder && !group.raft.is_initialized().await.map_err(Fault::internal)? {
                group.raft.initialize(BTreeSet::from([self.me])).await.map_err(Fault::internal)?;
            } else if !group.is_sole_voter() {
                return Ok(());
            }
            self.local.ownership(group.id).wait_for(Option::is_some).await.map(drop).map_err(Fault::internal)
        }))
        .await?;

        let started = Instant::now();
        while let Err(fault) =
            timeout(NEWS_WITHIN, self.sync_meta()).await.unwrap_or_else(|late| Err(Fault::unavailable(late)))
        {
            if !is_newcomer {
                tracing::warn!("starting without word from a majority of the cluster");
                break;
            }
            if started.elapsed() > FIRST_COPY_WITHIN {
                let advice = format!(
                    "this node was admitted, but got no data; check that the others reach UDP {}",
                    self.addresses.peer
                );
                return Err(fault.within(advice).into());
            }
            sleep(Duration::from_millis(100)).await;
        }
        start::forget_application(&self.dir);
        self.adopt_stored_roster();
        self.client_addresses.send_replace(self.list_client_addresses(&self.members.now()));
        Ok(())
    }

    fn start_tasks(self: &Arc<Self>) {
        self.peers.serve(self.clone());
        self.spawn_vital(Self::follow_roster);
        self.spawn_vital(Self::act_on_roster);
        self.spawn_vital(Self::register);
        self.spawn_vital(Self::pulse);
        self.spawn_vital(Self::announce);
        self.spawn_vital(Self::tidy);
        self.spawn_vital(Self::reconcile);
        self.spawn_vital(Self::retire_if_damaged);
        (0..self.shards).for_each(|shard| self.spawn_vital(|cluster| cluster.send_forwarded(shard)));
    }

    fn spawn_vital<F: Future<Output = ()> + Send + 'static>(self: &Arc<Self>, task: impl FnOnce(Arc<Self>) -> F) {
        // A child, since every poll takes the token's lock.
        let task = self.stopped.child_token().run_until_cancelled_owned(task(self.clone()));
        self.local.spawn_vital(async { _ = task.await });
    }

    /// Hands over what this node leads, and says goodbye.
    pub async fn leave(&self) {
        if !self.stopping.swap(true, Relaxed) && !self.stopped.is_cancelled() {
            self.hand_over_all().await;
            self.halt();
            self.peers.close().await;
        }
    }

    fn halt(&self) {
        self.stopped.cancel();
        self.forwarding.close();
        self.feeds.clear();
        // Their handlers hold the log.
        drop(std::mem::take(&mut *self.services.write()));
    }
}

struct Halt(Arc<Cluster>);

impl Drop for Halt {
    fn drop(&mut self) {
        self.0.halt();
    }
}
