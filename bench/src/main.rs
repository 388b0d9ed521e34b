//! Runs Fascicle and its peers on the same work, one after another and repeatedly, and compares them.

mod capsule;
mod contest;
mod council;
mod entrant;
mod hold;
mod output;
mod peers;
mod programs;
mod report;
mod standing;
mod wide;

use std::io::Write;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, Subcommand, ValueEnum, value_parser};
use fascicle_loadtest::Sizes;
use fascicle_loadtest::host::{self, Host};
use fascicle_loadtest::report::progress_bar;
use futures_util::FutureExt;

use crate::contest::{Contest, Row};
use crate::entrant::{Arena, Entrant};
use crate::output::Output;

// The generator gets the allocator that it has in `fascicle loadtest`.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Compares Fascicle with its peers, with the server on one core and the load generator on another.
///
/// `bench/install-peers` installs the peers. FASCICLE_BINARY names the node to test; without it, a release build is made.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Args {
    #[command(subcommand)]
    alone: Option<Alone>,
    /// [default: all]
    scenarios: Vec<Row>,
    /// Measure Council instead, which has no peer
    #[arg(long, value_name = "WHAT", conflicts_with = "scenarios")]
    council: Option<council::Measure>,
    /// Fewer and shorter runs
    #[arg(long)]
    quick: bool,
    /// Print the results as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Compare with these only
    #[arg(long, value_delimiter = ',', value_name = "PEER,...")]
    peers: Option<Vec<Entrant>>,
    /// Runs of each system in each scenario [default: 3 to 5; with --quick, 1 or 2]
    #[arg(long, value_parser = value_parser!(u32).range(1..=100))]
    rounds: Option<u32>,
    /// Multiplies the sizes of every scenario, or of every case of `wide`
    #[arg(long, default_value_t = 1.0, global = true)]
    scale: f64,
    /// Where to write the tables and plots [default: target/bench]
    #[arg(long, value_name = "DIR", global = true)]
    out: Option<PathBuf>,
    #[command(flatten)]
    host: host::Options,
    #[command(flatten)]
    sizes: Sizes,
}

// Measurements of Fascicle alone.
#[derive(Subcommand)]
enum Alone {
    /// Times every interface at two sizes, and flags what grows faster than its size
    Wide(wide::Args),
    /// Holds `fleet` at one size, and shows whether latency and memory stay flat
    Hold(hold::Args),
}

fn main() -> ExitCode {
    match run(Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: Args) -> Result<()> {
    if let Some(measure) = args.council {
        let (host, binary) = (Host::new(&args.host, false)?, programs::fascicle()?);
        for row in host.generate(async || council::run(measure, &host, &binary, args.quick).await)? {
            writeln!(std::io::stdout(), "{}", if args.json { serde_json::to_string(&row)? } else { row.to_string() })?;
        }
        return Ok(());
    }
    ensure!((0.001..=10.0).contains(&args.scale), "give a --scale from 0.001 to 10");
    let contests = if args.alone.is_none() { contests(&args)? } else { Vec::new() };
    let output = Output::new(args.out.unwrap_or_else(|| programs::workspace().join("target/bench")), args.json)?;
    let arena = Arena { host: Host::new(&args.host, true)?, fascicle: programs::fascicle()?, progress: progress_bar() };
    match &args.alone {
        Some(Alone::Wide(cases)) => wide::run(cases, args.scale, &arena, &output),
        Some(Alone::Hold(_)) if args.scale != 1.0 => bail!("hold has no use for --scale; give it --threads"),
        Some(Alone::Hold(args)) => hold::run(args, &arena, &output),
        None => compare(&contests, &arena, &output),
    }
}

fn contests(args: &Args) -> Result<Vec<Contest>> {
    let rows = if args.scenarios.is_empty() { Row::value_variants() } else { &args.scenarios };
    let mut contests: Vec<_> = rows.iter().flat_map(|&row| Contest::of(row, args.quick)).collect();
    for contest in &mut contests {
        contest.resize(args.scale, &args.sizes)?;
        contest.rounds = args.rounds.unwrap_or(contest.rounds);
        match &args.peers {
            Some(chosen) => contest.choose(chosen),
            None if args.quick => contest.shorten(),
            None => {}
        }
    }
    contests.retain(|contest| contest.entrants().count() > 1);
    for &row in &args.scenarios {
        ensure!(contests.iter().any(|contest| contest.row == row), "none of those peers takes part in {}", name(row));
    }
    contests.iter().flat_map(Contest::entrants).try_for_each(Entrant::check_installed)?;
    Ok(contests)
}

fn compare(contests: &[Contest], arena: &Arena, output: &Output) -> Result<()> {
    let mut standings = Vec::new();
    for contest in contests {
        let standing = contest.run(arena);
        output.show(&arena.progress, &report::table(&standing))?;
        standings.push(standing);
        report::write(&standings, output)?;
    }
    output.show(&arena.progress, &report::summary(&standings))?;
    output.finish(&arena.progress, "report.md", &standings)?;
    ensure!(standings.iter().all(|standing| standing.systems[0].failures.is_empty()), "a run of Fascicle failed");
    Ok(())
}

/// Turns a hang or a panic into an error, so that one bad run does not cost the others.
async fn guarded<T>(within: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let ended = tokio::time::timeout(within, AssertUnwindSafe(work).catch_unwind()).await;
    ended.ok().with_context(|| format!("it had not ended after {within:?}"))?.ok().context("the generator panicked")?
}

/// As it is typed on the command line.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().to_owned()
}
