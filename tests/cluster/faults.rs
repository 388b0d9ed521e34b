//! One history through kills, freezes and partitions.

use std::time::{Duration, Instant};

use fascicle_wire::cluster::Status;
use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Cluster, Fault, History, custom, setting, until};

/// Each fault once, unless `FAULT_ROUNDS` asks for more. `FAULT_SEED` chooses their order and their victims.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_acknowledged_is_lost_through_any_fault() {
    use Fault::*;
    let mut faults = [Kill, Freeze, Isolate, Mute, CutOneLink, LossAndDelay, Stop];
    let mut random = fastrand::Rng::with_seed(setting("FAULT_SEED", 1));
    // Small checkpoints, so that a node that was away may need a snapshot.
    let mut cluster = Cluster::start_with(3, |launch| launch.env("FASCICLE_CHECKPOINT_BYTES", "262144")).await;
    let mut history = History::start(&cluster.nodes, 3).await;
    for round in 0..setting("FAULT_ROUNDS", faults.len() as u64) as usize {
        if round % faults.len() == 0 {
            random.shuffle(&mut faults);
        }
        let fault = faults[round % faults.len()];
        let victim = cluster.owner(random.choice(&history.threads).unwrap()).await;
        println!("round {round}: {fault:?} node {}", victim + 1);
        cluster.inflict(fault, victim).await;
        if matches!(fault, Freeze | Isolate | Mute | CutOneLink) {
            let noticed = |status: &Status| !status.protected;
            cluster.status("the fault to be noticed", noticed).await;
        }
        history.advances().await;
        cluster.mend(fault, victim).await;
        cluster.protected().await;
    }
    cluster.settled().await;
    history.check(&cluster.nodes).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn killing_every_node_at_once_loses_nothing() {
    let mut cluster = Cluster::start(3).await;
    let mut history = History::start(&cluster.nodes, 3).await;
    history.advances().await;
    cluster.nodes.iter().for_each(|node| node.signal(Signal::KILL));
    for index in 0..3 {
        cluster.restart(index).await;
    }
    history.advances().await;
    history.check(&cluster.nodes).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_minority_refuses_writes_and_reads_and_says_why() {
    let cluster = Cluster::start(3).await;
    let thread = cluster.nodes[0].plain_thread().await;
    let path = format!("/v1/threads/{thread}/entries");
    let owner = cluster.owner(&thread).await;
    let (alone, majority) = (&cluster.nodes[owner], &cluster.nodes[(owner + 1) % 3]);
    cluster.network.isolate(owner);
    alone.post(&path, json!([custom("unsure")])).await.refused(503, "");
    majority.patiently(&path, json!([custom("kept")])).await;

    until("the refusal to name the cause", async || {
        let started = Instant::now();
        let answer = alone.post(&path, json!([custom("refused")])).await;
        assert_eq!(answer.status, 503);
        // Sooner than a request gives up waiting for an election.
        let is_prompt = started.elapsed() < Duration::from_secs(2);
        (answer.body["error"]["message"].as_str().unwrap().contains("reaches 1 of its 3") && is_prompt).then_some(())
    })
    .await;
    alone.get(&path).await.refused(503, "reaches 1 of its 3");
    assert_eq!(alone.get("/v1/cluster").await.ok()["protected"], false);

    cluster.network.heal();
    cluster.settled().await;
    let log = json!(alone.entries(&thread).await).to_string();
    assert!(log.contains("kept") && !log.contains("refused"), "{log}");
}
