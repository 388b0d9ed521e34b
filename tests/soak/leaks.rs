//! Watches the elder's memory and descriptors, and every process that any node starts.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use super::ELDER;
use crate::capsule::processes_in;
use crate::rig::{Node, PATIENCE};

/// How far the last third of a run may lie above the second: the store's cache fills slowly, and allocators keep some.
const SLACK_KIB: u64 = 24 << 10;
/// A run with fewer faults than this, which take some minutes, is all warming up and says nothing about memory.
const WARM_SAMPLES: usize = 60;
/// Beyond those of a node that has served nothing: its capsules' origin, and pooled connections.
const SPARE_DESCRIPTORS: usize = 8;

/// A process id and its start time, since ids are used again.
type Process = (u32, u64);

pub struct Leaks {
    elder: u32,
    descriptors_before: usize,
    memory_kib: Vec<u64>,
    started: BTreeSet<Process>,
}

impl Leaks {
    pub fn before_the_load(elder: &Node) -> Self {
        let (elder, memory_kib, started) = (elder.pid(), Vec::new(), BTreeSet::new());
        Self { elder, descriptors_before: descriptors(elder).len(), memory_kib, started }
    }

    /// Called before each fault, while the processes of a node that is about to die can still be told from others.
    pub fn observe(&mut self, nodes: &[Node]) {
        self.memory_kib.push(nodes[ELDER].memory_kib("RssAnon"));
        self.started.extend(descendants(nodes, &processes()));
    }

    pub fn latest(&self) -> String {
        let (memory_kib, descriptors) = (self.memory_kib.last().unwrap(), descriptors(self.elder).len());
        format!("node {} has {memory_kib} KiB and {descriptors} descriptors", ELDER + 1)
    }

    /// Once every agent's thread is deleted and the load's clients have gone.
    pub async fn check(mut self, nodes: &[Node], workspace: &Path) {
        // The first third is for warming up.
        let thirds: Vec<_> = self.memory_kib.chunks(self.memory_kib.len().div_ceil(3)).map(median).collect();
        println!("the median memory of node {} in each third of the run: {thirds:?} KiB", ELDER + 1);
        assert!(self.memory_kib.len() < WARM_SAMPLES || thirds[2] <= thirds[1] + SLACK_KIB, "memory grows");
        let deadline = Instant::now() + PATIENCE;
        while let Err(leak) = self.at_rest(nodes, workspace) {
            assert!(Instant::now() < deadline, "{leak}");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        let (before, now) = (self.descriptors_before, descriptors(self.elder).len());
        println!("descriptors: {before} before and {now} after; none of {} processes seen is left", self.started.len());
    }

    fn at_rest(&mut self, nodes: &[Node], workspace: &Path) -> Result<(), String> {
        let all = processes();
        let ours = descendants(nodes, &all);
        // A node keeps one child, from which its capsules are forked. A dead orphan is the system's to reap.
        let is_origin = |stat: &Stat| !stat.is_zombie && nodes.iter().any(|node| node.pid() == stat.parent);
        let is_left = |(process, stat): &(&Process, &Stat)| match ours.contains(process) {
            true => !is_origin(stat),
            false => self.started.contains(process) && !stat.is_zombie,
        };
        let left: Vec<_> = all.iter().filter(is_left).collect();
        if !left.is_empty() || ours.len() > nodes.len() || !processes_in(workspace).is_empty() {
            return Err(format!("processes are left: {left:?}, of {ours:?}"));
        }
        let open = descriptors(self.elder);
        if open.len() > self.descriptors_before + SPARE_DESCRIPTORS {
            return Err(format!("{} descriptors have become {open:?}", self.descriptors_before));
        }
        Ok(())
    }
}

fn median(samples: &[u64]) -> u64 {
    let mut samples = samples.to_vec();
    samples.sort_unstable();
    samples[samples.len() / 2]
}

/// The log's own files come and go with its size, up to a bound. One that is deleted and still takes room counts.
fn descriptors(process: u32) -> Vec<String> {
    let target = |link: fs::DirEntry| {
        let (target, file) = (link.path().read_link().ok()?.to_str()?.to_owned(), link.path().metadata().ok()?);
        (!target.contains("/data/log/") || (target.ends_with("(deleted)") && file.len() > 0)).then_some(target)
    };
    fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten().filter_map(target).collect()
}

#[derive(Debug)]
struct Stat {
    parent: u32,
    is_zombie: bool,
}

fn processes() -> BTreeMap<Process, Stat> {
    let read = |entry: fs::DirEntry| {
        let (id, stat) =
            (entry.file_name().to_str()?.parse().ok()?, fs::read_to_string(entry.path().join("stat")).ok()?);
        let fields: Vec<_> = stat.rsplit(") ").next()?.split(' ').collect();
        Some((
            (id, fields.get(19)?.parse().ok()?),
            Stat { parent: fields[1].parse().ok()?, is_zombie: fields[0] == "Z" },
        ))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(read).collect()
}

fn descendants(nodes: &[Node], all: &BTreeMap<Process, Stat>) -> BTreeSet<Process> {
    let (mut parents, mut found): (Vec<_>, _) = (nodes.iter().map(Node::pid).collect(), BTreeSet::new());
    while let Some(parent) = parents.pop() {
        for (process, _) in all.iter().filter(|(_, stat)| stat.parent == parent) {
            parents.extend(found.insert(*process).then_some(process.0));
        }
    }
    found
}
