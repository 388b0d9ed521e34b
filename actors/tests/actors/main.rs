//! The actors, on a journal in memory and a scripted model.

mod cancel;
mod compaction;
mod crash;
mod extensions;
mod folder;
mod input;
mod invariants;
mod journal;
mod library;
mod provider;
mod rig;
mod sweep;
mod teams;
mod threads;
mod tools;
