//! End-to-end and fault tests, on real `fascicle` processes. Each topic is a file and a line here.

// A test that starts a cluster nests many futures.
#![recursion_limit = "256"]

mod rig;

mod access;
mod adapters;
mod agent_loop;
mod agents;
mod api;
mod bad_input;
mod capsule;
mod chat;
mod cli;
mod cluster;
mod connections;
mod disks;
mod forwarding;
mod guarantees;
mod limits;
mod loadtest;
mod readers;
mod resume;
mod serve;
mod soak;
mod teams;
mod views;
