//! The member table.
//!
//! The metadata group decides it. Each node also keeps the newest version that it has heard of in a file, and peers pass
//! it on, because a node must know whom to trust before any group can elect a leader.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use fascicle_wire::Fault;
use fascicle_wire::cluster::Standing;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::file;
use crate::NodeId;

pub(super) const FILE: &str = "members.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// Rises with each change.
    pub version: u64,
    /// Removed nodes stay, so that their ids are never used again and they can be told why they are refused.
    pub members: BTreeMap<NodeId, Member>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    /// The digest of its public key.
    pub key: String,
    pub addresses: Addresses,
    pub standing: Standing,
}

/// Each is `HOST:PORT`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Addresses {
    pub peer: String,
    pub client: String,
}

impl Roster {
    pub fn load(dir: &Path) -> Result<Option<Self>, Fault> {
        file::load(&dir.join(FILE))
    }

    pub fn save(&self, dir: &Path) -> Result<(), Fault> {
        file::save(&dir.join(FILE), self)
    }

    /// The members that have not been removed.
    pub fn present(&self) -> impl Iterator<Item = (NodeId, &Member)> {
        self.members.iter().filter(|(_, member)| member.standing != Standing::Removed).map(|(id, member)| (*id, member))
    }

    pub fn with_key(&self, key: &str) -> Option<(NodeId, &Member)> {
        self.members.iter().find(|(_, member)| member.key == key).map(|(id, member)| (*id, member))
    }

    pub fn admit(&mut self, key: String, addresses: Addresses) -> NodeId {
        let id = self.members.last_key_value().map_or(1, |(last, _)| last + 1);
        self.insert(id, key, addresses);
        id
    }

    pub fn insert(&mut self, id: NodeId, key: String, addresses: Addresses) {
        self.members.insert(id, Member { key, addresses, standing: Standing::Active });
    }
}

/// The newest roster that this node has heard of.
#[derive(Clone)]
pub(crate) struct Members(watch::Sender<Arc<Roster>>);

impl Members {
    pub fn new(roster: Roster) -> Self {
        Self(watch::Sender::new(Arc::new(roster)))
    }

    pub fn now(&self) -> Arc<Roster> {
        self.0.borrow().clone()
    }

    pub fn changes(&self) -> watch::Receiver<Arc<Roster>> {
        self.0.subscribe()
    }

    /// Takes a committed roster, unless a newer one is known.
    pub fn adopt(&self, roster: Roster) {
        self.0.send_if_modified(|known| {
            let newer = roster.version > known.version;
            if newer {
                *known = Arc::new(roster);
            }
            newer
        });
    }
}
