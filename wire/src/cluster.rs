//! The JSON bodies of the routes under `/v1/cluster`.

use serde::{Deserialize, Serialize};

/// `GET /v1/cluster`
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub cluster: String,
    /// The node that answered.
    pub node: u64,
    /// Whether every group has three live, caught-up voters.
    pub protected: bool,
    /// One sentence on what the cluster can survive.
    pub summary: String,
    /// Whether no replica or leader waits to be moved.
    pub settled: bool,
    pub nodes: Vec<NodeStatus>,
    pub shards: Vec<GroupStatus>,
    pub metadata: GroupStatus,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub id: u64,
    /// Where clients reach it.
    pub address: String,
    pub peer_address: String,
    pub standing: Standing,
    pub live: bool,
    /// Of Fascicle. Unknown while the node is down.
    pub version: Option<String>,
    /// How many shards it keeps.
    pub replicas: usize,
    /// How many shards it leads.
    pub leads: usize,
    /// How often since its start it has stood for a group whose leader fell silent. Handovers are not counted.
    pub elections: u64,
    /// How many watched threads it follows from another node.
    pub feeds: usize,
}

/// What the operator wants of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Standing {
    Active,
    /// Leads nothing, and keeps only the replicas that no other node can take.
    Draining,
    /// Being removed.
    Leaving,
    Removed,
}

/// A Raft group. With no known leader, its lists are the last known.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupStatus {
    /// Absent for the metadata group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<u16>,
    pub leader: Option<u64>,
    pub term: u64,
    pub voters: Vec<u64>,
    pub learners: Vec<u64>,
    /// The voters and learners that are down or catching up.
    pub behind: Vec<u64>,
}

/// `GET /v1/cluster/nodes/{id}/workspaces`
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Held {
    /// How many open threads have their files on the node. Null if it does not answer.
    pub workspaces: Option<usize>,
}

/// `POST /v1/cluster/invitations`
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Invite {
    pub expires_in_s: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Invited {
    pub invitation: String,
    pub expires_ms: u64,
    /// Every address in it is on loopback, so it works only on the cluster's own machine.
    pub loopback_only: bool,
}
