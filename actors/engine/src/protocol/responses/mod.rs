//! OpenAI's Responses API, with nothing stored at the provider: reasoning comes and goes encrypted.

mod request;
mod stream;

use super::Protocol;

pub(crate) static RESPONSES: Protocol = Protocol {
    name: "openai-responses",
    path: "/responses",
    encode: request::encode,
    decoder: || Box::<stream::ResponsesDecoder>::default(),
    ..super::CHAT
};
