//! The processes below a process, as `/proc` shows them. Process groups would miss a child that calls `setsid`.

use std::{collections::HashSet, fs};

use rustix::process::{Pid, Signal, kill_process};

pub fn children(parent: Pid) -> Vec<Pid> {
    let mut found = Vec::new();
    for task in fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten() {
        let listing = fs::read_to_string(task.path().join("children")).unwrap_or_default();
        found.extend(listing.split_ascii_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)));
    }
    found
}

/// `roots` and all their descendants. Each is visited before its children are listed.
pub fn walk(mut roots: Vec<Pid>, mut visit: impl FnMut(Pid)) -> Vec<Pid> {
    let mut next = 0;
    while let Some(&pid) = roots.get(next) {
        visit(pid);
        roots.extend(children(pid));
        next += 1;
    }
    roots
}

/// Stops `roots` and all their descendants, and returns them.
pub fn freeze(roots: impl Fn() -> Vec<Pid>) -> Vec<Pid> {
    let mut stopped = HashSet::new();
    // A process can fork or be orphaned during a pass, so only a pass that finds nobody new is complete.
    loop {
        let before = stopped.len();
        let found = walk(roots(), |pid| {
            stopped.insert(pid);
            signal(&[pid], Signal::STOP);
        });
        if stopped.len() == before {
            return found;
        }
    }
}

pub fn kill(root: Pid) {
    signal(&freeze(|| vec![root]), Signal::KILL);
}

pub fn signal(pids: &[Pid], signal: Signal) {
    for pid in pids {
        // It may have exited by itself.
        let _ = kill_process(*pid, signal);
    }
}

/// The last number on a line of the process's status. For `NSpid` that is its id inside its namespace.
pub fn status_field(pid: Pid, name: &str) -> Option<i32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    line.split_ascii_whitespace().map_while(|word| word.parse().ok()).last()
}

/// Resident memory that no file on disk backs.
pub fn memory_kib(pid: Pid) -> u64 {
    ["RssAnon", "RssShmem"].iter().filter_map(|name| status_field(pid, name)).map(|kib| kib as u64).sum()
}
