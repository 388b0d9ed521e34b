//! One case at one size: its nodes, and what each of its steps cost.

use std::cell::{Cell, OnceCell, RefCell};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fascicle_loadtest::Usage;
use fascicle_loadtest::host::{take_peak_bytes, usage};
use fascicle_loadtest::report::mib;
use fascicle_loadtest::target::{Fascicle, Launch, Nodes};
use serde::Serialize;

use crate::{Arena, guarded};

const STEP_WITHIN: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    pub ms: f64,
    /// Of the nodes and of a command that the step ran. With no node, of this process.
    pub cpu_ms: f64,
    /// Likewise.
    pub peak_mib: f64,
    pub generator_cpu_ms: f64,
}

/// Each step's name, and its cost or why it failed.
pub type Steps = Vec<(String, Result<Cost, String>)>;

pub struct Stage<'a> {
    pub arena: &'a Arena,
    cluster: OnceCell<Fascicle>,
    /// The CPU time and the peak of the command that the present step runs.
    command: Cell<Usage>,
    steps: RefCell<Steps>,
}

impl<'a> Stage<'a> {
    pub fn new(arena: &'a Arena) -> Self {
        Self { arena, cluster: OnceCell::new(), command: Cell::default(), steps: RefCell::default() }
    }

    pub async fn start(&self, count: usize) -> Result<&Fascicle> {
        self.start_from(self.arena.fascicle.clone(), count).await
    }

    pub async fn start_from(&self, binary: PathBuf, count: usize) -> Result<&Fascicle> {
        let cluster =
            Fascicle::on(Nodes::form(&self.arena.host, Launch { binary, arguments: Vec::new() }, count).await?)?;
        Ok(self.cluster.get_or_init(|| cluster))
    }

    pub fn nodes(&self) -> Result<&Nodes> {
        self.cluster.get().context("the case has no node")?.nodes()
    }

    /// Measures something that later steps depend on.
    pub async fn step<T>(&self, name: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.arena.progress.set_message(name.to_owned());
        let own = std::process::id();
        let cpu = || self.nodes().map_or_else(|_| usage(own), Nodes::usage).cpu;
        let peak =
            || self.nodes().map_or_else(|_| vec![own], Nodes::pids).into_iter().map(take_peak_bytes).sum::<u64>();
        peak();
        let (cpu_before, own_before, started) = (cpu(), usage(own).cpu, Instant::now());
        let done = guarded(STEP_WITHIN, work).await;
        let (ms, command) = (|time: Duration| time.as_secs_f64() * 1e3, self.command.take());
        let cost = Cost {
            ms: ms(started.elapsed()),
            cpu_ms: ms(cpu().saturating_sub(cpu_before) + command.cpu),
            peak_mib: mib(peak() + command.resident_bytes),
            generator_cpu_ms: ms(usage(own).cpu - own_before),
        };
        // A node that died explains the failure better than its clients can.
        let done = self.nodes().map_or(Ok(()), Nodes::check).and(done);
        let outcome = done.as_ref().map(|_| cost).map_err(|error| format!("{error:#}"));
        self.steps.borrow_mut().push((name.to_owned(), outcome));
        done
    }

    /// Measures something whose failure spoils no later step.
    pub async fn aside(&self, name: &str, work: impl Future<Output = Result<()>>) {
        let _ = self.step(name, work).await;
    }

    /// Counts a running command into the present step.
    pub fn watch(&self, pid: u32) {
        let (cpu, peak) = (usage(pid).cpu, take_peak_bytes(pid));
        self.command.update(|seen| Usage { cpu: seen.cpu.max(cpu), resident_bytes: seen.resident_bytes.max(peak) });
    }

    /// Kills the first node, and starts it again.
    pub async fn restart(&self) -> Result<()> {
        self.nodes()?.kill(0);
        self.nodes()?.start(0).await
    }

    pub fn finish(self, ended: Result<()>) -> Steps {
        let mut steps = self.steps.take();
        if let Err(error) = ended.map_err(|error| format!("{error:#}"))
            && steps.last().is_none_or(|(_, outcome)| outcome.as_ref().err() != Some(&error))
        {
            steps.push(("between steps".into(), Err(error)));
        }
        steps
    }
}
