//! Clusters of real processes.

mod agents;
mod faults;
mod members;
mod refusals;
mod serving;
