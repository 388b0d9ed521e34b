//! The `[engine]` table of `agent.toml`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Demo, Engine, Price, Secret};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Provider {
    /// OpenAI's chat completions, and the servers that copy them.
    #[serde(rename = "openai")]
    OpenAi,
    #[serde(rename = "anthropic")]
    Anthropic,
    #[serde(rename = "openai-responses")]
    OpenAiResponses,
    #[serde(rename = "demo")]
    Demo,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EngineConfig {
    pub provider: Provider,
    pub model: String,
    pub base_url: Option<String>,
    /// The variable that holds the key. Read it through [`key_env`](Self::key_env), which knows the defaults.
    pub api_key_env: Option<String>,
    pub price: Option<Price>,
    /// In tokens.
    pub context_window: Option<u64>,
    /// The limit on an answer's length.
    pub max_tokens: Option<u32>,
    /// Seconds without progress before an attempt is given up.
    pub stall_timeout_s: Option<f64>,
    /// Added to every request.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// Fields added to every request's JSON.
    #[serde(default)]
    pub body: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {problem}")]
pub struct ConfigError {
    /// The key of the `[engine]` table that is at fault.
    pub key: &'static str,
    pub problem: String,
}

impl EngineConfig {
    pub fn new(provider: Provider, model: impl Into<String>) -> Self {
        Self {
            provider,
            model: model.into(),
            base_url: None,
            api_key_env: None,
            price: None,
            context_window: None,
            max_tokens: None,
            stall_timeout_s: None,
            headers: BTreeMap::new(),
            body: Map::new(),
        }
    }

    /// The variable to look up for [`build`]'s key.
    pub fn key_env(&self) -> Option<&str> {
        self.api_key_env.as_deref()
    }
}

/// Makes the engine that `config` describes. `key` is the value of [`EngineConfig::key_env`]; a missing key fails the
/// calls that need it, not the build.
pub fn build(config: &EngineConfig, _key: Option<Secret>) -> Result<Arc<dyn Engine>, ConfigError> {
    if config.price.is_some_and(|price| !price.is_valid()) {
        return Err(ConfigError { key: "price", problem: "must not be negative".into() });
    }
    match config.provider {
        Provider::Demo => Ok(Arc::new(Demo::default())),
        _ => Err(ConfigError { key: "provider", problem: "is not available".into() }),
    }
}
