//! HTTP's transports, and the bounds on idle, slow and unknown connections.

use std::pin::pin;
use std::time::Duration;

use fascicle_quic::{Pump, Session, Turn};
use fascicle_wire::frame::{Head, Hello};
use reqwest::{Certificate, Version};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::rig::*;

async fn connect(node: &Node, sent: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&node.access().quic[0]).await.unwrap();
    socket.write_all(sent.as_bytes()).await.unwrap();
    socket
}

/// All that the node says before it closes the connection.
async fn until_closed(mut socket: TcpStream) -> String {
    let mut said = Vec::new();
    within("the node to close a connection", socket.read_to_end(&mut said)).await.ok();
    String::from_utf8_lossy(&said).into()
}

fn head(node: &Node, route: &str, length: usize) -> String {
    format!(
        "{route} HTTP/1.1\r\nhost: node\r\nauthorization: Bearer {}\r\ncontent-length: {length}\r\n\r\n",
        node.token
    )
}

fn trusting(pem: &[u8]) -> reqwest::Client {
    std::sync::Arc::unwrap_or_clone(fascicle_quic::pinned::provider()).install_default().ok();
    reqwest::Client::builder().no_proxy().tls_certs_only([Certificate::from_pem(pem).unwrap()]).build().unwrap()
}

#[tokio::test]
async fn silent_slow_and_tokenless_connections_are_closed() {
    let node = Node::launch().flags(["--stall-s", "2", "--idle-s", "1"]).start().await;
    let sent = [
        ("", ""),
        ("GET /v1/thre", ""),
        ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", ""),
        ("GET /healthz HTTP/1.1\r\nhost: node\r\n\r\n", "200 OK"),
        (&head(&node, "GET /v1/threads", 0), "200 OK"),
        (&(head(&node, "POST /v1/threads", 100) + "{"), "the body stalled"),
    ];
    let mut sockets = Vec::new();
    for (text, _) in sent {
        sockets.push(connect(&node, text).await);
    }
    for (socket, (_, expected)) in sockets.into_iter().zip(sent) {
        let said = until_closed(socket).await;
        assert!(said.contains(expected), "{said}");
    }
}

#[tokio::test]
async fn past_the_limit_on_connections_the_answer_is_busy_until_one_leaves() {
    let node = Node::launch().flags(["--http-connections", "2"]).start().await;
    let thread = node.client().await.create_thread(&Default::default()).await.unwrap();
    let (first, _second) = (node.stream(&thread, "").await, node.stream(&thread, "").await);
    let busy = node.get("/v1/threads").await;
    busy.refused(503, "2 HTTP connections");
    assert_eq!(busy.headers["retry-after"], "1");
    drop(first);
    until("room", async || (node.get("/v1/threads").await.status == 200).then_some(())).await;
}

#[tokio::test]
async fn past_the_memory_for_bodies_the_answer_is_busy_until_it_is_free() {
    let node =
        Node::launch().flags(["--request-bytes", "4000", "--bodies-bytes", "5000", "--stall-s", "600"]).start().await;
    let unfinished = connect(&node, &(head(&node, "POST /v1/threads", 4000) + &" ".repeat(3000))).await;
    let holds = async |bytes| (node.metric("request_body_bytes").await == bytes).then_some(());
    until("the body to arrive", async || holds(3000.0).await).await;
    let padded = |bytes: usize| Answer::of(node.request("POST", "/v1/threads").body(" ".repeat(bytes)));
    padded(2000).await.ok();
    padded(2001).await.refused(503, "busy");
    drop(unfinished);
    until("the body to go", async || holds(0.0).await).await;
    padded(4000).await.ok();
}

#[tokio::test]
async fn beyond_loopback_http_is_tls_under_the_clusters_authority() {
    let node = Node::launch().flags(["--listen", "0.0.0.0:0", "--advertise", "127.0.0.1"]).start().await;
    assert!(node.url.starts_with("https://127.0.0.1:"), "{}", node.url);
    let client = trusting(&std::fs::read(node.data().join("ca.pem")).unwrap());
    let response = client.get(format!("{}/v1/threads", node.url)).bearer_auth(&node.token).send().await.unwrap();
    assert_eq!((response.status().as_u16(), response.version()), (200, Version::HTTP_2));

    assert!(!until_closed(connect(&node, &head(&node, "GET /v1/threads", 0)).await).await.contains("threads"));
    node.with_token("none").get("/metrics").await.refused(401, "token");
    node.get("/metrics").await.ok();
}

