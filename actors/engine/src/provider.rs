//! The engine for a provider's HTTP API: one [`Protocol`] at one [`Endpoint`].

use std::sync::Arc;

use futures_util::StreamExt;
use reqwest::Response;

use crate::http::{Attempt, Endpoint, Opened};
use crate::protocol::{Body, Call, Output, Protocol};
use crate::{Cost, Engine, EngineConfig, EngineError, ErrorKind, EventStream, Request, Secret, Usage, catalog};

pub(crate) struct ProviderEngine(Arc<Inner>);

struct Inner {
    protocol: &'static Protocol,
    endpoint: Endpoint,
    config: EngineConfig,
    key: Option<Secret>,
    /// Tags opaque blocks. It has no port, since a local server may come back on another.
    maker: String,
}

impl ProviderEngine {
    pub(crate) fn new(
        protocol: &'static Protocol,
        endpoint: Endpoint,
        config: EngineConfig,
        key: Option<Secret>,
    ) -> Self {
        if endpoint.is_public() && (config.price.is_none() || config.context_window.is_none()) {
            catalog::preload();
        }
        let maker = format!("{}@{}", protocol.name, endpoint.host());
        Self(Arc::new(Inner { protocol, endpoint, config, key, maker }))
    }
}

impl Inner {
    fn key(&self, request: &Request) -> Option<Secret> {
        request.api_key.iter().chain(&self.key).find(|key| !key.expose().is_empty()).cloned()
    }

    fn missing_key(&self) -> Option<EngineError> {
        let name = self.config.key_env()?;
        let message = format!("{name} is not set: put it in the agent's .env or in the node's environment");
        Some(EngineError::new(ErrorKind::Auth, message))
    }

    async fn open(&self, request: Request, key: Option<&Secret>) -> Result<Opened, EngineError> {
        // A local server usually wants no key, so it is left to say so itself.
        if key.is_none() && !self.endpoint.is_loopback() {
            self.missing_key().map_or(Ok(()), Err)?;
        }
        let model = request.model.as_deref().unwrap_or(&self.config.model).to_owned();
        let max_tokens = request.max_tokens.or(self.config.max_tokens);
        let host = self.endpoint.host();
        let mut call = Call { request: &request, model: &model, max_tokens, host, maker: Some(&self.maker) };
        let response = match self.post(&call, key).await {
            // Signatures are bound to the account, and on some models to the prompt before them, which compaction
            // changes. Without this every later call of the conversation would fail in the same way.
            Err(error) if refuses_opaque_blocks(&error) && call.has_opaque_blocks() => {
                call.maker = None;
                self.post(&call, key).await?
            }
            Err(error) if error.kind == ErrorKind::Auth && key.is_none() => {
                return Err(self.missing_key().unwrap_or(error));
            }
            other => other?,
        };
        let output = Output::new(request, self.maker.clone(), model);
        Ok(Opened { response, decoder: (self.protocol.decoder)(), output })
    }

    async fn post(&self, call: &Call<'_>, key: Option<&Secret>) -> Result<Response, EngineError> {
        let mut body = Body::new(&self.config);
        body.field("model", call.model);
        body.field("stream", true);
        // All three protocols name these alike.
        call.request.temperature.inspect(|value| body.field("temperature", value));
        call.request.top_p.inspect(|value| body.field("top_p", value));
        (self.protocol.encode)(call, &mut body);
        self.endpoint.post(body.finish(), key).await
    }
}

fn refuses_opaque_blocks(error: &EngineError) -> bool {
    let message = error.message.to_ascii_lowercase();
    let signs = ["signature", "encrypted content", "encrypted_content", "redacted_thinking", "type 'reasoning'"];
    error.kind == ErrorKind::BadRequest && signs.iter().any(|sign| message.contains(sign))
}

impl Engine for ProviderEngine {
    fn provider(&self) -> &str {
        self.0.protocol.name
    }

    fn model(&self) -> &str {
        &self.0.config.model
    }

    fn stream(&self, request: Request) -> EventStream {
        let (inner, key) = (self.0.clone(), self.0.key(&request));
        Attempt::new(self.0.endpoint.stall, key.clone(), async move { inner.open(request, key.as_ref()).await }).boxed()
    }

    fn context_window(&self, model: &str) -> Option<u64> {
        let Inner { config, endpoint, .. } = &*self.0;
        let published = || endpoint.is_public().then(|| catalog::context_window(&endpoint.url, model))?;
        if model == config.model {
            config.context_window.or_else(published)
        } else {
            published().or(config.context_window)
        }
    }

    fn cost(&self, model: &str, usage: &Usage) -> Option<Cost> {
        let Inner { config, endpoint, .. } = &*self.0;
        match config.price {
            // The price is that of the configured model, and says nothing of one that a request names.
            Some(price) if model == config.model => Some(price.cost(usage)),
            _ => endpoint.is_public().then(|| catalog::cost(&endpoint.url, model, usage))?,
        }
    }
}
