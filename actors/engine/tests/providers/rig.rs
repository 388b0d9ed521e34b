//! A provider on loopback. Each piece of a reply is one HTTP chunk, so the client meets exactly those splits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use fascicle_engine::{Answer, Engine, EngineConfig, EngineError, Message, Provider, Request, build};
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

pub const KEY: &str = "sk-test-0123456789";

/// The same answer in each protocol: thinking, text, two calls, and usage that is mostly cached.
pub const SAMPLES: [(Provider, &str); 3] = [
    (Provider::OpenAi, include_str!("streams/chat.sse")),
    (Provider::Anthropic, include_str!("streams/anthropic.sse")),
    (Provider::OpenAiResponses, include_str!("streams/responses.sse")),
];

/// The whole events of `sample` before the first that holds `marker`.
pub fn before<'a>(sample: &'a str, marker: &str) -> &'a str {
    let found = sample.find(marker).unwrap();
    &sample[..sample[..found].rfind("\n\n").unwrap() + 2]
}

pub fn sse(events: impl IntoIterator<Item = Value>) -> String {
    events.into_iter().map(|event| format!("data: {event}\n\n")).collect()
}

#[derive(Clone, Default)]
pub struct Reply {
    pub status: Option<u16>,
    pub headers: String,
    pub pieces: Vec<Vec<u8>>,
    pub pause: Duration,
    pub end: End,
}

#[derive(Clone, Default)]
pub enum End {
    #[default]
    Clean,
    /// Closes the socket inside the body.
    Break,
    /// Sends this until the client goes.
    Repeat(String),
    /// Never answers at all.
    Mute,
}

impl Reply {
    pub fn of(body: impl AsRef<[u8]>) -> Self {
        Self { pieces: vec![body.as_ref().to_vec()], ..Self::default() }
    }

    pub fn split(body: &str, every: usize) -> Self {
        Self { pieces: body.as_bytes().chunks(every).map(Vec::from).collect(), ..Self::default() }
    }

    pub fn status(status: u16, body: impl ToString) -> Self {
        Self { status: Some(status), ..Self::of(body.to_string()) }
    }

    pub fn then(self, end: End) -> Self {
        Self { end, ..self }
    }
}

#[derive(Clone)]
pub struct Seen {
    /// In lower case.
    pub head: String,
    pub body: Value,
}

#[derive(Default)]
struct State {
    replies: Mutex<VecDeque<Reply>>,
    seen: Mutex<Vec<Seen>>,
    client_left: Notify,
}

pub struct Server {
    pub url: String,
    state: Arc<State>,
}

impl Server {
    pub async fn start(replies: impl IntoIterator<Item = Reply>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(State { replies: Mutex::new(replies.into_iter().collect()), ..State::default() });
        let shared = state.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let state = shared.clone();
                tokio::spawn(async move {
                    if serve(BufReader::new(socket), &state).await.is_err() {
                        state.client_left.notify_one();
                    }
                });
            }
        });
        Self { url, state }
    }

    pub fn config(&self, provider: Provider) -> EngineConfig {
        EngineConfig { base_url: Some(format!("{}/v1", self.url)), ..EngineConfig::new(provider, "m") }
    }

    pub fn engine(&self, provider: Provider) -> Arc<dyn Engine> {
        engine(&self.config(provider))
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.seen.lock().clone()
    }

    pub async fn client_left(&self) {
        tokio::time::timeout(Duration::from_secs(60), self.state.client_left.notified()).await.unwrap();
    }
}

async fn serve(mut socket: BufReader<TcpStream>, state: &State) -> std::io::Result<()> {
    let mut head = String::new();
    while socket.read_line(&mut head).await? > 2 {}
    let head = head.to_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    socket.read_exact(&mut body).await?;
    state.seen.lock().push(Seen { head, body: serde_json::from_slice(&body).unwrap() });
    let reply = state.replies.lock().pop_front().expect("a request too many");
    if let End::Mute = reply.end {
        return socket.read_u8().await.map(drop);
    }
    // Each test has a runtime of its own, which a pooled connection would outlive.
    let (status, headers) = (reply.status.unwrap_or(200), reply.headers);
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ntransfer-encoding: chunked\r\n{headers}\r\n");
    socket.write_all(head.as_bytes()).await?;
    let chunk = |piece: &[u8]| [format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat();
    for piece in reply.pieces.iter().filter(|piece| !piece.is_empty()) {
        socket.write_all(&chunk(piece)).await?;
        if !reply.pause.is_zero() {
            tokio::time::sleep(reply.pause).await;
        }
    }
    match reply.end {
        End::Clean => socket.write_all(&chunk(b"")).await,
        End::Break | End::Mute => Ok(()),
        End::Repeat(text) => loop {
            socket.write_all(&chunk(text.as_bytes())).await?;
            tokio::time::sleep(Duration::from_millis(5)).await;
        },
    }
}

pub fn engine(config: &EngineConfig) -> Arc<dyn Engine> {
    build(config, Some(KEY.into())).unwrap()
}

pub fn hello() -> Request {
    Request::new([Message::user("Hello")])
}

/// All of an attempt, which must have exactly one ending, and that last.
pub async fn run(engine: &dyn Engine, request: Request) -> (Answer, Option<EngineError>) {
    let all = tokio::time::timeout(Duration::from_secs(120), engine.stream(request).collect::<Vec<_>>());
    let (mut answer, mut error) = (Answer::default(), None);
    for item in all.await.unwrap() {
        assert!(answer.stop_reason.is_none() && error.is_none(), "{item:?} after the end");
        match item {
            Ok(event) => answer.push(&event),
            Err(failed) => error = Some(failed),
        }
    }
    assert!(answer.stop_reason.is_some() || error.is_some(), "no ending");
    (answer, error)
}

pub async fn answer(provider: Provider, reply: Reply) -> Answer {
    let (answer, error) = run(&*Server::start([reply]).await.engine(provider), hello()).await;
    assert_eq!(error, None, "{provider:?}");
    answer
}

pub async fn failure(provider: Provider, reply: Reply) -> (Answer, EngineError) {
    let (answer, error) = run(&*Server::start([reply]).await.engine(provider), hello()).await;
    assert_eq!(answer.message.calls, [], "{provider:?}");
    (answer, error.unwrap_or_else(|| panic!("{provider:?} did not fail")))
}

/// The JSON that `request` becomes.
pub async fn sent(provider: Provider, request: Request, change: impl FnOnce(&mut EngineConfig)) -> Value {
    let server = Server::start([Reply::default()]).await;
    let mut config = server.config(provider);
    change(&mut config);
    run(&*engine(&config), request).await;
    server.seen().remove(0).body
}
