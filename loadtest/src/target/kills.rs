//! Kills and restarts nodes under load, and times how long writes take to resume.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fascicle_wire::cluster::Status;
use futures_util::future::try_join_all;
use indicatif::ProgressBar;

use super::{Fascicle, Nodes};
use crate::tally::histogram;
use crate::{Figure, Latency, WrongEntry, token};

/// Threads that are written right after each kill. The node spreads new threads evenly, so these reach every shard.
const PROBES: u32 = 64;
/// Lets clients settle and appends get in flight again between kills.
const PAUSE: Duration = Duration::from_millis(300);

pub(super) async fn run(target: &Fascicle, kills: u32, progress: &ProgressBar) -> Result<Vec<Figure>> {
    let (nodes, client) = (target.nodes()?, target.connect().await?);
    let probes = target.create_threads(PROBES).await?;
    let mut resumed = histogram();
    for kill in 0..kills {
        progress.set_position(u64::from(kill) * 1000 / u64::from(kills));
        tokio::time::sleep(PAUSE).await;
        let victim = busiest_leader(nodes, nodes.settled(&client).await?)?;
        nodes.kill(victim);
        let killed = Instant::now();
        // Without a quorum of others, writes resume only when the node is back.
        if nodes.count() < 3 {
            nodes.start(victim).await?;
        }
        let appends = probes.iter().map(|probe| client.append(probe, &[token::entry(0, kill)]));
        let seqs =
            try_join_all(appends).await.with_context(|| format!("writes did not resume after kill {}", kill + 1))?;
        resumed.saturating_record(killed.elapsed().as_micros() as u64);
        let expected = u64::from(kill) + 2;
        ensure!(
            seqs.iter().all(|&seq| seq == expected),
            WrongEntry(format!("after kill {}, appends that belong at seq {expected} got {seqs:?}", kill + 1))
        );
        if nodes.count() >= 3 {
            nodes.start(victim).await?;
        }
    }
    let resumed = Latency::of(&resumed).context("no node was killed")?;
    Ok(vec![
        Figure::new("killed", kills.into(), "times"),
        Figure::new("writes resumed, median", resumed.p50_ms, "ms"),
        Figure::new("writes resumed, p99", resumed.p99_ms, "ms"),
        Figure::new("writes resumed, longest", resumed.max_ms, "ms"),
    ])
}

/// The node that leads the most shards.
fn busiest_leader(nodes: &Nodes, status: Option<Status>) -> Result<usize> {
    let busiest = status.and_then(|status| status.nodes.into_iter().max_by_key(|node| node.leads));
    busiest.map_or(Ok(0), |leader| nodes.index_of(&leader))
}
