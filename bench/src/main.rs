//! Runs Fascicle and its peers on the same work, one after another and repeatedly, and compares them.

mod contest;
mod council;
mod entrant;
mod peers;
mod programs;
mod report;
mod standing;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use fascicle_loadtest::host::{self, Host};
use fascicle_loadtest::report::progress_bar;
use fascicle_loadtest::{Scenario, Sizes};

use crate::contest::Contest;
use crate::entrant::{Arena, Entrant};

// The generator gets the allocator that it has in `fascicle loadtest`.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Compares Fascicle with its peers, with the server on one core and the load generator on another.
///
/// `bench/install-peers` installs the peers. FASCICLE_BINARY names the node to test; without it, a release build is made.
#[derive(Parser)]
struct Args {
    /// [default: all]
    scenarios: Vec<Scenario>,
    /// Measure Council instead, which has no peer
    #[arg(long, value_name = "WHAT", conflicts_with = "scenarios")]
    council: Option<council::Measure>,
    /// Fewer and shorter runs
    #[arg(long)]
    quick: bool,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Compare with these only
    #[arg(long, value_delimiter = ',', value_name = "PEER,...")]
    peers: Option<Vec<Entrant>>,
    /// Runs of each system in each scenario [default: 3 to 5; with --quick, 1 or 2]
    #[arg(long, value_parser = value_parser!(u32).range(1..=100))]
    rounds: Option<u32>,
    /// Where to write the report and its plots [default: target/bench]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    host: host::Options,
    #[command(flatten)]
    sizes: Sizes,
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
    let scenarios = if args.scenarios.is_empty() { Scenario::value_variants() } else { &args.scenarios };
    let contest = |&scenario: &Scenario| {
        let mut contest = Contest::new(scenario, args.quick);
        contest.plan = contest.plan.resized(&args.sizes)?;
        contest.rounds = args.rounds.unwrap_or(contest.rounds);
        match &args.peers {
            Some(chosen) => contest.choose(chosen)?,
            None if args.quick => contest.shorten(),
            None => {}
        }
        Ok(contest)
    };
    let contests = scenarios.iter().map(contest).collect::<Result<Vec<_>>>()?;
    contests.iter().flat_map(Contest::entrants).try_for_each(Entrant::check_installed)?;
    let out = args.out.unwrap_or_else(|| programs::workspace().join("target/bench"));
    std::fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;

    let arena = Arena { host: Host::new(&args.host, true)?, fascicle: programs::fascicle()?, progress: progress_bar() };
    let mut standings = Vec::new();
    for contest in &contests {
        let standing = arena.host.generate(async || Ok(contest.run(&arena).await))?;
        if !args.json {
            arena.progress.suspend(|| writeln!(std::io::stdout(), "{}\n", report::table(&standing)))?;
        }
        standings.push(standing);
    }
    arena.progress.finish_and_clear();
    eprintln!("The report is {}", report::write(&standings, &out)?.display());
    if args.json {
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&standings)?)?;
    }
    ensure!(standings.iter().all(|standing| standing.systems[0].failures.is_empty()), "a run of Fascicle failed");
    Ok(())
}
