//! The AI SDK's UI message stream. A chat is a thread, and an invocation is one assistant message.

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use fascicle_engine::{Assistant, Message, ToolCall};
use fascicle_wire::api::Accepted;
use fascicle_wire::payload::ToolStatus;
use fascicle_wire::{Fault, Json};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::chat::{Chat, Repeat, in_message, media, tool_result};
use super::exchange::Exchange;
use super::protocol::{Ending, Events, Part, Protocol, Step};
use super::recent::Recent;
use super::run::{OnDisconnect, Options, Source};
use crate::http::{Answer, Body, Path, Query, Refused};
use crate::{Caller, Service};

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/v1/agents/{agent}/ai-sdk", post(send))
        .route("/v1/agents/{agent}/ai-sdk/{chat}/stream", get(resume))
}

/// An app may add fields of its own.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    id: String,
    #[serde(default)]
    messages: Vec<UiMessage>,
    /// From an app that sends only the last message.
    message: Option<UiMessage>,
    #[serde(default)]
    trigger: Trigger,
    message_id: Option<String>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Trigger {
    #[default]
    SubmitMessage,
    RegenerateMessage,
}

#[derive(Deserialize)]
struct UiMessage {
    id: Option<String>,
    role: Role,
    parts: Vec<UiPart>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    User,
    Assistant,
}

/// A tool part's type holds the tool's name, so the types are no closed set.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct UiPart {
    r#type: String,
    text: String,
    url: String,
    media_type: Option<String>,
    filename: Option<String>,
    tool_name: Option<String>,
    tool_call_id: String,
    state: String,
    input: Option<Json>,
    output: Value,
    error_text: String,
}

#[derive(Deserialize)]
struct Resuming {
    /// Replay the last run even if it has ended.
    #[serde(default)]
    ended: bool,
}

/// The client shows the body of a refusal as its error's message.
struct Error(Refused);

async fn send(
    State(service): State<Service>,
    caller: Caller,
    Path(agent): Path<String>,
    options: Answer<Query<Options>>,
    body: Answer<Body<Request>>,
) -> Result<Response, Error> {
    let (Query(options), Body(request)) = (options?, body?);
    let (thread, chat) = (request.id.clone(), request.into_chat()?);
    let exchange = Exchange::named(service, caller, &agent, thread).await?;
    let accepted = exchange.submit(&chat, None).await?;
    stream(Source::new(exchange, accepted, options.on_disconnect.unwrap_or_default())).await
}

/// Replays the run from its start, so that every part is opened again. The client replaces its copy by the message's id.
async fn resume(
    State(service): State<Service>,
    caller: Caller,
    Path((agent, thread)): Path<(String, String)>,
    Query(resuming): Query<Resuming>,
) -> Result<Response, Error> {
    let exchange = Exchange::reading(service, caller, thread)?;
    let Some(thread) = exchange.find(&agent).await? else { return Ok(StatusCode::NO_CONTENT.into_response()) };
    let mut recent = Recent::new(exchange.service.log(), &thread);
    let mut last = recent.next().await?;
    while last.as_ref().is_some_and(|input| input.joins) {
        last = recent.next().await?;
    }
    let Some(input) = last.filter(|input| resuming.ended || !input.has_ended) else {
        return Ok(StatusCode::NO_CONTENT.into_response());
    };
    exchange.await_recovery().await?;
    let accepted = Accepted { invocation_id: input.invocation, seq: input.seq };
    stream(Source::new(exchange, accepted, OnDisconnect::Continue)).await
}

async fn stream(source: Source) -> Result<Response, Error> {
    Ok(([("x-vercel-ai-ui-message-stream", "v1")], source.stream(UiChunks).await?).into_response())
}

impl Request {
    fn into_chat(self) -> Result<Chat, Fault> {
        let is_edit = self.trigger == Trigger::RegenerateMessage || self.message_id.is_some();
        let repeat = if is_edit { Repeat::Regenerate } else { Repeat::Replay };
        let mut chat = Chat { repeat, is_edit, interrupts: true, ..Chat::default() };
        for (index, message) in self.messages.into_iter().chain(self.message).enumerate() {
            message.add_to(&mut chat).map_err(in_message(index))?;
        }
        chat.tidy().map(|()| chat)
    }
}

