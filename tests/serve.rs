//! Starting, configuring, watching and stopping a node.

use std::os::unix::fs::PermissionsExt;

use fascicle::Settings;
use fascicle::actors::Definition;
use fascicle::engine::{Scripted, scripted};
use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn the_folder_is_private_and_a_second_node_on_it_is_refused() {
    let node = Node::start().await;
    let mode = |name| node.data().join(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(""), mode("client.json")], [0o700, 0o600]);

    let published = || ["client.json", "ports.json"].map(|name| std::fs::read(node.data().join(name)).unwrap());
    let before = published();
    run(node.launch.command()).await.failed("in use");
    assert_eq!(published(), before);
    node.thread(json!({})).await;
}

#[tokio::test]
async fn sigterm_ends_streams_exits_cleanly_and_the_run_goes_on_at_the_next_start() {
    let provider = Provider::start([Reply::new().text("partial").hang()]).await;
    let mut node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let invocation = node.send(&thread, "go").await;
    node.wait_for(&thread, "axon:agent:message:delta").await;
    let stream = node.stream(&thread, "").await;

    assert!(node.stop().await.success());
    assert!(stream.rest().await.iter().all(|event| event.id.is_some()));
    assert!(node.output().contains("ask demo hello --data"));
    node.restart().await;
    assert_sound(&node.ended(&thread, &invocation, "pathway:complete").await);
}

#[tokio::test]
async fn port_zero_takes_the_same_port_again_unless_it_has_gone() {
    // An address of its own, so that no other test's socket can take the port in between.
    let mut node = Node::launch().flags(["--listen", "127.0.7.1:0"]).start().await;
    let (first, ports) = (node.access(), std::fs::read(node.data().join("ports.json")).unwrap());
    assert_eq!(first.http, format!("http://{}", first.quic[0]));
    node.restart().await;
    assert_eq!(std::fs::read(node.data().join("ports.json")).unwrap(), ports);

    node.kill();
    let _squatter = std::net::TcpListener::bind(&first.quic[0]).unwrap();
    run(Node::launch().flags(["--listen", &first.quic[0]]).command()).await.failed("is in use");
    node.restart().await;
    assert_ne!(node.url, first.http);
}

#[tokio::test]
async fn a_flag_wins_over_a_variable_and_that_over_the_file() {
    let launch = Node::launch();
    let file = "log_format = \"json\"\n[limits]\nthread_id_bytes = 64\nentry_bytes = 1000\nrequest_bytes = 2000\n";
    write_files(launch.root(), &[("node.toml", file)]);
    let config = launch.root().join("node.toml");
    let launch = launch.env("FASCICLE_CONFIG", config).env("FASCICLE_ENTRY_BYTES", "1100");
    let mut node = launch.env("FASCICLE_REQUEST_BYTES", "2100").flags(["--request-bytes", "2200"]).start().await;
    let create = |id: usize, context: usize| json!({"id": "x".repeat(id), "context": {"c": "x".repeat(context)}});
    for (wish, limit) in [(create(65, 0), "64 bytes"), (create(1, 1500), "1100 bytes"), (create(1, 3000), "2200 bytes")]
    {
        node.post("/v1/threads", wish).await.refused(413, limit);
    }
    node.stop().await;
    let lines: Vec<Value> = node.output().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "serving" && line["http"] == node.url), "{lines:?}");
}

#[tokio::test]
async fn wrong_settings_are_named_before_the_folder_is_touched() {
    for (flags, cause) in [
        (&["--listen", "nowhere"][..], "--listen"),
        (&["--shards", "0"], "--shards"),
        (&["--retain-idle", "0s"], "for ever"),
        (&["--cors-origin", "*"], "not an origin"),
        (&["--tls-cert", "/no/cert.pem"], "--tls-key"),
        (&["--tls-cert", "/no/cert.pem", "--tls-key", "/no/key.pem"], "/no/cert.pem"),
        (&["--agent", "/no/agent"], "/no/agent"),
        (&["--config", "/no/node.toml"], "/no/node.toml"),
    ] {
        let launch = Node::launch().flags(flags);
        run(launch.command()).await.failed(cause);
        assert!(!launch.data().exists());
    }
}

#[tokio::test]
async fn health_and_metrics_need_no_token_on_loopback() {
    let node = Node::start().await;
    let anyone = node.with_token("none");
    anyone.get("/healthz").await.ok();
    anyone.get("/readyz").await.ok();
    node.append(&node.thread(json!({})).await, 1).await;
    anyone.get("/v1/threads").await.refused(401, "token");
    for (name, value) in
        [("requests_total{status=\"200\"}", 2.0), ("requests_total{status=\"401\"}", 1.0), ("entries_total", 2.0)]
    {
        assert_eq!(anyone.metric(name).await, value, "{name}");
    }
    assert!(anyone.metric("request_seconds{quantile=\"0.99\"}").await > 0.0);
    assert!(anyone.metric("commit_seconds{quantile=\"0.5\"}").await > 0.0);
}

#[tokio::test]
async fn retention_deletes_whole_threads_and_spares_those_at_work() {
    let provider = Provider::start([Reply::new().hang()]).await;
    let mut node = Node::launch().agent(&provider, "", &[]).flags(["--retain-closed", "1s"]).start().await;
    let (working, idle) = (node.thread(json!({"agent": "helper"})).await, node.thread(json!({})).await);
    node.send(&working, "go").await;
    let closed = node.thread(json!({})).await;
    node.control(&closed, "close").await.ok();
    let status = async |node: &Node, thread: &str| node.get(&format!("/v1/threads/{thread}")).await.status;
    until("the closed thread to go", async || (status(&node, &closed).await == 410).then_some(())).await;
    assert_eq!(status(&node, &idle).await, 200);

    node.control(&working, "hold").await.ok();
    node.send(&working, "waits").await;
    node.launch.flags.extend(["--retain-idle".into(), "1s".into()]);
    node.restart().await;
    node.wait_for(&working, "pathway:complete").await;
    let younger = node.thread(json!({})).await;
    until("the idle thread to go", async || (status(&node, &younger).await == 410).then_some(())).await;
    assert_eq!([status(&node, &idle).await, status(&node, &working).await], [410, 200]);
}

#[tokio::test]
async fn an_embedded_node_gives_up_its_folder_at_shutdown_and_goes_on_from_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut answers = Vec::new();
    for _ in 0..2 {
        let agent = Definition::new("own", Scripted::new([scripted::says("Hello.")]));
        let node = fascicle::Node::start_with(Settings::local(folder.path()), [agent]).await.unwrap();
        let http = Http::new(node.http_url(), &node.access().unwrap().token);
        let thread = http.thread(json!({"agent": "own", "name": "main"})).await;
        let (_open, log) = (http.stream(&thread, "").await, http.ask(&thread, "hi").await);
        answers.push(payloads(&log, "axon:agent:message").len());
        within("the shutdown", node.shutdown()).await;
    }
    assert_eq!(answers, [1, 2]);
}
