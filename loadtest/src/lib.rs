//! The harness behind `fascicle loadtest`.
