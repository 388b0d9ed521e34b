//! `fascicle loadtest`, at sizes that test the harness and measure nothing.

use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::rig::{Node, fascicle, files_under, run, until, within};

fn loadtest(scratch: &Path, arguments: &str) -> Command {
    let mut command = fascicle();
    command.args(["loadtest", "--scratch"]).arg(scratch).args(arguments.split(' '));
    command
}

/// Runs a test to its end, and checks that it left nothing behind.
async fn outcome(arguments: &str) -> Value {
    let scratch = tempfile::tempdir().unwrap();
    let json = run(loadtest(scratch.path(), &format!("--seconds 0.5 --json {arguments}"))).await.ok();
    assert_eq!(leftovers(scratch.path()), 0);
    serde_json::from_str(&json).unwrap()
}

/// Entries of the folder, and processes whose command line names it.
fn leftovers(scratch: &Path) -> usize {
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let lines = processes.filter_map(|process| std::fs::read_to_string(process.path().join("cmdline")).ok());
    lines.filter(|line| line.contains(scratch.to_str().unwrap())).count() + scratch.read_dir().unwrap().count()
}

fn verified(outcome: &Value) -> u64 {
    outcome["verified"].as_u64().unwrap()
}

fn figure(outcome: &Value, name: &str) -> f64 {
    let figure = outcome["figures"].as_array().unwrap().iter().find(|figure| figure["name"] == name);
    figure.and_then(|figure| figure["value"].as_f64()).unwrap_or_else(|| panic!("no {name} in {outcome}"))
}

#[tokio::test]
async fn burst_gives_every_connection_every_token() {
    let outcome = outcome("burst --connections 7 --in-flight 64").await;
    assert!(verified(&outcome) >= 7 * 64 && verified(&outcome).is_multiple_of(7), "{outcome}");
}

#[tokio::test]
async fn audience_gives_every_connection_every_token() {
    let outcome = outcome("audience --connections 7").await;
    assert!(verified(&outcome) > 0 && verified(&outcome).is_multiple_of(7), "{outcome}");
    assert!(outcome["latency"]["p50Ms"].as_f64() <= outcome["latency"]["maxMs"].as_f64());
}

#[tokio::test]
async fn fleet_loses_nothing_when_its_one_node_is_killed() {
    let outcome = outcome("fleet --threads 10 --connections 3 --rate 10 --kills 1").await;
    assert!(verified(&outcome) > 0 && figure(&outcome, "writes resumed, median") > 0.0, "{outcome}");
}

#[tokio::test]
async fn fleet_loses_nothing_when_a_leader_is_killed() {
    let outcome = outcome("fleet --threads 12 --connections 3 --rate 5 --nodes 3 --kills 1 -- --shards 3").await;
    assert!(verified(&outcome) > 0 && figure(&outcome, "writes resumed, median") > 0.0, "{outcome}");
}

#[tokio::test]
async fn ingest_reads_back_whole_appends() {
    let outcome = outcome("ingest --threads 10 --connections 3 --in-flight 21 --batch 7").await;
    assert!(verified(&outcome) >= 3 * 21 && verified(&outcome).is_multiple_of(7), "{outcome}");
}

#[tokio::test]
async fn replicated_reads_back_what_three_nodes_acknowledged() {
    let outcome = outcome("replicated --threads 12 --connections 3 --in-flight 4 -- --shards 3").await;
    assert!(verified(&outcome) >= 3 * 4, "{outcome}");
}

#[tokio::test]
async fn replay_reads_the_stored_thread() {
    let outcome = outcome("replay --connections 3 --entries 1234").await;
    assert!((1..=3 * 1234).contains(&verified(&outcome)) && figure(&outcome, "read") > 0.0, "{outcome}");
}

#[tokio::test]
async fn idle_connections_are_alive_and_stored_threads_outlast_a_kill() {
    let outcome = outcome("idle --connections 9 --threads 30").await;
    assert_eq!(verified(&outcome), 9);
    assert!(figure(&outcome, "memory with the stored threads") > 0.0);
}

#[tokio::test]
async fn agents_stream_what_their_provider_sends() {
    let outcome = outcome("agents --threads 5").await;
    assert!(verified(&outcome) > 0 && figure(&outcome, "time added to a turn, median") > 0.0, "{outcome}");
}

#[tokio::test]
async fn a_named_node_keeps_its_own_threads_and_none_of_the_tests() {
    let (node, scratch) = (Node::start().await, tempfile::tempdir().unwrap());
    let client = node.client().await;
    let own = client.create_thread(&Default::default()).await.unwrap();
    let report = scratch.path().join("report.html");
    let mut command = loadtest(scratch.path(), "fleet --threads 4 --seconds 0.5 --data");
    command.arg(node.data()).arg("--html").arg(&report);

    assert!(run(command).await.ok().contains("none missing, repeated or wrong"));
    let threads = client.threads(None, 100).await.unwrap().threads;
    assert_eq!(threads.into_iter().map(|thread| thread.id).collect::<Vec<_>>(), [own]);
    let report = std::fs::read_to_string(report).unwrap();
    assert!(report.contains("Latency by percentile") && !report.contains("src="), "{report}");
}

#[tokio::test]
async fn a_harness_that_is_interrupted_or_killed_leaves_no_node_and_no_folder() {
    for signal in [Signal::INT, Signal::KILL] {
        let scratch = tempfile::tempdir().unwrap();
        let mut command =
            tokio::process::Command::from(loadtest(scratch.path(), "audience --connections 1 --seconds 600"));
        let mut harness = command.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        until("the node", async || files_under(scratch.path()).into_iter().find(|file| file.ends_with("client.json")))
            .await;

        kill_process(Pid::from_raw(harness.id().unwrap() as i32).unwrap(), signal).unwrap();
        assert!(!within("the harness", harness.wait()).await.unwrap().success());
        until("the clean-up", async || (leftovers(scratch.path()) == 0).then_some(())).await;
    }
}

#[tokio::test]
async fn an_option_that_would_do_nothing_is_refused() {
    let scratch = tempfile::tempdir().unwrap();
    for (arguments, cause) in [
        ("burst --rate 5", "burst has no use for --rate"),
        ("audience --threads 2", "audience has one thread"),
        ("replay --kills 1", "replay has no use for --kills"),
        ("ingest --batch 65", "--batch is larger than --in-flight"),
        ("ingest --find-limit", "only fleet and audience"),
        ("fleet --seconds 0", "from 0.1 to 86400"),
        ("fleet -- --no-such-flag", "--no-such-flag"),
    ] {
        run(loadtest(scratch.path(), arguments)).await.failed(cause);
    }
    assert_eq!(leftovers(scratch.path()), 0);
}
