//! AG-UI. Its thread is a thread, its run an invocation, and its step a turn.

use axum::Router;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::post;
use fascicle_engine::{Media, Message};
use fascicle_wire::{Code, Fault, Json};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::chat::{Call, Chat, Content, Repeat, in_message, media, tool_result};
use super::exchange::{Exchange, key};
use super::protocol::{Ending, Events, Part, Protocol, Step};
use super::run::{Options, Source};
use crate::http::{Answer, Body, Path, Query};
use crate::{Caller, Service};

pub fn routes() -> Router<Service> {
    Router::new().route("/v1/agents/{agent}/ag-ui", post(run))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    thread_id: String,
    run_id: String,
    /// As text, since a snapshot gives them back unchanged.
    messages: Vec<Json>,
    context: Option<Vec<Context>>,
    #[serde(default)]
    tools: Value,
    #[serde(default)]
    state: Value,
    #[serde(default)]
    resume: Value,
}

#[derive(Deserialize)]
struct Context {
    description: String,
    value: String,
}

#[derive(Deserialize)]
#[serde(tag = "role", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Said {
    #[serde(alias = "developer")]
    System {
        content: String,
    },
    User {
        id: String,
        content: Option<Content<Piece>>,
    },
    Assistant {
        content: Option<String>,
        tool_calls: Option<Vec<Call>>,
    },
    Tool {
        content: Option<Content<Piece>>,
        tool_call_id: String,
        error: Option<String>,
    },
    Reasoning {
        id: String,
    },
    Activity {},
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Piece {
    Text { text: String },
    Image { source: Origin },
    Document { source: Origin },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Origin {
    Data { value: String, mime_type: Option<String> },
    Url { value: String, mime_type: Option<String> },
}

async fn run(
    State(service): State<Service>,
    caller: Caller,
    Path(agent): Path<String>,
    Query(options): Query<Options>,
    Body(request): Body<Request>,
) -> Answer {
    let answer = async {
        let (chat, events) = request.parse()?;
        let exchange = Exchange::named(service, caller, &agent, events.thread_id.clone()).await?;
        let accepted = exchange.submit(&chat, Some(key(&(&events.run_id, &chat.id, chat.messages.last())))).await?;
        Source::new(exchange, accepted, options.on_disconnect.unwrap_or_default()).stream(events).await
    };
    match answer.await {
        // The protocol leaves access to HTTP. What is wrong with the run itself is an event.
        Err(fault) if matches!(fault.code, Code::BadRequest | Code::Conflict) => {
            let mut out = Events::default();
            out.push(&RunEvents::failure(&fault))?;
            Ok(([(header::CONTENT_TYPE, "text/event-stream")], out.take()).into_response())
        }
        answer => Ok(answer?),
    }
}

impl Request {
    fn parse(self) -> Result<(Chat, RunEvents), Fault> {
        let Self { thread_id, run_id, mut messages, context, tools, state, resume } = self;
        let is_used = |value: &Value| !(value.is_null() || *value == json!([]) || *value == json!({}));
        let unsupported = [
            (tools, "tools are not supported: an agent has its own, and runs them itself"),
            (state, "state is not supported: send what the agent should know as context"),
            (resume, "resume is not supported: approve an escalation with POST /v1/escalations/{id}"),
        ];
        if let Some((_, problem)) = unsupported.iter().find(|(value, _)| is_used(value)) {
            return Err(Fault::bad_request(problem));
        }
        let said = messages.iter().enumerate().map(|(index, message)| message.decode().map_err(in_message(index)));
        let mut said: Vec<Said> = said.collect::<Result<_, _>>()?;
        // What follows the last user message is the client's copy of a run that it lost.
        let asked = said.iter().rposition(|said| matches!(said, Said::User { .. })).map_or(0, |last| last + 1);
        let lost: Vec<_> = said.extract_if(asked.., |said| !matches!(said, Said::System { .. })).collect();
        messages.truncate(asked);
        let repeat = if lost.is_empty() { Repeat::Either } else { Repeat::Replay };
        let mut chat = Chat { repeat, interrupts: true, ..Chat::default() };
        for (index, said) in said.into_iter().enumerate() {
            said.add_to(&mut chat).map_err(in_message(index))?;
        }
        for Context { description, value } in context.into_iter().flatten() {
            chat.instruct(&format!("{description}:\n{value}"));
        }
        chat.tidy()?;
        let has_copy = !lost.is_empty();
        let reasoning =
            lost.into_iter().find_map(|said| if let Said::Reasoning { id } = said { Some(id) } else { None });
        Ok((chat, RunEvents { thread_id, run_id, asked: messages, has_copy, reasoning, ..RunEvents::default() }))
    }
}

impl Said {
    fn add_to(self, chat: &mut Chat) -> Result<(), Fault> {
        match self {
            Self::System { content } => chat.instruct(&content),
            Self::User { id, content } => {
                chat.messages.push(Message::User { content: Content::parts(content)? });
                chat.id = Some(id);
            }
            Self::Assistant { content, tool_calls } => {
                chat.messages.push(Call::answer(content.unwrap_or_default(), tool_calls))
            }
            Self::Tool { content, tool_call_id, error } => {
                chat.messages.push(tool_result(tool_call_id, Content::parts(content)?, error.is_some()));
            }
            Self::Reasoning { .. } | Self::Activity {} => {}
        }
        Ok(())
    }
}

impl TryFrom<Piece> for fascicle_engine::Part {
    type Error = Fault;

    fn try_from(piece: Piece) -> Result<Self, Fault> {
        let of = |origin| match origin {
            Origin::Url { value, mime_type } => media(value, mime_type, None),
            Origin::Data { value, mime_type } => {
                Ok(Media { name: None, mime_type, source: fascicle_engine::Source::Data(value) })
            }
        };
        match piece {
            Piece::Text { text } => Ok(Self::Text { text }),
            Piece::Image { source } => of(source).map(Self::Image),
            Piece::Document { source } => of(source).map(Self::File),
        }
    }
}

#[derive(Default)]
struct RunEvents {
    thread_id: String,
    run_id: String,
    invocation: String,
    /// The client's messages, up to the one that the run answers.
    asked: Vec<Json>,
    /// The client has messages of this run from an earlier connection.
    has_copy: bool,
    /// The first reasoning message of this run that the client has.
    reasoning: Option<String>,
    step: Option<String>,
    /// The assistant message that the turn's calls belong to.
    parent: String,
}

impl Protocol for RunEvents {
    fn write(&mut self, step: Step<'_>, out: &mut Events) -> Result<(), Fault> {
        let event = match step {
            Step::Start { invocation } => {
                self.invocation = invocation.into();
                out.push(&self.run_event("RUN_STARTED"))?;
                return if self.has_copy { self.retract(out) } else { Ok(()) };
            }
            Step::TurnStart(turn) => {
                self.parent = format!("{}-turn-{turn}", self.invocation);
                json!({"type": "STEP_STARTED", "stepName": self.step.insert(format!("turn {turn}"))})
            }
            Step::TurnEnd => return self.finish_step(out),
            Step::Open(Part::Text, id) => {
                self.parent = id.into();
                out.frame_deltas(&json!({"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": Events::DELTA}))?;
                json!({"type": "TEXT_MESSAGE_START", "messageId": id, "role": "assistant"})
            }
            Step::Close(Part::Text, id) => json!({"type": "TEXT_MESSAGE_END", "messageId": id}),
            Step::Open(Part::Reasoning, id) => {
                self.reasoning.get_or_insert_with(|| id.into());
                out.frame_deltas(
                    &json!({"type": "REASONING_MESSAGE_CONTENT", "messageId": id, "delta": Events::DELTA}),
                )?;
                out.push(&json!({"type": "REASONING_START", "messageId": id}))?;
                json!({"type": "REASONING_MESSAGE_START", "messageId": id, "role": "reasoning"})
            }
            Step::Close(Part::Reasoning, id) => {
                out.push(&json!({"type": "REASONING_MESSAGE_END", "messageId": id}))?;
                json!({"type": "REASONING_END", "messageId": id})
            }
            Step::Call(call) => {
                let (id, name, parent) = (call.call_id, call.tool, &self.parent);
                out.push(&json!({"type": "TOOL_CALL_START", "toolCallId": id, "toolCallName": name, "parentMessageId": parent}))?;
                out.push(&json!({"type": "TOOL_CALL_ARGS", "toolCallId": id, "delta": call.arguments.as_str()}))?;
                json!({"type": "TOOL_CALL_END", "toolCallId": id})
            }
            Step::Progress(update) => {
                json!({"type": "CUSTOM", "name": "progress", "value": {"toolCallId": update.call_id, "content": update.content}})
            }
            Step::Result { id, result } => json!({
                "type": "TOOL_CALL_RESULT", "messageId": id, "toolCallId": result.call_id, "role": "tool",
                "content": result.content, "metadata": {"status": result.status},
            }),
            Step::Approval(asked) => json!({"type": "CUSTOM", "name": "approval", "value": asked}),
            Step::End(ending) => self.last_event(ending),
        };
        out.push(&event)
    }

    fn retract(&mut self, out: &mut Events) -> Result<(), Fault> {
        #[derive(Serialize)]
        struct Snapshot<'a> {
            r#type: &'a str,
            messages: Vec<&'a Json>,
        }
        self.finish_step(out)?;
        // A client keeps all of its reasoning messages unless the snapshot has one, and would then add to them.
        let emptied =
            self.reasoning.as_ref().map(|id| Json::of(&json!({"id": id, "role": "reasoning", "content": ""})));
        let emptied = emptied.transpose()?;
        out.push(&Snapshot { r#type: "MESSAGES_SNAPSHOT", messages: self.asked.iter().chain(&emptied).collect() })
    }

    fn failure(fault: &Fault) -> impl Serialize {
        json!({"type": "RUN_ERROR", "message": fault.message, "code": fault.code})
    }
}

impl RunEvents {
    fn run_event(&self, kind: &str) -> Value {
        json!({"type": kind, "threadId": self.thread_id, "runId": self.run_id})
    }

    fn finish_step(&mut self, out: &mut Events) -> Result<(), Fault> {
        self.step.take().map_or(Ok(()), |step| out.push(&json!({"type": "STEP_FINISHED", "stepName": step})))
    }

    fn last_event(&self, ending: Ending) -> Value {
        let mut event = self.run_event("RUN_FINISHED");
        match ending {
            Ending::Complete { billing: None, .. } => {}
            Ending::Complete { billing: Some(billing), .. } => {
                let tokens = billing.tokens;
                event["usage"] =
                    json!([{"inputTokens": tokens.r#in, "outputTokens": tokens.out, "totalTokens": tokens.total}]);
            }
            Ending::Cancelled(_) => event["outcome"] = json!({"type": "cancelled"}),
            Ending::Failed { kind, message } => return json!({"type": "RUN_ERROR", "message": message, "code": kind}),
        }
        event
    }
}
