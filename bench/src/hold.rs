//! `fleet` at one size for a long time, which must take it through many checkpoints and compactions.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use fascicle_loadtest::report::{Plot, columns, markdown, mib, percent, rounded};
use fascicle_loadtest::scenario::{Limit, find_limit};
use fascicle_loadtest::{Latency, Outcome, Plan, Sample, Scenario, Unfinished};

use crate::contest::trial;
use crate::entrant::{Arena, Entrant};
use crate::output::Output;
use crate::standing::Spread;

const SHARE_OF_CAPACITY: f64 = 0.7;
/// The generator holds every append that the node is behind by, so this bounds its memory.
const PATIENCE: Duration = Duration::from_secs(10);
/// A token's record, and half as much again for keys and compactions.
const DISK_BYTES_PER_TOKEN: f64 = 60.0;
const REPORT_EVERY: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// [default: 70% of the most that hold a p99 under 50 ms, which it first searches for]
    #[arg(long, value_parser = value_parser!(u32).range(50..=1_000_000))]
    threads: Option<u32>,
    #[arg(long, default_value_t = 1200, value_parser = value_parser!(u64).range(1..=86_400))]
    seconds: u64,
}

pub fn run(args: &Args, arena: &Arena, output: &Output) -> Result<()> {
    let fleet = |threads| Plan { threads, patience: PATIENCE, ..Plan::usual(Scenario::Fleet) };
    let run = async |plan: &Plan| trial(Entrant::Fascicle, plan, arena).await;
    let threads = match args.threads {
        Some(threads) => threads,
        None => {
            let held = arena.host.generate(async || find_limit(&fleet(5000), Limit::default(), run).await)?;
            ((held.figures[0].value * SHARE_OF_CAPACITY) as u32).max(held.plan.connections)
        }
    };
    let plan = Plan { duration: Duration::from_secs(args.seconds), ..fleet(threads) };
    let needed = f64::from(threads * plan.rate) * args.seconds as f64 * DISK_BYTES_PER_TOKEN;
    ensure!(arena.host.free_bytes()? as f64 > needed, "this needs {:.0} GB of disk; pass --scratch", needed / 1e9);
    let held = arena.host.generate(async || {
        let (mut held, started) = (pin!(run(&plan)), Instant::now());
        loop {
            match tokio::time::timeout(REPORT_EVERY, &mut held).await {
                Ok(held) => return held,
                Err(_) if arena.progress.is_hidden() => {
                    eprintln!("{:.0?}: {}", started.elapsed(), arena.progress.message())
                }
                Err(_) => {}
            }
        }
    });
    match &held {
        Ok(outcome) => report(outcome, "None was missing, repeated or wrong.", arena, output)?,
        Err(error) => {
            if let Some(Unfinished(outcome)) = error.downcast_ref() {
                report(outcome, &format!("It failed {error:#}."), arena, output)?;
            }
        }
    }
    held.map(drop)
}

fn report(outcome: &Outcome, ending: &str, arena: &Arena, output: &Output) -> Result<()> {
    let Outcome { plan, seconds, verified, server_busy, generator_busy, .. } = outcome;
    let [server, generator] = [server_busy.unwrap_or(0.0), *generator_busy].map(percent);
    let about = format!(
        "{plan}, for {seconds:.0} s. The node was {server} busy and the generator {generator}.\n{} tokens came. {ending}",
        rounded(*verified as f64)
    );
    let rows = rows(outcome);
    output.show(&arena.progress, &format!("{about}\n{}", columns(&rows)))?;
    output.write("hold.json", &serde_json::to_string(outcome)?)?;
    let latency = output.plot("hold-latency", &Plot::latency(&format!("Latency: {plan}"), outcome).svg()?)?;
    let memory = output.plot("hold-memory", &Plot::memory(&format!("Memory: {plan}"), outcome).svg()?)?;
    output.write("hold.md", &format!("{about}\n\n{}{latency}{memory}", markdown(&rows)))?;
    output.finish(&arena.progress, "hold.md", outcome)
}

/// A column for each quarter.
fn rows(outcome: &Outcome) -> Vec<Vec<String>> {
    let quarter = outcome.plan.duration.as_secs_f64() / 4.0;
    let latency = |value: fn(&Latency) -> f64| outcome.quarters.each_ref().map(|latency| latency.as_ref().map(value));
    let sampled = |value: fn(&Sample) -> Option<f64>, pick: fn(Spread) -> f64| {
        let within =
            |index| outcome.timeline.iter().filter(move |at| ((at.seconds / quarter) as usize).min(3) == index);
        std::array::from_fn(|index| Spread::of(within(index).filter_map(value)).map(pick))
    };
    let node = |at: &Sample| at.server_resident_bytes.map(mib);
    let figures = [
        ("p50, ms", latency(|latency| latency.p50_ms)),
        ("p99, ms", latency(|latency| latency.p99_ms)),
        ("p99.9, ms", latency(|latency| latency.p999_ms)),
        ("The worst interval's p99, ms", sampled(|at| at.p99_ms, |spread| spread.max)),
        ("The node's memory, median MiB", sampled(node, |spread| spread.median)),
        ("The node's memory, most MiB", sampled(node, |spread| spread.max)),
        ("The generator's, most MiB", sampled(|at| Some(mib(at.generator_resident_bytes)), |spread| spread.max)),
    ];
    let row = |(name, values): (&str, [Option<f64>; 4])| {
        let change = values[0].zip(values[3]).map(|(first, last)| format!("{:.2}x", last / first));
        let cells = values.map(|value| value.map(rounded)).into_iter().chain([change]);
        [name.to_owned()].into_iter().chain(cells.map(Option::unwrap_or_default)).collect()
    };
    let headings = ["Quarter", "First", "Second", "Third", "Last", "Last to first"];
    [headings.map(String::from).to_vec()].into_iter().chain(figures.map(row)).collect()
}
