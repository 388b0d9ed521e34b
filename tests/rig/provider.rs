//! A scripted provider of OpenAI's chat completions. Like a real one, it refuses a history that is not valid.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Response};
use axum::serve::ListenerExt;
use axum::{Json, Router, routing};
use futures_util::stream;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// Holds a reply part-way, until the test opens it.
#[derive(Clone, Default)]
pub struct Gate(CancellationToken);

impl Gate {
    pub fn open(&self) {
        self.0.cancel();
    }
}

#[derive(Clone)]
enum Step {
    Bytes(Bytes),
    Wait(Gate),
    Break,
}

/// The answer to one request, built step by step. Without [`finish`](Self::finish), it is a stream that was cut.
#[derive(Clone, Default)]
pub struct Reply {
    status: Option<u16>,
    steps: VecDeque<Step>,
}

/// A whole answer, with a delta for each piece. It reports 100 tokens in and 10 out.
pub fn says(pieces: impl IntoIterator<Item = impl AsRef<str>>) -> Reply {
    pieces.into_iter().fold(Reply::new(), |reply, piece| reply.text(piece.as_ref())).finish("stop")
}

/// A whole answer that calls these tools with these arguments.
pub fn calls<'a>(calls: impl IntoIterator<Item = (&'a str, Value)>) -> Reply {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let add = |reply: Reply, (index, (tool, arguments)): (usize, (&str, Value))| {
        let id = format!("call_{}", CALLS.fetch_add(1, Ordering::Relaxed));
        let function = json!({"name": tool, "arguments": arguments.to_string()});
        reply.delta(json!({"tool_calls": [{"index": index, "id": id, "type": "function", "function": function}]}))
    };
    calls.into_iter().enumerate().fold(Reply::new(), add).finish("tool_calls")
}

impl Reply {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn failure(status: u16, message: &str) -> Self {
        Self { status: Some(status), ..Self::new() }.raw(json!({"error": {"message": message}}).to_string())
    }

    pub fn raw(self, bytes: impl Into<Bytes>) -> Self {
        self.then(Step::Bytes(bytes.into()))
    }

    pub fn chunk(self, mut chunk: Value) -> Self {
        (chunk["id"], chunk["object"]) = ("chatcmpl-1".into(), "chat.completion.chunk".into());
        self.raw(format!("data: {chunk}\n\n"))
    }

    pub fn delta(self, delta: Value) -> Self {
        self.chunk(json!({"choices": [{"index": 0, "delta": delta}]}))
    }

    pub fn text(self, text: &str) -> Self {
        self.delta(json!({"content": text}))
    }

    pub fn thinking(self, text: &str) -> Self {
        self.delta(json!({"reasoning_content": text}))
    }

    pub fn finish(self, reason: &str) -> Self {
        self.chunk(json!({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}))
            .chunk(
                json!({"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}}),
            )
            .raw("data: [DONE]\n\n")
    }

    pub fn wait(self, gate: &Gate) -> Self {
        self.then(Step::Wait(gate.clone()))
    }

    /// Goes on with the steps of another reply.
    pub fn and(mut self, rest: Self) -> Self {
        self.steps.extend(rest.steps);
        self
    }

    /// Says nothing more, and stays open.
    pub fn hang(self) -> Self {
        self.wait(&Gate::default())
    }

    /// Drops the connection in mid-response.
    pub fn reset(self) -> Self {
        self.then(Step::Break)
    }

    /// Sends what it has so far in pieces of `size` bytes, whatever they cut through.
    pub fn split(mut self, size: usize) -> Self {
        let cut = |step| match step {
            Step::Bytes(bytes) => bytes.chunks(size).map(|piece| Step::Bytes(bytes.slice_ref(piece))).collect(),
            other => vec![other],
        };
        self.steps = self.steps.into_iter().flat_map(cut).collect();
        self
    }

    fn then(mut self, step: Step) -> Self {
        self.steps.push_back(step);
        self
    }
}

pub struct Provider {
    /// Such as `http://127.0.0.1:1234/v1`.
    pub url: String,
    shared: Arc<Mutex<Shared>>,
    _server: AbortOnDropHandle<io::Result<()>>,
}

type Script = dyn FnMut(&Value) -> Reply + Send;

struct Shared {
    script: Box<Script>,
    requests: Vec<Value>,
    keys: Vec<String>,
    refusals: Vec<String>,
    /// Each open response holds a clone.
    open: Arc<()>,
}

impl Provider {
    pub const KEY_ENV: &str = "TEST_PROVIDER_KEY";
    pub const KEY: &str = "key-for-the-provider";

    /// Gives these replies in turn, and then always "ok".
    pub async fn start(replies: impl IntoIterator<Item = Reply>) -> Self {
        let mut replies: VecDeque<_> = replies.into_iter().collect();
        Self::answering(move |_| replies.pop_front().unwrap_or_else(|| says(["ok"]))).await
    }

    /// Chooses each reply by its request, so that a repeated request can get the same one.
    pub async fn answering(script: impl FnMut(&Value) -> Reply + Send + 'static) -> Self {
        let (script, open) = (Box::new(script), Arc::new(()));
        let shared = Arc::new(Mutex::new(Shared { script, requests: vec![], keys: vec![], refusals: vec![], open }));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        let router = Router::new().route("/v1/chat/completions", routing::post(complete));
        let router = router.layer(DefaultBodyLimit::disable()).with_state(shared.clone());
        let server = axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), router);
        Self { url, shared, _server: AbortOnDropHandle::new(tokio::spawn(server.into_future())) }
    }

