//! `fascicle loadtest`.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;
use fascicle_client::Access;
use indicatif::ProgressBar;

use crate::host::{self, Host};
use crate::scenario::{Limit, find_limit};
use crate::target::{Fascicle, Launch, Nodes};
use crate::{Outcome, Plan, Scenario, Sizes, report};

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// The load to make
    #[arg(default_value = "burst")]
    scenario: Scenario,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Also write a report with plots, as one HTML file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Search for the largest fleet with p99 under 50 ms, or the largest audience with p99 under 100 ms
    #[arg(long, conflicts_with = "kills")]
    find_limit: bool,

    /// How many nodes to start [default: 3 in replicated; otherwise 1]
    #[arg(long, value_parser = value_parser!(u8).range(1..=9), help_heading = "Its own nodes")]
    nodes: Option<u8>,
    /// Kill and restart the busiest leader this many times; the load lasts until that is done
    #[arg(long, value_parser = value_parser!(u32).range(1..=1000), help_heading = "Its own nodes")]
    kills: Option<u32>,
    /// Give the nodes one core and the load generator another
    #[arg(long, help_heading = "Its own nodes")]
    pin: bool,
    #[command(flatten, next_help_heading = "Its own nodes")]
    host: host::Options,
    /// More arguments for `fascicle serve`
    #[arg(last = true, value_name = "SERVE_ARGS")]
    serve: Vec<OsString>,

    #[command(flatten)]
    sizes: Sizes,
}

/// Tests the `named` node, or else nodes that it starts from this executable. It blocks until the test is over.
///
/// It fails if any entry was missing, repeated or wrong.
pub fn run(args: Args, named: Option<Access>) -> Result<()> {
    let plan = Plan::usual(args.scenario).resized(&args.sizes)?;
    let scenario = plan.scenario;
    ensure!(
        named.is_none() || (args.nodes.is_none() && args.kills.is_none() && !args.pin && args.serve.is_empty()),
        "--nodes, --kills, --pin and arguments for serve are for nodes that the test starts; leave out --data and --node"
    );
    let at_rest = matches!(scenario, Scenario::Replay | Scenario::Idle | Scenario::Agents);
    ensure!(args.kills.is_none() || !at_rest, "{scenario} has no use for --kills; try fleet or replicated");
    ensure!(
        named.is_none() || !matches!(scenario, Scenario::Idle | Scenario::Agents),
        "{scenario} measures the node's process, so it starts its own; leave out --data and --node"
    );
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    if let Some(path) = &args.html {
        // Found out now, rather than after the run.
        std::fs::File::options().create(true).append(true).open(path).with_context(|| cannot_write(path))?;
    }

    let (host, progress) = (Host::new(&args.host, args.pin)?, report::progress_bar());
    let outcome = host.generate(async || {
        let test = Test { args: &args, host: &host, progress: &progress, named: named.map(Fascicle::at) };
        let outcome = tokio::select! {
            outcome = test.run(&plan) => outcome,
            _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
        };
        let Some(target) = &test.named else { return outcome };
        progress.set_message("deleting the test's threads");
        let cleaned = target.clean_up().await;
        outcome.and_then(|outcome| cleaned.map(|()| outcome))
    });
    progress.finish_and_clear();
    let outcome = outcome?;
    if let Some(path) = &args.html {
        std::fs::write(path, report::page(&outcome)?).with_context(|| cannot_write(path))?;
    }
    let text = if args.json { serde_json::to_string(&outcome)? } else { report::table(&outcome) };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

struct Test<'a> {
    args: &'a Args,
    host: &'a Host,
    progress: &'a ProgressBar,
    named: Option<Fascicle>,
}

impl Test<'_> {
    async fn run(&self, plan: &Plan) -> Result<Outcome> {
        if !self.args.find_limit {
            return self.trial(plan).await;
        }
        find_limit(plan, Limit::default(), async |plan| self.trial(plan).await).await
    }

    async fn trial(&self, plan: &Plan) -> Result<Outcome> {
        let Self { args, host, progress, .. } = self;
        report::show_plan(progress, "Fascicle", plan);
        if let Some(target) = &self.named {
            return target.test(plan, 0, progress).await;
        }
        let launch = Launch { binary: std::env::current_exe()?, arguments: args.serve.clone() };
        let count = args.nodes.unwrap_or(if plan.scenario == Scenario::Replicated { 3 } else { 1 });
        let target = Fascicle::on(Nodes::form(host, launch, count.into()).await?)?;
        let outcome = target.test(plan, args.kills.unwrap_or(0), progress).await;
        // A node that died explains the failure better than its clients can.
        target.nodes()?.check().and(outcome)
    }
}
