//! A request in no protocol's form: a history that ends with the message to answer.

use std::collections::HashSet;

use fascicle_engine::{Media, Message, Part, Source};
use fascicle_wire::Fault;
use fascicle_wire::payload::Overrides;
use ring::digest;
use serde::{Deserialize, Serialize};

#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// The client's id for the last message.
    pub id: Option<String>,
    pub repeat: Repeat,
    /// The last message takes the place of the one that had its id.
    pub is_edit: bool,
    /// A new message cancels the answer to the one before, rather than waiting for it.
    pub interrupts: bool,
    pub overrides: Overrides,
}

/// What it means if the thread's newest message comes again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Repeat {
    /// The client has lost the answer.
    Replay,
    /// The client wants another answer.
    #[default]
    Regenerate,
    /// The first while the answer runs, and the second afterwards.
    Either,
}

impl Chat {
    pub fn instruct(&mut self, text: &str) {
        if !text.trim().is_empty() {
            let instructions = self.overrides.instructions.get_or_insert_default();
            instructions.extend([if instructions.is_empty() { "" } else { "\n\n" }, text]);
        }
    }

    /// Checks the last message, and drops what a cancelled run left in the client's copy and a provider would refuse:
    /// calls without results, and empty answers.
    pub fn tidy(&mut self) -> Result<(), Fault> {
        let Some(Message::User { content }) = self.messages.last() else {
            return Err(Fault::bad_request("the last message must be the user's; an agent runs its tools itself"));
        };
        if content.iter().all(|part| part.as_text().is_some_and(|text| text.trim().is_empty())) {
            return Err(Fault::bad_request("the last message is empty"));
        }
        if self.id.as_ref().is_some_and(|id| id.len() > fascicle_wire::MAX_LABEL_BYTES) {
            return Err(Fault::bad_request("the last message's id is longer than 255 bytes"));
        }
        let mut answered = HashSet::new();
        for message in self.messages.iter_mut().rev() {
            match message {
                Message::ToolResult(result) => drop(answered.insert(result.call_id.clone())),
                Message::Assistant(answer) => answer.calls.retain(|call| answered.remove(&call.id)),
                Message::User { .. } => answered.clear(),
            }
        }
        let is_empty = |message: &Message| matches!(message, Message::Assistant(answer) if answer.text.is_empty() && answer.calls.is_empty());
        self.messages.retain(|message| !is_empty(message));
        Ok(())
    }
}

/// 128 bits of SHA-256, of the value's JSON.
pub fn hash(value: &impl Serialize) -> u128 {
    let digest = digest::digest(&digest::SHA256, &serde_json::to_vec(value).expect("it is plain data"));
    u128::from_le_bytes(*digest.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}

/// A message's content, which OpenAI and AG-UI give as text or as a list of parts.
#[derive(Deserialize, Serialize)]
#[serde(untagged, expecting = "content must be text, or a list of text, image and file parts")]
pub enum Content<P> {
    Text(String),
    Parts(Vec<P>),
}

impl<P: TryInto<Part, Error = Fault>> Content<P> {
    pub fn parts(content: Option<Self>) -> Result<Vec<Part>, Fault> {
        match content {
            None => Ok(Vec::new()),
            Some(Self::Text(text)) => Ok(vec![Part::Text { text }]),
            Some(Self::Parts(parts)) => parts.into_iter().map(P::try_into).collect(),
        }
    }

    pub fn text(content: Option<Self>) -> Result<String, Fault> {
        let parts = Self::parts(content)?;
        let texts: Option<Vec<_>> = parts.iter().map(Part::as_text).collect();
        Ok(texts.ok_or_else(|| Fault::bad_request("a message with this role holds only text"))?.join("\n"))
    }
}

/// A call in a history, as OpenAI and AG-UI give it.
#[derive(Deserialize, Serialize)]
pub struct Call {
    id: String,
    function: Function,
}

#[derive(Deserialize, Serialize)]
struct Function {
    name: String,
    arguments: String,
}

impl Call {
    pub fn answer(text: String, calls: Option<Vec<Self>>) -> Message {
        let call = |Self { id, function }| fascicle_engine::ToolCall::new(id, function.name, function.arguments);
        let calls = calls.into_iter().flatten().map(call).collect();
        Message::Assistant(fascicle_engine::Assistant { text, calls, ..Default::default() })
    }
}

pub fn tool_result(call_id: String, content: Vec<Part>, is_error: bool) -> Message {
    // An import takes the tool's name from the call.
    Message::ToolResult(fascicle_engine::ToolResult { call_id, tool: String::new(), content, is_error })
}

/// An image or a file at an address, which may be a `data:` URL.
pub fn media(url: String, mime_type: Option<String>, name: Option<String>) -> Result<Media, Fault> {
    let Some(rest) = url.strip_prefix("data:") else { return Ok(Media { name, mime_type, source: Source::Url(url) }) };
    let (head, data) = rest.split_once(";base64,").ok_or_else(|| Fault::bad_request("a data: URL must be base64"))?;
    let own_type = head.split(';').next().filter(|own| !own.is_empty()).map(str::to_owned);
    Ok(Media { name, mime_type: mime_type.or(own_type), source: Source::Data(data.to_owned()) })
}

/// Says which message of the request a fault is about.
pub fn in_message(index: usize) -> impl Fn(Fault) -> Fault {
    move |fault| fault.within(format_args!("message {index}"))
}
