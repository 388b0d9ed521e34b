use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::rig::{Cluster, Node, Provider, Ran, answer, custom, cut_in_half, fascicle, flip_a_bit, run, says};

pub async fn back_up(node: &Node) -> PathBuf {
    let file = node.launch.root().join("backup");
    let ran = node.cli(&["backup", file.to_str().unwrap()]).await;
    assert!(ran.status.success() && ran.stderr.contains("holds secrets"), "{ran:?}");
    file
}

async fn restore(file: &Path, dir: &Path) -> Ran {
    let mut command = fascicle();
    command.arg("restore").arg(file).arg("--data").arg(dir);
    run(command).await
}

pub async fn restored(file: &Path) -> Node {
    let launch = Node::launch();
    restore(file, &launch.data()).await.ok();
    launch.env(Provider::KEY_ENV, Provider::KEY).start().await
}

#[tokio::test]
async fn a_restored_node_has_the_threads_agents_tokens_and_keys() {
    let provider = Provider::start([says(["before"]), says(["after"])]).await;
    let mut node = Node::with_agent(&provider).await;
    let (talk, plain) = (node.thread(json!({"agent": "helper"})).await, node.thread(json!({})).await);
    let (log, path) = (node.ask(&talk, "hello").await, format!("/v1/threads/{plain}/entries"));
    node.with_key("once").post(&path, json!([custom("x".repeat(5 << 20))])).await.ok();
    let (_, reader) = node.issue(json!({"scopes": ["read"]})).await;
    reader.post("/v1/backups", json!({})).await.refused(403, "admin");
    node.thread(json!({"id": "deleted"})).await;
    node.delete("/v1/threads/deleted").await.ok();
    let file = back_up(&node).await;
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    node.kill();

    let copy = restored(&file).await;
    assert_eq!(copy.with_token(&reader.token).entries(&talk).await, log);
    assert_eq!(copy.with_key("once").post(&path, json!([custom("x".repeat(5 << 20))])).await.ok(), json!({"seq": 2}));
    assert_eq!(copy.get("/v1/threads/deleted").await.status, 410);
    assert_eq!(answer(&copy.ask(&talk, "again").await), "after");
}

#[tokio::test]
async fn the_last_node_of_three_gives_a_backup_without_a_quorum() {
    let mut cluster = Cluster::start(3).await;
    cluster.protected().await;
    let thread = cluster.nodes[0].plain_thread().await;
    let survivor = (cluster.owner(&thread).await + 1) % 3;
    let mut live = cluster.nodes[survivor].client().await.subscribe(&thread, Default::default()).await.unwrap();
    cluster.nodes[survivor].patiently(&format!("/v1/threads/{thread}/entries"), json!([custom("kept")])).await;
    while live.next().await.unwrap().unwrap().time.seq < 2 {}
    let log = cluster.nodes[survivor].entries(&thread).await;
    (0..3).filter(|index| *index != survivor).for_each(|index| cluster.nodes[index].kill());

    let (node, file) = (&cluster.nodes[survivor], cluster.nodes[survivor].launch.root().join("backup"));
    node.cli(&["backup", file.to_str().unwrap(), "--this-node"]).await.ok();
    let copy = restored(&file).await;
    assert_eq!(copy.entries(&thread).await, log);
    copy.append(&thread, "and goes on").await;
}

#[tokio::test]
async fn a_restore_takes_only_a_whole_backup_and_an_empty_folder() {
    let node = Node::start().await;
    node.append(&node.thread(json!({})).await, "x".repeat(100_000)).await;
    let (file, dir) = (back_up(&node).await, node.launch.root().join("copy"));
    restore(&file, &node.data()).await.failed("in use");
    restore(&file, node.launch.root()).await.failed("restore into an empty folder");

    let whole = fs::read(&file).unwrap();
    let harms: [(fn(&Path), _); 4] = [
        (flip_a_bit, "fails its checksum"),
        (cut_in_half, "is cut short"),
        (|file| fs::write(file, "{}").unwrap(), "not a file that `fascicle backup` wrote"),
        (|file| fs::write(file, "fascicle backup 2\n").unwrap(), "newer than this release's"),
    ];
    for (harm, cause) in harms {
        fs::write(&file, &whole).unwrap();
        harm(&file);
        restore(&file, &dir).await.failed(cause);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
    }
}
