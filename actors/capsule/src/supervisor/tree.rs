//! The processes below a process, as `/proc` shows them. Process groups would miss a child that calls `setsid`.

use std::{
    collections::HashSet,
    fs,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

const KERNEL_PATIENCE: Duration = Duration::from_millis(50);
const STOP_PATIENCE: Duration = Duration::from_secs(2);

fn tasks(pid: Pid) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().map(|task| task.path())
}

pub fn children(parent: Pid) -> Vec<Pid> {
    let mut found = Vec::new();
    for task in tasks(parent) {
        let listing = fs::read_to_string(task.join("children")).unwrap_or_default();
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
    let (mut seen, started) = (HashSet::new(), Instant::now());
    // A fork that has begun completes despite the signal, so a pass is complete only if each process had already
    // stopped when its children were listed. One that waits in the kernel (D), as in `vfork`, may never stop.
    loop {
        let resting = if started.elapsed() < KERNEL_PATIENCE { "TtZX" } else { "TtZXD" };
        let mut is_complete = true;
        let found = walk(roots(), |pid| {
            let has_stopped = started.elapsed() > STOP_PATIENCE || states(pid).all(|state| resting.contains(state));
            is_complete &= !seen.insert(pid) && has_stopped;
            signal(&[pid], Signal::STOP);
        });
        if is_complete {
            return found;
        }
        thread::sleep(Duration::from_micros(200));
    }
}

fn states(pid: Pid) -> impl Iterator<Item = char> {
    tasks(pid).filter_map(|task| fs::read_to_string(task.join("stat")).ok()?.rsplit(") ").next()?.chars().next())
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
