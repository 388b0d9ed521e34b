//! Token counts without a tokenizer, for deciding when to compact and for calls that reported no usage.

use crate::{Message, Part, Request, Source, ToolResult};

/// Role markers and separators.
const MESSAGE_TOKENS: u64 = 4;
/// Providers scale an image down to about this.
const IMAGE_TOKENS: u64 = 1500;
/// A PDF is mostly fonts and pictures, so its size says little; this is about a token for 24 bytes.
const FILE_BASE64_PER_TOKEN: u64 = 32;

/// Four bytes to a token. Scripts that need more tokens a character also need more bytes.
pub fn estimate_text(text: &str) -> u64 {
    (text.len() as u64).div_ceil(4)
}

/// Takes time by the number of parts, not by their size.
pub fn estimate_message(message: &Message) -> u64 {
    MESSAGE_TOKENS
        + match message {
            Message::User { content } | Message::ToolResult(ToolResult { content, .. }) => {
                content.iter().map(estimate_part).sum()
            }
            Message::Assistant(assistant) => estimate_output(assistant),
        }
}

/// The input tokens of a whole request.
pub fn estimate_request(request: &Request) -> u64 {
    let tools = request.tools.iter().map(|tool| {
        estimate_text(&tool.name) + estimate_text(&tool.description) + estimate_text(&tool.parameters.to_string())
    });
    let messages = request.messages.iter().map(|message| estimate_message(message));
    estimate_text(&request.system) + tools.chain(messages).sum::<u64>()
}

pub(crate) fn estimate_output(assistant: &crate::Assistant) -> u64 {
    let calls = assistant.calls.iter().map(|call| estimate_text(&call.name) + estimate_text(&call.arguments));
    estimate_text(&assistant.text) + estimate_text(&assistant.thinking) + calls.sum::<u64>()
}

fn estimate_part(part: &Part) -> u64 {
    match part {
        Part::Text { text } => estimate_text(text),
        Part::Image(_) => IMAGE_TOKENS,
        Part::File(file) => match &file.source {
            Source::Data(base64) if file.mime_type.as_deref() == Some("application/pdf") => {
                (base64.len() as u64 / FILE_BASE64_PER_TOKEN).max(IMAGE_TOKENS)
            }
            Source::Data(base64) => estimate_text(base64) * 3 / 4,
            Source::Url(_) => IMAGE_TOKENS,
        },
    }
}
