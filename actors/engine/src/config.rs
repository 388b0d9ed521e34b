//! The `[engine]` table of `agent.toml`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::Url;

use crate::http::{DEFAULT_STALL, Endpoint, parse_base_url};
use crate::protocol::{ANTHROPIC, CHAT, Protocol, RESPONSES};
use crate::provider::ProviderEngine;
use crate::{Demo, Engine, Price, Secret};

const MAX_STALL_S: f64 = 86_400.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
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

impl TryFrom<String> for Provider {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.trim().to_ascii_lowercase().replace('_', "-").as_str() {
            "openai" => Ok(Self::OpenAi),
            "anthropic" => Ok(Self::Anthropic),
            "openai-responses" => Ok(Self::OpenAiResponses),
            "demo" => Ok(Self::Demo),
            _ => Err(format!(
                "unknown provider {name:?}: expected `openai`, `anthropic`, `openai-responses` or `demo`; \
                 for a compatible server such as Ollama, use `openai` with a base_url"
            )),
        }
    }
}

impl Provider {
    fn protocol(self) -> Option<&'static Protocol> {
        match self {
            Self::OpenAi => Some(&CHAT),
            Self::Anthropic => Some(&ANTHROPIC),
            Self::OpenAiResponses => Some(&RESPONSES),
            Self::Demo => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EngineConfig {
    pub provider: Provider,
    pub model: String,
    pub base_url: Option<String>,
    /// The variable that holds the key. Read it through [`key_env`](Self::key_env), which knows the defaults.
    pub api_key_env: Option<String>,
    /// Sends the bare key in this header, in place of the provider's usual one.
    pub api_key_header: Option<String>,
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
    /// Fields left out of every request's JSON, for a server that refuses them.
    #[serde(default)]
    pub omit: Vec<String>,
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
            api_key_header: None,
            price: None,
            context_window: None,
            max_tokens: None,
            stall_timeout_s: None,
            headers: BTreeMap::new(),
            body: Map::new(),
            omit: Vec::new(),
        }
    }

    /// The variable to look up for [`build`]'s key. The provider's usual one is the default only at the provider's own
    /// address, so that a key is never sent to a server which it was not named for.
    pub fn key_env(&self) -> Option<&str> {
        let protocol = self.provider.protocol()?;
        let at_home = || {
            let home = Url::parse(protocol.base_url).ok()?;
            (self.url(protocol).ok()?.origin() == home.origin()).then_some(protocol.key_env)
        };
        self.api_key_env.as_deref().or_else(at_home)
    }

    /// Checks what the types alone cannot. [`build`] does this too.
    pub fn validate(&self) -> Result<(), ConfigError> {
        self.endpoint().map(drop)
    }

    fn endpoint(&self) -> Result<Option<(&'static Protocol, Endpoint)>, ConfigError> {
        require(!self.model.trim().is_empty(), "model", "must not be empty")?;
        require(self.price.is_none_or(|price| price.is_valid()), "price", "must be numbers of 0 or more")?;
        require(self.context_window != Some(0), "context_window", "must be more than 0")?;
        require(self.max_tokens != Some(0), "max_tokens", "must be more than 0")?;
        let stall_s = self.stall_timeout_s.unwrap_or(DEFAULT_STALL.as_secs_f64());
        require(stall_s > 0.0 && stall_s <= MAX_STALL_S, "stall_timeout_s", "must be more than 0 and at most 86400")?;
        // The value is never repeated, since the usual mistake is to paste the key itself.
        let is_name = |name: &str| !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        let problem = "must be the name of a variable, such as OPENAI_API_KEY; the key itself goes in .env";
        require(self.api_key_env.as_deref().is_none_or(is_name), "api_key_env", problem)?;
        for field in ["model", "stream", "messages", "input"] {
            require(!self.body.contains_key(field), "body", &format!("cannot replace `{field}`"))?;
            require(!self.omit.iter().any(|name| name == field), "omit", &format!("cannot leave out `{field}`"))?;
        }
        let Some(protocol) = self.provider.protocol() else { return Ok(None) };
        let key_header = self.api_key_header.as_deref().or(protocol.key_header);
        let endpoint = Endpoint {
            url: self.url(protocol)?,
            headers: self.header_map(protocol)?,
            key_header: key_header.map(|name| header_name("api_key_header", name)).transpose()?,
            stall: Duration::from_secs_f64(stall_s),
            client: None,
        };
        Ok(Some((protocol, endpoint)))
    }

    fn url(&self, protocol: &Protocol) -> Result<Url, ConfigError> {
        let mut url = parse_base_url(self.base_url.as_deref().unwrap_or(protocol.base_url))?;
        // People paste the whole address of the route, and Anthropic's own clients take a base without `/v1`.
        let given = url.path().trim_end_matches('/');
        let base = given.strip_suffix(protocol.path).unwrap_or(given);
        let version = if self.provider == Provider::Anthropic && !base.ends_with("/v1") { "/v1" } else { "" };
        url.set_path(&format!("{base}{version}{}", protocol.path));
        Ok(url)
    }

