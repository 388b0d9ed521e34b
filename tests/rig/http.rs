//! The HTTP API, as one token's holder sees it.

use fascicle_quic::pinned;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use reqwest::header::HeaderMap;
use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};

use super::{ENDINGS, PATIENCE, custom, kind, seq, until, within};

#[derive(Clone)]
pub struct Http {
    pub url: String,
    pub token: String,
    /// Trusts the node's cluster, and sends no token.
    pub bare: reqwest::Client,
    headers: HeaderMap,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    /// The JSON, or else the text as a string.
    pub body: Value,
}

impl Answer {
    /// An error means that the node gave no whole answer.
    pub async fn try_of(request: RequestBuilder) -> reqwest::Result<Self> {
        let response = request.timeout(PATIENCE).send().await?;
        let (status, headers, bytes) =
            (response.status().as_u16(), response.headers().clone(), response.bytes().await?);
        let body = serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into());
        Ok(Self { status, headers, body })
    }

    pub async fn of(request: RequestBuilder) -> Self {
        Self::try_of(request).await.unwrap()
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        assert!((200..300).contains(&self.status), "{}: {}", self.status, self.body);
        self.body
    }

    /// Checks for a refusal in the error form, whose message holds `cause`.
    #[track_caller]
    pub fn refused(&self, status: u16, cause: &str) {
        let error = &self.body["error"];
        let names_it = error["code"].is_string() && error["message"].as_str().is_some_and(|text| text.contains(cause));
        assert!(
            self.status == status && names_it,
            "expected {status} with {cause:?}, got {} {}",
            self.status,
            self.body
        );
    }
}

impl Http {
    pub fn new(url: &str, token: &str) -> Self {
        let tls = pinned::client_config(pinned::fingerprint_in_token(token).unwrap(), b"http/1.1");
        let bare = reqwest::Client::builder().no_proxy().tls_backend_preconfigured(tls).build().unwrap();
        Self { url: url.into(), token: token.into(), bare, headers: HeaderMap::new() }
    }

