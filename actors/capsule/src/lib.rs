//! A capsule: the sandbox in which one thread's shell commands and TypeScript run, and the policy that judges them.
//!
//! It knows nothing of threads, providers or entries. A capsule is this same program started again, so `main` calls
//! [`dispatch`] before anything else. That happens once, and each capsule's supervisor is a fork of that process.
//!
//! ```text
//! node ── lifeline ── supervisor ─┬─ launcher (inside the sandbox) ── sh ── ...
//!                                 ├─ worker for the model's code
//!                                 └─ worker for the author's code
//! ```

mod capsule;
mod channel;
mod config;
mod lease;
mod origin;
mod output;
pub mod policy;
mod process;
mod run;
mod secrets;
mod shell;
mod supervisor;
mod worker;

pub use capsule::{Capsule, Error, dispatch};
pub use config::{Config, Limits, Sandbox, Tier};
pub use lease::Lease;
pub use output::{Cap, Excerpt, Stream};
pub use process::{Exit, Process, ProcessEvent, Spawn};
pub use run::{Call, Reply, Run, RunEvent, Worker};
pub use secrets::{Masker, Secrets};
pub use shell::Shell;
pub use worker::protocol::{Export, Job, Manifest, Role};

/// TypeScript declarations of the globals that code in a capsule sees.
pub const DECLARATIONS: &str = include_str!("../prelude/fascicle.d.ts");
