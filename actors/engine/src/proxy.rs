//! Both ends of `POST /v1/agents/{agent}/engine`, through which a client uses an agent's engine without its key.
//!
//! The body is a [`Request`] as JSON. The answer is SSE: each `data:` is an [`Event`], or
//! `{"type": "error", "data": ...}` with an [`EngineError`].

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};

use crate::http::{Attempt, DEFAULT_STALL, Endpoint, Opened, parse_base_url};
use crate::protocol::{Decoder, Output, parse};
use crate::{ConfigError, Engine, EngineError, Event, EventStream, Request, Secret};

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", content = "data", rename_all = "camelCase")]
enum Failure<E> {
    Error(E),
}

/// One item of an attempt as a whole SSE event, for the route to send.
pub fn encode(item: &Result<Event, EngineError>) -> Bytes {
    let mut frame = b"data: ".to_vec();
    match item {
        Ok(event) => serde_json::to_writer(&mut frame, event),
        Err(error) => serde_json::to_writer(&mut frame, &Failure::Error(error)),
    }
    .expect("events have a JSON form");
    frame.extend_from_slice(b"\n\n");
    frame.into()
}

/// An engine that streams from an agent's engine on a Fascicle node.
#[derive(Clone)]
pub struct Proxy {
    endpoint: Arc<Endpoint>,
    agent: String,
    token: Secret,
}

impl Proxy {
    /// `node` is its HTTP address, such as `http://127.0.0.1:7420`.
    pub fn new(node: &str, agent: &str, token: impl Into<Secret>) -> Result<Self, ConfigError> {
        let mut url = parse_base_url(node)?;
        url.path_segments_mut().expect("an HTTP address").pop_if_empty().extend(["v1", "agents", agent, "engine"]);
        // The node holds the real deadline, and passes on nothing while the model writes a tool call.
        let stall = DEFAULT_STALL * 4;
        let endpoint = Endpoint { url, headers: Default::default(), key_header: None, stall, client: None };
        Ok(Self { endpoint: Arc::new(endpoint), agent: agent.to_owned(), token: token.into() })
    }

    /// Uses your own client, such as one that trusts the cluster's CA.
    pub fn with_client(mut self, client: reqwest::Client) -> Self {
        Arc::make_mut(&mut self.endpoint).client = Some(client);
        self
    }
}

impl Engine for Proxy {
    fn provider(&self) -> &str {
        "fascicle"
    }

    fn model(&self) -> &str {
        &self.agent
    }

    fn stream(&self, request: Request) -> EventStream {
        let endpoint = self.endpoint.clone();
        // `request.api_key` is a provider's key, and the node has no use for one.
        let token = self.token.clone();
        let open = async move {
            let body = serde_json::to_vec(&request).expect("requests have a JSON form");
            let response = endpoint.post(body, Some(&token)).await?;
            Ok(Opened { response, decoder: Box::<ProxyDecoder>::default(), output: Output::default() })
        };
        Attempt::new(self.endpoint.stall, Some(self.token.clone()), open).without_connected().boxed()
    }
}

#[derive(Default)]
struct ProxyDecoder {
    /// Held back so that a connection cut after them yields none.
    calls: Vec<Event>,
}

impl Decoder for ProxyDecoder {
    fn event(&mut self, data: &str, output: &mut Output) -> Result<(), EngineError> {
        let event = parse(data).map_err(|malformed| parse(data).map_or(malformed, |Failure::Error(error)| error))?;
        output.progress(0);
        match event {
            Event::Text(text) => output.text(text),
            Event::Thinking(text) => output.thinking(text),
            Event::ToolCall(_) => {
                output.progress(data.len());
                self.calls.push(event);
            }
            Event::Finish(_) => {
                output.events.extend(self.calls.drain(..).chain([event]));
                output.finished = true;
            }
            Event::Connected | Event::Raw(_) | Event::Usage(_) => output.events.push_back(event),
        }
        Ok(())
    }
}
