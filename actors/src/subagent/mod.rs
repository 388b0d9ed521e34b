//! Subagents: child threads in their root's shard, so that a whole tree has one owner and fails over together.
//!
//! A child of `subagent.request` lives as long as the call that started it. A child of `council.publish_spawn`
//! outlives that call, and lives until its leader is stopped. Both count against one [`Tree`](tree::Tree).

mod family;
mod follow;
mod run;
mod tree;

use std::sync::Arc;

use fascicle_capsule::policy::Policy;
use fascicle_wire::payload::SubagentMode;
use fascicle_wire::{Entry, Fault};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::DropGuard;

pub(crate) use self::family::{Birth, Family, Membership, close_child};
use crate::Invocation;

/// Work for a child.
#[derive(Clone, Debug, Default)]
pub struct Delegation {
    /// The command that asks. The child's id derives from it.
    pub command_id: String,
    pub prompt: String,
    /// By default, the parent's.
    pub agent: Option<String>,
    pub mode: SubagentMode,
    /// Laid over the child's own policy.
    pub narrowing: Vec<Policy>,
}

/// A running child. Dropping this cancels it.
pub struct Subagent {
    entries: mpsc::Receiver<Entry>,
    answer: oneshot::Receiver<Result<String, Fault>>,
    _cancel: DropGuard,
}

impl Subagent {
    /// A stream's next entry, or `None` once the child has ended. The parent's log takes no more of a stream than is read from here.
    pub async fn next(&mut self) -> Option<Entry> {
        self.entries.recv().await
    }

    /// The child's last message, once the child is closed and its cost is in the parent's log.
    pub async fn answer(mut self) -> Result<String, Fault> {
        self.entries.close();
        (&mut self.answer).await.unwrap_or_else(|_| Err(crate::reply::stopped()))
    }
}

impl Invocation {
    /// Starts a child on an empty history. It is cancelled with this invocation, and its cost is added to this one's.
    pub fn delegate(&self, delegation: Delegation) -> Result<Subagent, Fault> {
        Ok(run::start(self.family()?, self.clone(), delegation))
    }

    pub(crate) fn family(&self) -> Result<Arc<Family>, Fault> {
        self.thread().extension().ok_or_else(crate::reply::stopped)
    }
}
