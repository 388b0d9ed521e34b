//! The harness behind `fascicle loadtest`.
//!
//! A [`Plan`] says what load to make, and [`scenario::run`] makes it against any [`System`]: a Fascicle node here, and
//! its peers in `fascicle-bench`. Every subscriber checks the order and content of every entry. The harness knows a node
//! only as its users do, through its command line and its client.

mod command;
pub mod host;
mod outcome;
mod plan;
pub mod report;
pub mod scenario;
mod subscriber;
mod system;
mod tally;
pub mod target;
pub mod token;

pub use command::{Args, run};
pub use outcome::{Figure, Latency, Outcome, Sample, Unfinished};
pub use plan::{Plan, Scenario, Sizes};
pub use subscriber::{Subscriber, WrongEntry};
pub use system::{Profile, Reading, System, Usage, Writer};
