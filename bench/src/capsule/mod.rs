//! `capsule`: how soon a command gives its result, beside the programs that one would start for it otherwise.

mod commands;

use std::process::Stdio;
use std::time::Instant;

use anyhow::{Result, ensure};
use fascicle_capsule::Shell;
use fascicle_loadtest::{Figure, Profile};
use tokio::io::AsyncReadExt;

use crate::entrant::{Arena, Entrant};
use crate::programs;
use crate::standing::{Run, Spread};

/// They fill the caches.
const UNTIMED: usize = 5;
const TIMED: usize = 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Command {
    /// With the start of its capsule.
    FirstTypescript,
    LiveShell,
}

pub async fn run(command: Command, entrant: Entrant, arena: &Arena) -> Result<Run> {
    let site = arena.host.site()?;
    let start = || commands::start(Some(arena.fascicle.canonicalize()?), &site.path("capsule"));
    let (name, times) = match entrant {
        Entrant::Bun => ("Bun", program("bun", &["-e", "const n: number = 41; console.log(n + 1)"]).await?),
        Entrant::Node => ("Node.js", program("node", &["-e", "const n = 41; console.log(n + 1)"]).await?),
        Entrant::Bubblewrap => {
            let sandbox = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--unshare-all"];
            ("bubblewrap", program("bwrap", &[&sandbox[..], &["/bin/sh", "-c", commands::SHELL_LINE]].concat()).await?)
        }
        _ if command == Command::LiveShell => {
            let (capsule, mut shell) = (start()?, Shell::default());
            let times = repeat(async || commands::shell(&capsule, &mut shell).await.map(|()| Instant::now())).await;
            capsule.stop().await;
            ("Fascicle", times?)
        }
        _ => {
            let first = async || {
                let capsule = start()?;
                let done = commands::first_typescript(&capsule).await.map(|_| Instant::now());
                capsule.stop().await;
                done
            };
            ("Fascicle", repeat(first).await?)
        }
    };
    let work = match command {
        Command::FirstTypescript => "the first TypeScript command",
        Command::LiveShell => "a shell command, in a live capsule or a new sandbox",
    };
    Ok(Run {
        work: format!("{work}; a run is the median of {TIMED}"),
        system: Profile { name: name.into(), synced: false, encrypted: false },
        figures: Spread::of(times.into_iter())
            .map(|times| Figure::new("time", times.median, "ms"))
            .into_iter()
            .collect(),
        latency: None,
        server_busy: None,
        generator_busy: None,
    })
}

/// `command` says when it had its result. Tidying up afterwards is not timed.
async fn repeat(mut command: impl AsyncFnMut() -> Result<Instant>) -> Result<Vec<f64>> {
    let mut times = Vec::new();
    for _ in 0..UNTIMED + TIMED {
        let started = Instant::now();
        times.push((command().await? - started).as_secs_f64() * 1e3);
    }
    Ok(times.split_off(UNTIMED))
}

/// A peer is done when it prints its result, and need not have exited.
async fn program(name: &str, arguments: &[&str]) -> Result<Vec<f64>> {
    let mut command = tokio::process::Command::new(programs::peer(name)?);
    command.args(arguments).env_clear().stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    repeat(async || {
        let (mut child, mut printed) = (command.kill_on_drop(true).spawn()?, Vec::new());
        child.stdout.as_mut().expect("it is piped").read_buf(&mut printed).await?;
        let (done, ended) = (Instant::now(), child.wait_with_output().await?);
        let complaint = String::from_utf8_lossy(&ended.stderr);
        ensure!(ended.status.success() && printed.starts_with(b"42"), "{name} did not give 42: {}", complaint.trim());
        Ok(done)
    })
    .await
}
