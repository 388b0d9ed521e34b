//! Parts that live with a thread, beyond any one invocation.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use fascicle_wire::Fault;
use futures_util::future::BoxFuture;
use ractor::SupervisionEvent;

use crate::{Definition, Halt, Invocation, Thread};

/// Makes an [`Extension`] each time that a thread with an agent wakes.
pub type Attach = Arc<dyn Fn(&Thread) -> Arc<dyn Extension> + Send + Sync>;

/// One thread's part of a feature. It is dropped when the thread stops, for whatever reason.
///
/// Its actors link to [`Thread::supervisor`]. It holds [`Thread::keep_busy`] while it has work that a new owner must
/// hear of.
#[async_trait]
#[allow(unused_variables)]
pub trait Extension: Any + Send + Sync {
    /// The thread has woken and is open. This runs before [`recover`](Self::recover), and before any request.
    async fn wake(&self) -> Result<(), Fault> {
        Ok(())
    }

    /// The thread stopped while it was busy. This runs before any invocation resumes or ends.
    async fn recover(&self) -> Result<(), Fault> {
        Ok(())
    }

    /// Adds tools, hooks, pathways and budgets for an invocation that starts or resumes. A nested invocation inherits
    /// its parent's.
    async fn equip(&self, invocation: &Invocation, agent: &mut Definition) -> Result<(), Halt> {
        Ok(())
    }

    /// The tools that [`equip`](Self::equip) may add. A thread's settings can name only these and the agent's own.
    async fn tool_names(&self, agent: &Definition) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }

    /// The last chance to write entries in `invocation`. It is skipped if the invocation panicked.
    async fn before_ending(&self, invocation: &Invocation) {}

    /// Someone cancels the thread's work, whether or not an invocation runs. This is called under the thread's lock.
    /// The future runs once the invocation has ended, and the cancel is answered after it.
    fn on_cancel(&self) -> Option<BoxFuture<'static, Result<(), Fault>>> {
        None
    }

    /// The last chance to write entries: the thread is being closed, or `deleted`.
    async fn close(&self, deleted: bool) {}

    /// A child of the thread's actor, other than a pathway, has started, stopped or failed.
    fn supervise(&self, event: &SupervisionEvent) {}
}
