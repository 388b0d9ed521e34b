//! A POST whose answer is an event stream, whatever the protocol inside it.

mod attempt;
mod client;
pub(crate) mod failure;
mod reader;
mod sse;

use std::time::Duration;

use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Response};
use url::{Host, Url};

pub(crate) use attempt::{Attempt, Opened};
fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        Some(Host::Ipv4(ip)) => ip.is_loopback() || ip.is_unspecified(),
        Some(Host::Ipv6(ip)) => ip.to_canonical().is_loopback() || ip.is_unspecified(),
        None => false,
    }
}

/// The process's shared client for addresses like `url`. It follows no redirect.
pub async fn http_client(url: &Url) -> Result<&'static reqwest::Client, EngineError> {
    client::shared(url.scheme() == "https", is_loopback(url)).await
}

#[cfg(test)]
pub(crate) use reader::Reader;

use crate::{ConfigError, EngineError, ErrorKind, Secret};

/// Long, because some models think for minutes and stream none of it.
pub(crate) const DEFAULT_STALL: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub url: Url,
    pub headers: HeaderMap,
    /// `None` for `Authorization: Bearer`.
    pub key_header: Option<HeaderName>,
    pub stall: Duration,
    /// `None` for the shared one.
    pub client: Option<Client>,
}

pub(crate) fn parse_base_url(text: &str) -> Result<Url, ConfigError> {
    let refuse = |problem: &str| Err(ConfigError { key: "base_url", problem: problem.to_owned() });
    match Url::parse(text) {
        Ok(url) if !url.username().is_empty() || url.password().is_some() => {
            refuse("must not hold a user name or password; name a key with api_key_env")
        }
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => refuse("must be an http:// or https:// address, such as http://127.0.0.1:8080/v1"),
    }
}

impl Endpoint {
    pub(crate) fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default()
    }

    pub(crate) fn is_loopback(&self) -> bool {
        is_loopback(&self.url)
    }

    fn is_tls(&self) -> bool {
        self.url.scheme() == "https"
    }

    /// Whether this could be a provider with published prices.
    pub(crate) fn is_public(&self) -> bool {
        self.is_tls() && !self.is_loopback()
    }

    /// Gives the response only if its status is a success.
    pub(crate) async fn post(&self, json: Vec<u8>, key: Option<&Secret>) -> Result<Response, EngineError> {
        let client = match &self.client {
            Some(client) => client,
            None => http_client(&self.url).await?,
        };
        let mut headers = self.headers.clone();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream"));
        if let Some(key) = key {
            let (name, scheme) = self.key_header.clone().map_or((AUTHORIZATION, "Bearer "), |name| (name, ""));
            let mut value = HeaderValue::from_str(&format!("{scheme}{}", key.expose())).map_err(|_| {
                EngineError::new(ErrorKind::Auth, "the key has a line end or another character that no key has")
            })?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        let sent = client.post(self.url.clone()).headers(headers).body(json).send().await;
        let response = sent.map_err(|error| {
            let message =
                format!("cannot reach {}: {}", self.url.origin().ascii_serialization(), failure::cause(error));
            EngineError::new(ErrorKind::Connection, message)
        })?;
        if response.status().is_success() { Ok(response) } else { Err(failure::of_response(response).await) }
    }
}
