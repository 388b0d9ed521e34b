//! OpenAI's chat completions, and the servers that copy them.
//!
//! The first opaque block holds fields of the assistant's message. The others, if any, are the `extra_content` of its
//! calls, in order.

mod fragments;
mod request;
mod stream;

use super::Protocol;

pub(crate) static CHAT: Protocol = Protocol {
    name: "openai",
    base_url: "https://api.openai.com/v1",
    path: "/chat/completions",
    key_env: "OPENAI_API_KEY",
    key_header: None,
    headers: &[],
    encode: request::encode,
    decoder: || Box::<stream::ChatDecoder>::default(),
};
