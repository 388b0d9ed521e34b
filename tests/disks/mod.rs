//! Kills, power loss, damage, and disks that fill, hang or fail; and backups.

mod backup;
pub mod erasure;
mod ledger;
mod one_node;
mod three_nodes;

use std::path::PathBuf;

use crate::rig::{Launch, Node, files_under};

/// A node on a test disk that checkpoints and purges several times a second under a [`ledger::Ledger`]'s load.
fn busy(launch: Launch) -> Launch {
    launch.on_test_disk().env("FASCICLE_CHECKPOINT_BYTES", "262144").env("FASCICLE_SHARDS", "3")
}

/// The segments of the Raft log, oldest first.
fn segments(node: &Node) -> Vec<PathBuf> {
    let mut files = files_under(&node.data().join("log/raft"));
    files.retain(|file| file.extension().is_some_and(|extension| extension == "wal"));
    files.sort();
    files
}

/// The files that hold chunks of history.
fn history_files(node: &Node) -> Vec<PathBuf> {
    let files = files_under(&node.data().join("log/state"));
    files.into_iter().filter(|file| file.parent().unwrap().ends_with("blobs")).collect()
}

fn largest(files: Vec<PathBuf>) -> PathBuf {
    files.into_iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap()
}
