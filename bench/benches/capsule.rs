//! How long commands take to start, and how much memory a live capsule keeps. No log is involved.
//!
//! `FASCICLE_BINARY` names the program that capsules run. Without it they run this one, which is smaller.

#[path = "../src/capsule/commands.rs"]
mod commands;

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use criterion::Criterion;
use fascicle_capsule::{Capsule, Shell};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Runtime;

use commands::{first_typescript, shell, typescript};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn start(folder: &Path) -> Capsule {
    commands::start(env::var_os("FASCICLE_BINARY").map(Into::into), folder).unwrap()
}

/// From nothing to the command's result. Stopping the capsule is not timed.
async fn cold(rounds: u64, folder: &Path, command: impl AsyncFn(&Capsule)) -> Duration {
    let mut total = Duration::ZERO;
    for _ in 0..rounds {
        let started = Instant::now();
        let capsule = start(folder);
        command(&capsule).await;
        total += started.elapsed();
        capsule.stop().await;
    }
    total
}

fn times(runtime: &Runtime, folder: &Path) {
    let mut criterion = Criterion::default().configure_from_args();
    criterion.bench_function("capsule/first TypeScript command", |bencher| {
        bencher.iter_custom(|rounds| {
            runtime.block_on(cold(rounds, folder, async |new| drop(first_typescript(new).await.unwrap())))
        });
    });
    criterion.bench_function("capsule/first shell command", |bencher| {
        bencher.iter_custom(|rounds| {
            runtime.block_on(cold(rounds, folder, async |new| shell(new, &mut Shell::default()).await.unwrap()))
        });
    });
    let (capsule, mut state) = (start(folder), Shell::default());
    criterion.bench_function("capsule/shell command when live", |bencher| {
        bencher.iter(|| runtime.block_on(shell(&capsule, &mut state)).unwrap());
    });
    let worker = runtime.block_on(first_typescript(&capsule)).unwrap();
    criterion.bench_function("capsule/TypeScript command when live", |bencher| {
        bencher.iter(|| runtime.block_on(typescript(&worker)).unwrap())
    });
    runtime.block_on(capsule.stop());
}

/// Anonymous memory below `pid`, with each shared page counted once.
fn memory_kib(pid: &str) -> u64 {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let children: String = tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    let own = |pid: &str| -> u64 {
        let rollup =
            fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).expect("reading a sandbox's memory takes root");
        let line = rollup.lines().find_map(|line| line.strip_prefix("Pss_Anon:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    };
    children.split_whitespace().map(|child| own(child) + memory_kib(child)).sum()
}

async fn memory(folder: &Path, count: u64) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let capsules: Vec<_> = (0..count).map(|index| start(&folder.join(index.to_string()))).collect();
    for capsule in &capsules {
        shell(capsule, &mut Shell::default()).await.unwrap();
    }
    println!("{count} live capsules after a shell command: {} KiB each", memory_kib("self") / count);
    let mut workers = Vec::new();
    for capsule in &capsules {
        workers.push(first_typescript(capsule).await.unwrap());
    }
    println!("and after a TypeScript command too: {} KiB each", memory_kib("self") / count);
    for capsule in &capsules {
        capsule.stop().await;
    }
}

fn main() {
    fascicle_capsule::dispatch();
    let (runtime, folder) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let _context = runtime.enter();
    match env::var("CAPSULES") {
        Ok(count) => runtime.block_on(memory(folder.path(), count.parse().expect("CAPSULES is a number"))),
        Err(_) => times(&runtime, folder.path()),
    }
}
