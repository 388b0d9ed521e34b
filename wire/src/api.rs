//! The JSON bodies of the operations that HTTP and QUIC share.

use serde::{Deserialize, Serialize};

use crate::payload::{Attachment, Custom, Mode};
use crate::{Fault, Json};

/// The body of every refusal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub error: Fault,
}

/// `client.json`: how to reach a node.
#[derive(Clone, Serialize, Deserialize)]
pub struct Access {
    /// Such as `http://127.0.0.1:7420`.
    pub http: String,
    /// The QUIC addresses of the cluster's nodes, this one first.
    pub quic: Vec<String>,
    pub token: String,
}

/// `POST /v1/threads`
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CreateThread {
    pub id: Option<String>,
    pub agent: Option<String>,
    pub name: Option<String>,
    pub group: Option<String>,
    pub context: Option<Json>,
    pub coalesce_ms: Option<u32>,
    /// Close the thread when its client goes away.
    pub ephemeral: Option<bool>,
    /// Close the thread once it has been idle for this many seconds.
    pub idle_timeout_s: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Created {
    pub id: String,
}

/// `GET /v1/threads/{id}`
#[derive(
    Clone, Debug, Default, PartialEq, Serialize, Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
#[serde(rename_all = "camelCase")]
pub struct ThreadInfo {
    pub id: String,
    pub agent: Option<String>,
    pub name: Option<String>,
    pub group: Option<String>,
    pub coalesce_ms: u32,
    /// The `seq` of the last entry.
    pub seq: u64,
    pub created_ms: u64,
    pub updated_ms: u64,
    pub closed: bool,
}

/// `GET /v1/threads`
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ThreadList {
    pub threads: Vec<ThreadInfo>,
    /// The next `after`.
    pub next_cursor: Option<String>,
    pub has_more: bool,
}

/// `POST /v1/threads/{id}/messages`
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SendMessage {
    #[serde(default)]
    pub content: String,
    pub attachments: Option<Vec<Attachment>>,
    pub mode: Option<Mode>,
    pub pathway: Option<String>,
    /// The input of a pathway other than the default one.
    pub input: Option<Json>,
    /// A custom message, in place of `content`.
    pub custom: Option<Custom>,
    /// What its invocation may spend, within the agent's own limit.
    pub max_cost_usd: Option<f64>,
    /// The token whose spend limit its invocation counts against. The node sets it, so it is no part of the body.
    #[serde(skip)]
    pub account: Option<String>,
    /// Narrows the agent's policy for its invocation. It has the form of `[policy]`.
    pub policy: Option<Json>,
}

impl<T: Into<String>> From<T> for SendMessage {
    fn from(content: T) -> Self {
        Self { content: content.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Accepted {
    /// The invocation that will take the message.
    pub invocation_id: String,
    /// The `seq` of its `input:queued`.
    pub seq: u64,
}

/// `POST /v1/threads/{id}/entries`
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Appended {
    /// The `seq` of the last entry.
    pub seq: u64,
}

/// `GET /v1/threads/{id}/entries`
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page<T> {
    pub entries: Vec<T>,
    /// The next `after`.
    pub next_cursor: u64,
    pub has_more: bool,
}

/// What a token may do. `admin` includes the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Scope {
    Read,
    Send,
    Approve,
    Admin,
}

impl Scope {
    pub const ALL: [Self; 4] = [Self::Read, Self::Send, Self::Approve, Self::Admin];

    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Send => "send",
            Self::Approve => "approve",
            Self::Admin => "admin",
        }
    }
}

/// What a token allows. With `threads` or `agents`, it reaches only what those two name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CreateToken {
    pub scopes: Vec<Scope>,
    pub name: Option<String>,
    pub threads: Option<Vec<String>>,
    pub agents: Option<Vec<String>>,
    pub expires_in_s: Option<u64>,
    /// Hides reasoning, commands and costs.
    #[serde(default)]
    pub conversation_only: bool,
    pub requests_per_minute: Option<u32>,
    pub max_spend_usd: Option<f64>,
}

/// `POST /v1/tokens`
#[derive(Clone, Serialize, Deserialize)]
pub struct IssuedToken {
    pub id: String,
    pub token: String,
}

/// A token as it is listed, without its secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenInfo {
    pub id: String,
    pub name: String,
    pub scopes: Vec<Scope>,
    pub threads: Option<Vec<String>>,
    pub agents: Option<Vec<String>>,
    pub created_ms: u64,
    pub expires_ms: Option<u64>,
    pub conversation_only: bool,
    pub requests_per_minute: Option<u32>,
    pub max_spend_usd: Option<f64>,
}

/// `GET /v1/tokens`
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenList {
    pub tokens: Vec<TokenInfo>,
}

/// `POST /v1/agents`
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentInfo {
    pub name: String,
    pub version: String,
    /// Absent for an agent that is built in.
    pub deployed_ms: Option<u64>,
}

/// `GET /v1/agents`
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentList {
    pub agents: Vec<AgentInfo>,
}

/// `POST /v1/backups`. The file is the bodies of `GET /v1/backups/{id}/0`, `/1` and so on, up to an empty one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupBegun {
    pub id: String,
    pub estimated_bytes: u64,
}