#[tokio::test]
async fn your_own_certificate_is_served_and_a_renewed_one_is_taken_up() {
    let launch = Node::launch();
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| launch.root().join(name));
    let renew = || {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        std::fs::write(&cert, made.cert.pem()).unwrap();
        std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        trusting(made.cert.pem().as_bytes())
    };
    let first = renew();
    let node = launch.env("FASCICLE_TLS_CERT", &cert).env("FASCICLE_TLS_KEY", &key).start().await;
    Answer::of(first.get(format!("{}/healthz", node.url))).await.ok();
    Answer::of(renew().get(format!("{}/healthz", node.url))).await.ok();
    node.cli(&["threads"]).await.ok();
}

#[tokio::test]
async fn one_http2_connection_carries_many_streams() {
    let node = Node::launch().flags(["--http-connections", "1"]).start().await;
    let thread = node.client().await.create_thread(&Default::default()).await.unwrap();
    let http = node.over_http2();
    let mut streams = Vec::new();
    for _ in 0..20 {
        streams.push(http.stream(&thread, "after=1").await);
    }
    http.append(&thread, "to all").await;
    for mut stream in streams {
        assert_eq!(stream.entry().await["payload"]["data"], json!("to all"));
    }
}

#[tokio::test]
async fn past_4096_connections_without_a_token_the_next_waits_and_known_ones_go_on() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let node = Node::launch().flags(["--stall-s", "600", "--idle-s", "600"]).start().await;
    let (known, newcomer) = (node.over_http2(), || Http::new(&node.url, &node.token));
    known.get("/v1/threads").await.ok();
    let mut strangers = Vec::new();
    for _ in 0..4095 {
        strangers.push(connect(&node, "").await);
    }
    newcomer().get("/v1/threads").await.ok();
    strangers.push(connect(&node, "").await);
    let mut waiting = pin!(Answer::of(newcomer().request("GET", "/v1/threads")));
    assert!(tokio::time::timeout(Duration::from_millis(500), &mut waiting).await.is_err());
    known.get("/v1/threads").await.ok();
    strangers.pop();
    waiting.await.ok();
}

/// A QUIC client that sends these bytes and nothing more, and keeps its connection alive.
struct Stranger(Vec<u8>, UnboundedSender<fascicle_wire::Fault>);

impl Session for Stranger {
    fn turn(&mut self, turn: Turn<'_>) -> Result<(), fascicle_wire::Fault> {
        if turn.room > 0 {
            turn.output.append(&mut self.0);
        }
        Ok(())
    }

    fn patience(&self) -> Option<Duration> {
        Some(PATIENCE)
    }

    fn closed(&mut self, reason: fascicle_wire::Fault) {
        self.1.send(reason).ok();
    }
}

#[tokio::test]
async fn a_quic_connection_that_shows_no_token_is_closed() {
    let node = Node::start().await;
    let socket = fascicle_quic::bind("127.0.0.1:0".parse().unwrap(), 1).unwrap().remove(0);
    let (pump, task) = Pump::new(socket, None).unwrap();
    tokio::spawn(task);
    let config = fascicle_quic::settings::client(fascicle_quic::pinned::fingerprint_in_token(&node.token).unwrap());
    let hello = |token: String| {
        let mut frame = Vec::new();
        Hello { token, producer: 1 }.write(&mut frame, &[]);
        frame
    };
    let cases = [
        (Vec::new(), "no Hello"),
        (hello(node.token.clone())[..20].to_vec(), "no Hello"),
        (hello("x".repeat(9000)), "8192"),
        (hello("wrong".into()), "token"),
    ];
    let endings = cases.map(|(sent, cause)| {
        let (sender, ending) = unbounded_channel();
        pump.connect(config.clone(), node.access().quic[0].parse().unwrap(), Stranger(sent, sender));
        (ending, cause)
    });
    for (mut ending, cause) in endings {
        let reason = within("the node to close a connection", ending.recv()).await.unwrap();
        assert!(reason.message.contains(cause), "expected {cause:?}: {reason}");
    }
}
