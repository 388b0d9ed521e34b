//! The whole product on three nodes, under one random fault after another.
//!
//! `SOAK_SECONDS` makes it longer, `SOAK_SEED` chooses other faults and work, and `FASCICLE_BINARY` names another build.

mod crew;
mod leaks;
mod model;
mod tally;

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use self::crew::Site;
use self::leaks::Leaks;
use self::tally::Tally;
use crate::rig::{Cluster, Doors, Fault, History, Provider, setting, until};

/// The node whose process lives through the whole run, so that a leak has time to show.
const ELDER: usize = 0;
const CREWS_AT_ONCE: u64 = 2;
const FAULTS: [Fault; 10] = {
    use Fault::*;
    [Kill, Kill, Stop, PowerLoss, PowerLoss, Freeze, Isolate, Mute, CutOneLink, LossAndDelay]
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_lost_repeated_or_leaked_under_random_faults() {
    let (length, seed) = (Duration::from_secs(setting("SOAK_SECONDS", 12)), setting("SOAK_SEED", 1));
    let (provider, workspace) = (Arc::new(Provider::answering(model::answer).await), tempfile::tempdir().unwrap());
    let mut cluster = start(&provider, workspace.path()).await;
    let (doors, tally) = (Doors::of(&cluster.nodes), Tally::default());
    let mut leaks = Leaks::before_the_load(&cluster.nodes[ELDER]);

    let mut history = History::start_paced(&cluster.nodes, 2, Duration::from_millis(500)).await;
    let (is_over, started) = (Cell::new(false), Instant::now());
    let clients = join_all(cluster.nodes.iter().map(|node| node.client())).await;
    let site = Site { doors, clients, workspace: workspace.path(), tally: &tally };
    let crews = (0..CREWS_AT_ONCE).map(|lane| site.work_until(&is_over, Rng::with_seed(seed * CREWS_AT_ONCE + lane)));
    let faults = async {
        let mut random = Rng::with_seed(seed);
        // Even the shortest run has these.
        let mut first = [Fault::PowerLoss, Fault::Isolate, Fault::Kill].into_iter();
        while let Some(fault) = first.next().or_else(|| random.choice(FAULTS).filter(|_| started.elapsed() < length)) {
            sleep(Duration::from_millis(random.u64(500..4000))).await;
            leaks.observe(&cluster.nodes);
            let what = disturb(&mut cluster, fault, &mut random, &tally).await;
            history.advances().await;
            println!("{:>5} s: {what}; {}", started.elapsed().as_secs(), leaks.latest());
            tally.add("model calls", provider.forget_requests());
        }
        is_over.set(true);
    };
    tokio::join!(faults, join_all(crews));
    drop(site);

    cluster.settled().await;
    tally.add("plain writes acknowledged", history.check(&cluster.nodes).await);
    tally.add("model calls", provider.forget_requests());
    println!("{tally}");
    assert_eq!(tally.get("crews that failed"), 0, "see the panics above");
    assert!(tally.get("effects") > 0 && tally.get("pings") > 0 && tally.get("subagents") > 0);
    assert!(cluster.nodes.iter().all(|node| !node.output().contains("panicked")));
    until("the model calls to close", async || (provider.open_responses() == 0).then_some(())).await;
    leaks.check(&cluster.nodes, workspace.path()).await;
}

/// Small budgets and short periods, so that all of the log's upkeep meets faults, and memory reaches its plateau early.
async fn start(provider: &Arc<Provider>, workspace: &std::path::Path) -> Cluster {
    let toml = format!(
        "[policy]\nproc = true\nsubagents = true\ncouncil = true\n[capsule]\nworkspace = {}\n",
        json!(workspace)
    );
    let (provider, launched) = (provider.clone(), Cell::new(0));
    Cluster::start_with(3, move |launch| {
        let launch = launch.agent(&provider, &toml, &[]).flags(["--checkpoint-bytes=262144", "--tails-bytes=2000000"]);
        let launch = launch.env("FASCICLE_ERASE_EVERY", "20s").env("FASCICLE_SCAN_EVERY", "10s");
        // The test disk holds descriptors of its own.
        if launched.replace(launched.get() + 1) == ELDER { launch } else { launch.on_test_disk() }
    })
    .await
}

/// Inflicts one fault for a while, and waits until the cluster is whole again.
async fn disturb(cluster: &mut Cluster, fault: Fault, random: &mut Rng, tally: &Tally) -> String {
    let mut victims: Vec<_> = (0..3).filter(|node| *node != ELDER || !fault.ends_the_process()).collect();
    random.shuffle(&mut victims);
    // One that runs agents has the most to lose.
    let status = cluster.protected().await;
    victims.sort_by_key(|victim| status.nodes[*victim].leads == 0);
    // Now and then the power fails for a majority.
    victims.truncate(if fault == Fault::PowerLoss && random.u8(..3) == 0 { 2 } else { 1 });

    assert!(cluster.nodes.iter_mut().all(|node| node.is_running()), "a node exited by itself");
    for victim in &victims {
        cluster.inflict(fault, *victim).await;
    }
    // From less than an election to more than the ten seconds after which a frozen owner's commands are killed.
    let longest_ms = if random.u8(..10) == 0 { 13_000 } else { 3000 };
    sleep(Duration::from_millis(random.u64(100..longest_ms))).await;
    for victim in &victims {
        cluster.mend(fault, *victim).await;
    }
    cluster.protected().await;
    tally.add("faults that struck an owner", victims.iter().any(|victim| status.nodes[*victim].leads > 0).into());
    tally.add(&format!("faults: {fault:?} of {}", victims.len()), 1);
    format!("{fault:?} {:?}", victims.iter().map(|victim| victim + 1).collect::<Vec<_>>())
}
