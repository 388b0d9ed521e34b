//! Capsules when their thread changes its owner.

use rustix::process::Signal;
use serde_json::json;

use super::*;

const POLICY: &str = "[policy]\nproc = { allow = [\"*\"], escalate = [\"tee *\"] }\n";

/// Three nodes, a thread, and the index of its owner.
async fn three_nodes(provider: &Provider) -> (Cluster, String, usize) {
    let cluster = Cluster::start(3).await;
    let folder = tempfile::tempdir().unwrap();
    let key = format!("{}={}\n", Provider::KEY_ENV, Provider::KEY);
    write_files(folder.path(), &[("agent.toml", &(provider.agent_toml("helper") + POLICY)), (".env", &key)]);
    cluster.nodes[0].cli(&["deploy", folder.path().to_str().unwrap()]).await.ok();
    let thread = cluster.nodes[0].patiently("/v1/threads", json!({"agent": "helper"})).await;
    let thread = thread["id"].as_str().unwrap().to_owned();
    let owner = cluster.owner(&thread).await;
    (cluster, thread, owner)
}

async fn begin(node: &Node, thread: &str, line: &str) -> Value {
    node.patiently(&format!("/v1/threads/{thread}/messages"), json!({"content": order("shell", line)})).await
}

/// The log once the invocation has completed. Pages may be refused while leaders move.
async fn finish(node: &Node, thread: &str, accepted: &Value) -> Vec<Value> {
    let is_its_end =
        |entry: &Value| kind(entry) == "pathway:complete" && entry["invocationId"] == accepted["invocationId"];
    let page = async || {
        node.get(&format!("/v1/threads/{thread}/entries?limit=1000")).await.body["entries"].as_array().cloned()
    };
    until("the invocation to complete", async || page().await.filter(|log| log.iter().any(is_its_end))).await
}

async fn sh(node: &Node, thread: &str, line: &str) -> String {
    result(&finish(node, thread, &begin(node, thread, line).await).await)
}

fn folder(node: &Node, thread: &str) -> PathBuf {
    node.data().join("workspaces").join(thread)
}

#[tokio::test]
async fn draining_a_node_strands_no_files() {
    let provider = obedient_model().await;
    let (mut cluster, thread, owner) = three_nodes(&provider).await;
    let other = (owner + 1) % 3;
    let make = "mkdir -p a/empty; seq 300000 > a/é; ln -s a/é link; echo 'echo ran' > ~/s; chmod +x ~/s; mkfifo pipe";
    let look = "(cd && ./s); cksum < link; ls a";
    let before = sh(&cluster.nodes[other], &thread, &format!("{make}; {look}")).await;
    assert!(before.starts_with("ran\n") && before.ends_with("empty\né\n"), "{before}");
    cluster.nodes[other].cli(&["cluster", "drain", &(owner + 1).to_string()]).await.ok();
    cluster.nodes[owner].kill();
    assert!(!folder(&cluster.nodes[owner], &thread).exists());
    let after = sh(&cluster.nodes[other], &thread, look).await;
    assert!(after.starts_with("[The capsule was stopped") && after.ends_with(&before), "{after}");
}

#[tokio::test]
async fn after_a_failover_an_escalation_still_waits_and_the_model_hears_of_its_lost_files() {
    let provider = obedient_model().await;
    let (mut cluster, thread, owner) = three_nodes(&provider).await;
    let other = (owner + 1) % 3;
    sh(&cluster.nodes[other], &thread, "touch old").await;
    let accepted = begin(&cluster.nodes[other], &thread, "tee too-early").await;
    let pending = async |node: &Node| {
        Some(node.get("/v1/escalations").await.body["escalations"][0]["escalationId"].as_str()?.to_owned())
    };
    let id = until("an escalation", async || pending(&cluster.nodes[other]).await).await;
    cluster.nodes[owner].kill();
    assert_eq!(until("the same escalation", async || pending(&cluster.nodes[other]).await).await, id);
    cluster.nodes[other].patiently(&format!("/v1/escalations/{id}"), json!({"allow": true})).await;
    let log = finish(&cluster.nodes[other], &thread, &accepted).await;
    assert!(result(&log).starts_with("This command was not run"), "{}", result(&log));
    let error = payloads(&log, "workspace:moved").pop().unwrap()["error"].as_str().unwrap();
    assert!(error.matches(&format!("node {}", owner + 1)).count() <= 1, "{error}");
    sh(&cluster.nodes[other], &thread, "touch new").await;

    cluster.restart(owner).await;
    let is_kept = |file: &PathBuf| file.ends_with("old") && file.to_string_lossy().contains(".kept-");
    let workspaces = cluster.nodes[owner].data().join("workspaces");
    until("the old copy to be set aside", async || files_under(&workspaces).into_iter().find(is_kept)).await;
    cluster.settled().await;
    assert_eq!(sh(&cluster.nodes[other], &thread, "ls").await.rsplit("]\n").next(), Some("new\n"));
}

#[tokio::test]
async fn a_frozen_owners_commands_are_frozen_and_then_killed() {
    let provider = obedient_model().await;
    let (cluster, thread, owner) = three_nodes(&provider).await;
    let (other, workspace) = (&cluster.nodes[(owner + 1) % 3], folder(&cluster.nodes[owner], &thread));
    let accepted = begin(other, &thread, "touch started; exec sleep 600").await;
    until("the command to start", async || workspace.join("workspace/started").exists().then_some(())).await;
    cluster.nodes[owner].signal(Signal::STOP);
    until("it to be frozen", async || (processes_in(&workspace) == ['T']).then_some(())).await;
    assert_eq!(payloads(&finish(other, &thread, &accepted).await, "tool:result")[0]["status"], "unknown");
    until("it to be killed", async || processes_in(&workspace).is_empty().then_some(())).await;
}
