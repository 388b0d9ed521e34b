//! Anthropic's Messages API.

mod request;
mod stream;

use super::Protocol;

pub(crate) static ANTHROPIC: Protocol = Protocol {
    name: "anthropic",
    base_url: "https://api.anthropic.com/v1",
    path: "/messages",
    key_env: "ANTHROPIC_API_KEY",
    key_header: Some("x-api-key"),
    headers: &[("anthropic-version", "2023-06-01")],
    encode: request::encode,
    decoder: || Box::<stream::AnthropicDecoder>::default(),
};