    fn header_map(&self, protocol: &Protocol) -> Result<HeaderMap, ConfigError> {
        let own = self.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut headers = HeaderMap::new();
        for (name, value) in protocol.headers.iter().copied().chain(own) {
            let problem = format!("the value of {name:?} has a character that a header cannot hold");
            let mut value = HeaderValue::from_str(value).map_err(|_| ConfigError { key: "headers", problem })?;
            value.set_sensitive(true);
            headers.insert(header_name("headers", name)?, value);
        }
        Ok(headers)
    }
}

fn require(holds: bool, key: &'static str, problem: &str) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError { key, problem: problem.to_owned() }) }
}

fn header_name(key: &'static str, name: &str) -> Result<HeaderName, ConfigError> {
    name.parse().map_err(|_| ConfigError { key, problem: format!("{name:?} is not a header name") })
}

/// Makes the engine that `config` describes, without touching the network. `key` is the value of
/// [`EngineConfig::key_env`]; a missing key fails the calls that need it, not the build.
pub fn build(config: &EngineConfig, key: Option<Secret>) -> Result<Arc<dyn Engine>, ConfigError> {
    Ok(match config.endpoint()? {
        Some((protocol, endpoint)) => Arc::new(ProviderEngine::new(protocol, endpoint, config.clone(), key)),
        None => Arc::new(Demo::default()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(provider: &str, rest: &str) -> EngineConfig {
        toml::from_str(&format!("provider = '{provider}'\nmodel = 'm'\n{rest}")).unwrap()
    }

    #[test]
    fn a_provider_is_named_in_any_case() {
        assert_eq!(config("OpenAI", "").provider, Provider::OpenAi);
        assert_eq!(config("openai_responses", "").provider, Provider::OpenAiResponses);
        assert!(Provider::try_from("ollama".to_owned()).unwrap_err().contains("base_url"));
    }

    #[test]
    fn every_example_in_the_manual_is_valid() {
        let examples: Vec<_> = include_str!("../../../docs/engines.md").split("```toml\n").skip(1).collect();
        assert!(!examples.is_empty());
        for example in examples {
            let tables: BTreeMap<String, EngineConfig> = toml::from_str(example.split("```").next().unwrap()).unwrap();
            tables["engine"].validate().unwrap();
        }
    }

    #[test]
    fn a_base_url_is_taken_as_people_write_it() {
        for (provider, base, route) in [
            ("openai", "http://h/v1", "http://h/v1/chat/completions"),
            ("openai", " HTTP://h/v1/ ", "http://h/v1/chat/completions"),
            ("openai", "http://h/v1/chat/completions?version=1", "http://h/v1/chat/completions?version=1"),
            ("anthropic", "http://h", "http://h/v1/messages"),
            ("anthropic", "http://h/v1", "http://h/v1/messages"),
            ("anthropic", "http://h/anthropic/", "http://h/anthropic/v1/messages"),
            ("openai-responses", "http://h/v1", "http://h/v1/responses"),
        ] {
            let (_, endpoint) = config(provider, &format!("base_url = '{base}'")).endpoint().unwrap().unwrap();
            assert_eq!(endpoint.url.as_str(), route);
        }
    }

    #[test]
    fn the_usual_key_is_a_default_only_at_the_providers_own_address() {
        assert_eq!(config("openai", "").key_env(), Some("OPENAI_API_KEY"));
        assert_eq!(config("anthropic", "base_url = 'https://api.anthropic.com'").key_env(), Some("ANTHROPIC_API_KEY"));
        assert_eq!(config("openai", "base_url = 'https://models.example/v1'").key_env(), None);
        assert_eq!(config("openai", "base_url = 'http://api.openai.com/v1'").key_env(), None);
        assert_eq!(config("openai", "base_url = 'https://models.example/v1'\napi_key_env = 'K'").key_env(), Some("K"));
    }

    #[test]
    fn a_bad_value_names_its_key_and_repeats_no_secret() {
        for line in [
            "base_url = 'localhost:8080'",
            "base_url = 'http://me:hunter2@h/v1'",
            "api_key_env = 'sk-hunter2'",
            "api_key_header = 'two words'",
            "price = { in = -1, out = 1 }",
            "price = { in = 1, out = nan }",
            "max_tokens = 0",
            "stall_timeout_s = inf",
            "headers = { a = \"hunter2\\n\" }",
            "body = { stream = false }",
        ] {
            let error = config("openai", line).validate().unwrap_err();
            assert!(line.starts_with(error.key) && !error.problem.contains("hunter2"), "{line}: {error}");
        }
    }
}