    /// An `agent.toml` that ends inside its `[engine]` table. One answer costs $0.00014.
    pub fn agent_toml(&self, name: &str) -> String {
        format!(
            "name = \"{name}\"\n[engine]\nprovider = \"openai\"\nmodel = \"scripted\"\nbase_url = \"{}\"\n\
             api_key_env = \"{}\"\nprice = {{ in = 1.0, out = 4.0, cached = 0.1 }}\n",
            self.url,
            Self::KEY_ENV
        )
    }

    /// The bodies of the requests so far.
    pub fn requests(&self) -> Vec<Value> {
        self.shared.lock().requests.clone()
    }

    /// Gives how many requests there were since the last call, and lets go of them.
    pub fn forget_requests(&self) -> usize {
        let mut shared = self.shared.lock();
        shared.keys.clear();
        std::mem::take(&mut shared.requests).len()
    }

    /// The bearer token of each request so far.
    pub fn keys(&self) -> Vec<String> {
        self.shared.lock().keys.clone()
    }

    /// How many responses are neither finished nor closed by the node.
    pub fn open_responses(&self) -> usize {
        Arc::strong_count(&self.shared.lock().open) - 1
    }
}

/// No test may pass after the node has sent a history that a provider refuses.
impl Drop for Provider {
    fn drop(&mut self) {
        let refusals = std::mem::take(&mut self.shared.lock().refusals);
        assert!(std::thread::panicking() || refusals.is_empty(), "the provider refused a history: {refusals:?}");
    }
}

async fn complete(
    State(shared): State<Arc<Mutex<Shared>>>,
    headers: HeaderMap,
    Json(request): Json<Value>,
) -> Response<Body> {
    let mut shared = shared.lock();
    let reply = match check(&request["messages"]) {
        Ok(()) => (shared.script)(&request),
        Err(problem) => {
            shared.refusals.push(format!("{problem} in {}", request["messages"]));
            Reply::failure(400, problem)
        }
    };
    let key = headers.get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    shared.keys.push(key.unwrap_or_default().into());
    shared.requests.push(request);

    let body = stream::unfold((reply.steps, shared.open.clone()), |(mut steps, open)| async {
        // The pause lets the server send the piece before on its own.
        tokio::task::yield_now().await;
        loop {
            match steps.pop_front()? {
                Step::Bytes(bytes) => return Some((Ok(bytes), (steps, open))),
                Step::Wait(gate) => gate.0.cancelled().await,
                Step::Break => return Some((Err(io::Error::other("scripted")), (steps, open))),
            }
        }
    });
    let kind = if reply.status.is_some() { "application/json" } else { "text/event-stream" };
    let response = Response::builder().status(reply.status.unwrap_or(200)).header("content-type", kind);
    response.body(Body::from_stream(body)).unwrap()
}

fn check(messages: &Value) -> Result<(), &'static str> {
    let mut waiting = HashSet::new();
    for message in messages.as_array().filter(|messages| !messages.is_empty()).ok_or("no messages")? {
        if message["role"] == "tool" {
            waiting.take(&message["tool_call_id"]).ok_or("a result without its call")?;
            continue;
        }
        if !waiting.is_empty() {
            break;
        }
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            let arguments = call["function"]["arguments"].as_str().unwrap_or_default();
            serde_json::from_str::<Value>(arguments).map_err(|_| "arguments that are not JSON")?;
            waiting.replace(&call["id"]).map_or(Ok(()), |_| Err("two calls with one id"))?;
        }
        if waiting.is_empty() && message["content"].is_null() {
            return Err("a message with neither content nor calls");
        }
    }
    if waiting.is_empty() { Ok(()) } else { Err("a call without its result") }
}