impl UiMessage {
    fn add_to(self, chat: &mut Chat) -> Result<(), Fault> {
        match self.role {
            Role::System => self.parts.iter().for_each(|part| chat.instruct(&part.text)),
            Role::User => {
                // The SDK keeps data parts from models too.
                let parts = self.parts.into_iter().filter(|part| !part.r#type.starts_with("data-"));
                chat.messages.push(Message::User { content: parts.map(UiPart::said).collect::<Result<_, _>>()? });
                chat.id = self.id;
            }
            Role::Assistant => {
                let steps = self.parts.split(|part| part.r#type == "step-start");
                steps.for_each(|parts| add_step(parts, &mut chat.messages));
            }
        }
        Ok(())
    }
}

impl UiPart {
    fn said(self) -> Result<fascicle_engine::Part, Fault> {
        use fascicle_engine::Part::{File, Image, Text};
        let is_image = self.media_type.as_ref().is_some_and(|media_type| media_type.starts_with("image/"));
        match &*self.r#type {
            "text" => Ok(Text { text: self.text }),
            "file" => media(self.url, self.media_type, self.filename).map(if is_image { Image } else { File }),
            other => Err(Fault::bad_request(format_args!("a user's part is text or a file, not {other:?}"))),
        }
    }
}

/// One model call, and the results of its tools.
fn add_step(parts: &[UiPart], messages: &mut Vec<Message>) {
    let (mut answer, mut results) = (Assistant::default(), Vec::new());
    for part in parts {
        if part.r#type == "text" {
            answer.text.push_str(&part.text);
        }
        let Some(tool) = part.tool_name.as_deref().or(part.r#type.strip_prefix("tool-")) else { continue };
        let (output, is_error) = match (&*part.state, &part.output) {
            ("output-available", Value::String(text)) => (text.clone(), false),
            ("output-available", value) => (value.to_string(), false),
            ("output-error", _) => (part.error_text.clone(), true),
            _ => continue,
        };
        answer.calls.push(ToolCall::new(&part.tool_call_id, tool, part.input.as_ref().map_or("{}", Json::as_str)));
        results.push(tool_result(part.tool_call_id.clone(), vec![fascicle_engine::Part::text(output)], is_error));
    }
    messages.push(Message::Assistant(answer));
    messages.append(&mut results);
}

struct UiChunks;

impl Protocol for UiChunks {
    fn write(&mut self, step: Step<'_>, out: &mut Events) -> Result<(), Fault> {
        let name = |part, edge| format!("{}-{edge}", if part == Part::Text { "text" } else { "reasoning" });
        // The node runs the tools, and the client's types do not know them.
        let tool = |kind, id, mut fields: Value| {
            (fields["type"], fields["toolCallId"]) = (json!(kind), json!(id));
            (fields["providerExecuted"], fields["dynamic"]) = (true.into(), true.into());
            fields
        };
        let chunk = match step {
            Step::Start { invocation } => json!({"type": "start", "messageId": invocation}),
            Step::TurnStart(_) => json!({"type": "start-step"}),
            Step::TurnEnd => json!({"type": "finish-step"}),
            Step::Open(part, id) => {
                out.frame_deltas(&json!({"type": name(part, "delta"), "id": id, "delta": Events::DELTA}))?;
                json!({"type": name(part, "start"), "id": id})
            }
            Step::Close(part, id) => json!({"type": name(part, "end"), "id": id}),
            Step::Call(call) => {
                let input: Value = call.arguments.decode().unwrap_or_else(|_| call.arguments.as_str().into());
                tool("tool-input-available", call.call_id, json!({"toolName": call.tool, "input": input}))
            }
            Step::Progress(update) => {
                tool("tool-output-available", update.call_id, json!({"output": update.content, "preliminary": true}))
            }
            Step::Result { result, .. } if result.status == ToolStatus::Completed => {
                tool("tool-output-available", result.call_id, json!({"output": result.content}))
            }
            Step::Result { result, .. } => {
                tool("tool-output-error", result.call_id, json!({"errorText": result.content}))
            }
            Step::Approval(asked) => json!({"type": "data-approval", "id": asked.escalation_id, "data": asked}),
            Step::End(ending) => return out.push(&last_chunk(ending)).map(|()| out.push_done()),
        };
        out.push(&chunk)
    }

    fn retract(&mut self, _: &mut Events) -> Result<(), Fault> {
        Err(Fault::unavailable("the model was cut off, and its answer starts again; resume the stream to get it"))
    }

    fn failure(fault: &Fault) -> impl Serialize {
        json!({"type": "error", "errorText": fault.message})
    }
}

fn last_chunk(ending: Ending) -> Value {
    match ending {
        Ending::Complete { stop_reason, billing } => {
            let reason = match &*stop_reason {
                "length" => "length",
                "refusal" => "content-filter",
                _ => "stop",
            };
            let mut chunk = json!({"type": "finish", "finishReason": reason});
            if let Some(billing) = billing {
                chunk["messageMetadata"] = json!({"billing": billing});
            }
            chunk
        }
        Ending::Cancelled(reason) => json!({"type": "abort", "reason": reason}),
        Ending::Failed { message, .. } => json!({"type": "error", "errorText": message}),
    }
}

impl<T: Into<Refused>> From<T> for Error {
    fn from(refused: T) -> Self {
        Self(refused.into())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0.status(), self.0.fault.message).into_response()
    }
}
