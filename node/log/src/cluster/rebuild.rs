//! A member whose storage is damaged comes back as a new node, and is filled like any other.
//!
//! It cannot come back as itself. It may have lost votes and acknowledged entries, and a voter that forgets either can
//! help to elect a leader that lacks them. So the damaged replicas never run again, and their id is retired.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fascicle_wire::Fault;
use fascicle_wire::cluster::Standing;
use fascicle_wire::journal::RequestId;
use futures_util::future::select_ok;
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Handle};
use tokio::time::{sleep, timeout};

use super::identity::{self, Credentials};
use super::request::Request;
use super::start::Footing;
use super::{Cluster, Members, Roster, file, replica, roster};
use crate::folder::Folder;
use crate::peer::{Lane, Peers};
use crate::{NodeId, OpenError, Options};

/// It exists from before anything is moved until the old id is retired.
const FILE: &str = "rebuild.json";
/// With the old id, the folder that keeps the damaged files.
pub(super) const SET_ASIDE: &str = "damaged-node-";
/// The other members may be starting too, as after a power loss.
const INVITED_WITHIN: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_millis(200);
const INVITATION_LIFE_S: u64 = 7 * 86_400;

#[derive(Serialize, Deserialize)]
pub(crate) struct Rebuild {
    old: NodeId,
    pub invitation: String,
}

impl Rebuild {
    pub fn pending(dir: &Path) -> Result<Option<Self>, Fault> {
        file::load(&dir.join(FILE))
    }

    /// Sets the damaged log aside, but only once a quorum without this node has invited it back.
    pub async fn begin(options: &Options, what: String) -> Result<(), OpenError> {
        let options = options.clone();
        let begin = move || {
            let dir = &options.dir;
            let is_member = Credentials::load(dir)?.is_some();
            let has_peers = Roster::load(dir)?.is_some_and(|roster| roster.present().count() > 1);
            let unfinished = Self::pending(dir)?.filter(|_| !is_member);
            if unfinished.is_none() && !(is_member && has_peers) {
                return Err(OpenError::Damaged(what));
            }
            let folder = lock_again(dir)?;
            let rebuild = unfinished.map_or_else(|| Self::ask_peers(&options), Ok);
            let rebuild = rebuild.map_err(|fault| {
                OpenError::Damaged(format!("{what}; the other nodes cannot rebuild this one now ({fault})"))
            })?;
            file::save(&dir.join(FILE), &rebuild)?;
            let aside = format!("{SET_ASIDE}{}", rebuild.old);
            folder.set_aside(&aside, &[identity::FILE, roster::FILE, replica::FLOORS_FILE])?;
            tracing::error!(
                "the stored data is damaged: {what}. This node is being rebuilt from its peers under a new id; once \
                 the cluster is protected again, {} can be deleted",
                dir.join(aside).display()
            );
            Ok(())
        };
        tokio::task::spawn_blocking(begin).await.map_err(Fault::internal)?
    }

    /// On a runtime of its own, whose end frees the peer port for the start that follows.
    fn ask_peers(options: &Options) -> Result<Self, Fault> {
        Builder::new_current_thread().enable_all().build().map_err(Fault::internal)?.block_on(async {
            let Footing { identity, socket, addresses, roster, .. } = Footing::find(options, true).await?;
            let old = identity.node_id();
            let others: Vec<_> = roster.present().map(|(node, _)| node).filter(|node| *node != old).collect();
            let peers = Peers::new(socket, addresses.peer, &identity, Members::new(roster), Handle::current())?;
            let ask = async |node| {
                let asked = peers.ask(node, Lane::Requests, &Request::Reinvite, &[]);
                timeout(INVITED_WITHIN / 3, asked).await.map_err(Fault::unavailable)?
            };
            let started = Instant::now();
            let invited = loop {
                match select_ok(others.iter().map(|node| Box::pin(ask(*node)))).await {
                    Ok(((invitation, _), _)) => break Ok(Self { old, invitation }),
                    Err(fault) if !fault.code.is_transient() || started.elapsed() > INVITED_WITHIN => break Err(fault),
                    Err(_) => sleep(RETRY_AFTER).await,
                }
            };
            peers.close().await;
            invited
        })
    }

    /// Retires the old id, so that its replicas move without the wait for a node that is merely down.
    pub fn finish(self, cluster: &Arc<Cluster>) {
        cluster.spawn(async move |cluster| {
            while cluster.set_standing(self.old, Standing::Leaving).await.is_err() {
                sleep(RETRY_AFTER).await;
            }
            _ = std::fs::remove_file(cluster.dir.join(FILE));
        });
    }
}

/// The start that found the damage lets go of the folder as its threads end.
fn lock_again(dir: &Path) -> Result<Folder, OpenError> {
    let started = Instant::now();
    loop {
        match Folder::lock(dir) {
            Err(OpenError::InUse(_)) if started.elapsed() < INVITED_WITHIN => std::thread::sleep(RETRY_AFTER),
            locked => return locked,
        }
    }
}

impl Cluster {
    /// Each peer that is asked gives the same invitation.
    pub(super) async fn reinvite(&self, node: NodeId) -> Result<String, Fault> {
        // The line break keeps it apart from any key that a client can send.
        let request = RequestId::Key { key: format!("rebuild\n{node}"), hash: 0 };
        Ok(self.invite(Some(INVITATION_LIFE_S), Some(request)).await?.invitation)
    }
}