    /// Without TLS, so only for a node on loopback.
    pub fn over_http2(&self) -> Self {
        let tls = pinned::client_config([0; 16], b"h2");
        let bare = reqwest::Client::builder().no_proxy().tls_backend_preconfigured(tls).http2_prior_knowledge();
        Self { bare: bare.build().unwrap(), ..self.clone() }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.into(), ..self.clone() }
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut http = self.clone();
        http.headers.insert(name, value.parse().unwrap());
        http
    }

    pub fn with_key(&self, key: &str) -> Self {
        self.with_header("idempotency-key", key)
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let request = self.bare.request(method.parse().unwrap(), format!("{}{path}", self.url));
        request.bearer_auth(&self.token).headers(self.headers.clone())
    }

    pub async fn get(&self, path: &str) -> Answer {
        Answer::of(self.request("GET", path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Answer {
        Answer::of(self.request("POST", path).json(&body)).await
    }

    /// Repeats a request while a cluster is between leaders. A write gets an idempotency key, unless it has one.
    pub async fn insist(&self, method: &str, path: &str, body: Option<Value>) -> Answer {
        let needs_key = method != "GET" && !self.headers.contains_key("idempotency-key");
        let http = if needs_key { self.with_key(&format!("insist-{}", fastrand::u64(..))) } else { self.clone() };
        let deadline = std::time::Instant::now() + PATIENCE;
        loop {
            let request = body.iter().fold(http.request(method, path), RequestBuilder::json);
            let answer = Answer::of(request).await;
            if answer.body["error"]["code"] != "unavailable" && answer.body["error"]["code"] != "not_owner"
                || std::time::Instant::now() > deadline
            {
                return answer;
            }
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }

    pub async fn delete(&self, path: &str) -> Answer {
        Answer::of(self.request("DELETE", path)).await
    }

    /// Creates a thread, and returns its id.
    pub async fn thread(&self, fields: Value) -> String {
        text(&self.post("/v1/threads", fields).await.ok()["id"])
    }

    /// Appends one custom entry, and returns its `seq`.
    pub async fn append(&self, thread: &str, data: impl Into<Value>) -> u64 {
        self.post(&format!("/v1/threads/{thread}/entries"), json!([custom(data)])).await.ok()["seq"].as_u64().unwrap()
    }

    /// Sends a message, given as text or as the whole body, and returns its invocation's id.
    pub async fn send(&self, thread: &str, message: impl Into<Value>) -> String {
        let body = match message.into() {
            Value::String(content) => json!({"content": content}),
            body => body,
        };
        text(&self.post(&format!("/v1/threads/{thread}/messages"), body).await.ok()["invocationId"])
    }

    /// Posts `{}` to a route such as `cancel` or `hold`.
    pub async fn control(&self, thread: &str, action: &str) -> Answer {
        self.post(&format!("/v1/threads/{thread}/{action}"), json!({})).await
    }

    /// Every page of a thread, for a query such as `view=agent`.
    pub async fn pages(&self, thread: &str, query: &str) -> Vec<Value> {
        let (mut found, mut after) = (Vec::new(), json!(0));
        loop {
            let path = format!("/v1/threads/{thread}/entries?after={after}&{query}");
            let mut page = self.insist("GET", &path, None).await.ok();
            found.append(page["entries"].as_array_mut().unwrap());
            if page["hasMore"] == false {
                return found;
            }
            assert_ne!(page["nextCursor"], after, "the cursor does not advance");
            after = page["nextCursor"].take();
        }
    }

    /// The whole log, checked for gaps.
    pub async fn entries(&self, thread: &str) -> Vec<Value> {
        let log = self.pages(thread, "limit=1000").await;
        assert!(log.iter().map(seq).eq(1..=log.len() as u64), "seq has a gap");
        log
    }

    /// The log, once it has an entry of this type.
    pub async fn wait_for(&self, thread: &str, of_kind: &str) -> Vec<Value> {
        let has_it = |log: &Vec<Value>| log.iter().any(|entry| kind(entry) == of_kind);
        until(of_kind, async || Some(self.entries(thread).await).filter(has_it)).await
    }

    /// The log, once the invocation has ended, which it must do with `ending`.
    pub async fn ended(&self, thread: &str, invocation: &str, ending: &str) -> Vec<Value> {
        let ends_it = |entry: &&Value| ENDINGS.contains(&kind(entry)) && entry["payload"]["invocationId"] == invocation;
        let has_ended = |log: &Vec<Value>| log.iter().any(|entry| ends_it(&entry));
        let log = until("the invocation to end", async || Some(self.entries(thread).await).filter(has_ended)).await;
        let endings: Vec<_> = log.iter().filter(ends_it).collect();
        assert!(matches!(endings[..], [only] if kind(only) == ending), "expected {ending}, got {}", json!(endings));
        log
    }

    /// Sends a message, and returns the log once its invocation is complete.
    pub async fn ask(&self, thread: &str, message: impl Into<Value>) -> Vec<Value> {
        self.ended(thread, &self.send(thread, message).await, "pathway:complete").await
    }

    /// Opens a thread's stream, for a query such as `after=10`.
    pub async fn stream(&self, thread: &str, query: &str) -> Sse {
        Sse::open(self.request("GET", &format!("/v1/threads/{thread}/stream?{query}"))).await
    }

    /// Creates a token, and returns its id and a client that uses it.
    pub async fn issue(&self, fields: Value) -> (String, Self) {
        let issued = self.post("/v1/tokens", fields).await.ok();
        (text(&issued["id"]), self.with_token(&text(&issued["token"])))
    }

    /// One sample of `/metrics`, by its name without `fascicle_`.
    pub async fn metric(&self, name: &str) -> f64 {
        let page = text(&self.get("/metrics").await.ok());
        let value = page.lines().find_map(|line| line.strip_prefix(&format!("fascicle_{name} ")));
        value.unwrap_or_else(|| panic!("no {name} in {page}")).parse().unwrap()
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).to_owned()
}

/// An open SSE response. Nothing is read from it until the test asks.
pub struct Sse(BoxStream<'static, Result<sse_stream::Sse, sse_stream::Error>>);

#[derive(Clone, Debug, PartialEq)]
pub struct SseEvent {
    pub id: Option<String>,
    pub name: Option<String>,
    /// The JSON, or else the text as a string.
    pub data: Value,
}

impl Sse {
    pub async fn open(request: RequestBuilder) -> Self {
        // A cluster may be between leaders.
        let open =
            async || Some(request.try_clone()?.send().await.unwrap()).filter(|response| response.status() != 503);
        Self::of(within("a stream to open", until("a leader", open)).await).await
    }

    pub async fn of(response: Response) -> Self {
        assert!(response.status() == 200, "{}: {:?}", response.status(), response.text().await);
        assert!(response.headers()["content-type"].as_bytes().starts_with(b"text/event-stream"));
        Self(sse_stream::SseStream::from_bytes_stream(response.bytes_stream()).boxed())
    }

    /// The next event that has data, or `None` once the stream has ended or broken.
    pub async fn next(&mut self) -> Option<SseEvent> {
        loop {
            let event = within("an event", self.0.next()).await?.ok()?;
            if let Some(data) = event.data {
                let data = serde_json::from_str(&data).unwrap_or_else(|_| data.into());
                return Some(SseEvent { id: event.id, name: event.event, data });
            }
        }
    }

    /// The next entry, whose SSE id must be its `seq`.
    pub async fn entry(&mut self) -> Value {
        let SseEvent { id, data, .. } = self.next().await.expect("the stream ended");
        assert_eq!(id, Some(seq(&data).to_string()));
        data
    }

    pub async fn rest(mut self) -> Vec<SseEvent> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event);
        }
        events
    }
}
