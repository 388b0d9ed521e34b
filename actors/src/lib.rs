//! Threads, pathways and the agent loop, as supervised actors.
//!
//! ```text
//! Shard (one for each shard that this node owns)
//! └─ Thread ─┬─ Pathway (one for each invocation)
//!            └─ the actors of its extensions
//! ```
//!
//! All that they do is written through a [`Journal`], and they are rebuilt from it. This crate knows nothing of Raft,
//! QUIC or HTTP routes. A node drives it through [`Actors`], and a program through [`Agent`].

mod agent_loop;
mod alarms;
mod billing;
pub mod capsule;
mod control;
pub mod council;
mod definition;
mod extension;
mod folder;
mod hooks;
mod invocation;
mod journal;
mod library;
mod mcp;
mod memory;
mod notes;
mod pathway;
mod reply;
mod runtime;
mod shard;
mod subagent;
mod thread;
mod tool;

pub use async_trait::async_trait;
pub use billing::Budget;
pub use control::{Cancel, ClearQueues, Control, Outcome, QueuedInput, Revision, ThreadState};
pub use definition::{Agents, DEFAULT_ENGINE, Definition, Limits, LoopOptions, Registry};
pub use extension::{Attach, Extension};
pub use folder::{AgentConfig, Bundle, Dotenv, EnvConfig, Folder, FolderError};
pub use hooks::{ContextMessage, Hooks};
pub use invocation::{Ended, Ending, Halt, Invocation, Nest, Nested};
pub use journal::{Done, Journal};
pub use library::{Agent, Delivery, Entries, Host, Local, Prompted, Shape, Sink, agent_loop};
pub use mcp::ServerConfig;
pub use memory::MemoryJournal;
pub use pathway::{DEFAULT_PATHWAY, Pathway};
pub use runtime::{Actors, Options};
pub use subagent::{Delegation, Subagent};
pub use thread::{Awake, Change, HELD_NOTE, Thread, busy_note};
pub use tool::{BoxError, Tool, ToolContext, ToolHandler, ToolOutput};
pub use {fascicle_engine as engine, fascicle_wire as wire};

/// About 71 bits. It is short because every delta carries its invocation's id.
fn random_id() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(12).collect()
}

/// 128 bits of SHA-256.
fn digest(bytes: &[u8]) -> u128 {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    u128::from_le_bytes(*hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}

/// Keeps the start and the end of a text that is longer than `bytes`, and marks the cut.
fn clip(text: String, bytes: usize) -> String {
    if text.len() <= bytes {
        return text;
    }
    let (start, end) = (text.floor_char_boundary(bytes / 2), text.ceil_char_boundary(text.len() - bytes / 2));
    format!("{}\n[{} bytes cut]\n{}", &text[..start], end - start, &text[end..])
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/library.md")]
struct Manual;
