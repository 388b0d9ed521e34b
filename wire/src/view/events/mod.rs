//! The `events` view: logged events with dotted types, such as `assistant.delta`. It needs no other entry.

mod types;

pub use types::{Event, EventKind, LoggedEvent, Request, SessionEvent, Status, Timing, Update};

use super::{ABORTED, FAILED};
use crate::payload::{AgentError, Billing, CapsuleOutput, ModelEnd, ModelStart, call_of_command};
use crate::{Entry, Payload};

/// The events that `entry` makes.
pub fn of(entry: Entry) -> impl Iterator<Item = LoggedEvent> {
    let (seq, created_at, request_id) = (entry.time.seq, entry.time.ms, entry.invocation_id.clone());
    let logged = move |event| LoggedEvent { seq, request_id: request_id.clone(), created_at, event };
    session_events(entry).into_iter().map(logged)
}

fn session_events(entry: Entry) -> Vec<SessionEvent> {
    let Entry { id, time, thread_id, payload, billing, .. } = entry;
    let agent = |event| SessionEvent::Agent { event, sdk_timing: Timing { emitted_at: time.ms } };
    let subagent = |update| SessionEvent::Subagent { root_session_id: thread_id.clone(), detach: false, update };
    let ending = |event, status| vec![agent(event), SessionEvent::Request(Request::Result { status })];
    let failure = |status, error, billing| ending(Event::RunFailed { status, error, billing }, status);
    match payload {
        Payload::InputQueued(input) => {
            let queued = (input.joins != Some(true)).then_some(SessionEvent::Request(Request::Queued));
            let accepted =
                Event::InputAccepted { text: input.content, mode: input.mode, attachments: input.attachments };
            queued.into_iter().chain([agent(accepted)]).collect()
        }
        Payload::PathwayComplete(end) => ending(
            Event::RunCompleted { duration_ms: end.duration_ms, billing: end.billing, result: end.result },
            Status::Completed,
        ),
        Payload::PathwayAbort(end) => failure(Status::Cancelled, end.reason, end.billing),
        Payload::PathwayError(end) => failure(Status::Failed, Some(end.error), end.billing),
        Payload::ModelStart(start) => attempt_start(start).into_iter().map(agent).collect(),
        Payload::ModelEnd(end) => attempt_end(end, billing).into_iter().map(agent).collect(),
        Payload::AgentError(error) => errors(&error).map(agent).collect(),
        Payload::SubagentStart(start) => vec![subagent(Update::Started { id: start.id, prompt: start.prompt })],
        Payload::SubagentEntry(child) => {
            let events = child.entry.decode().map(session_events).unwrap_or_default();
            events
                .into_iter()
                .map(|event| subagent(Update::Event { id: child.id.clone(), event: event.into() }))
                .collect()
        }
        Payload::SubagentComplete(end) => {
            vec![subagent(Update::Completed { id: end.id, text: end.text, duration_ms: end.duration_ms })]
        }
        Payload::SubagentError(end) => vec![subagent(Update::Failed { id: end.id, error: end.error })],
        payload => single(id, payload, billing).map(agent).into_iter().collect(),
    }
}

/// The event of an entry that makes at most one.
fn single(item_id: String, payload: Payload, billing: Option<Box<Billing>>) -> Option<Event> {
    let warning = |kind, message| Event::RunError { kind, message, observational: true };
    let kind = payload.kind().name();
    Some(match payload {
        Payload::MessageDelta(delta) => Event::AssistantDelta { item_id, text: delta.content },
        Payload::ThinkingDelta(delta) => Event::ReasoningSummaryDelta { item_id, text: delta.content },
        Payload::AgentMessage(said) => {
            Event::AssistantMessage { item_id, text: said.content, interrupted: said.interrupted, billing }
        }
        Payload::PathwayStart(start) => {
            Event::RunStarted { pathway: start.pathway, agent_version: start.agent_version, parent: start.parent }
        }
        Payload::UserMessage(user) => Event::RunSteered { text: user.content, mode: user.mode? },
        Payload::EngineRetry(retry) => Event::ModelAttemptRetrying {
            attempt: retry.attempt,
            max_attempts: retry.max_attempts,
            delay_ms: retry.delay_ms,
            discards: retry.discards.unwrap_or_default(),
            status: retry.status,
        },
        Payload::ContextCompacted(done) => {
            Event::ModelCompactionCompleted { summary: done.summary, through: done.through }
        }
        Payload::ModelRaw(raw) => Event::ApiEvent { event: raw.event },
        Payload::ToolCall(call) => {
            Event::ToolCall { call_id: call.call_id, tool: call.tool, arguments: call.arguments }
        }
        Payload::ToolResult(result) => Event::ToolResult {
            call_id: result.call_id,
            tool: result.tool,
            result: result.content,
            status: result.status,
            attachments: result.attachments,
            details: result.details,
        },
        Payload::ToolUpdate(update) => Event::ToolNotification {
            call_id: update.call_id,
            text: update.content,
            tool: Some(update.tool),
            command_id: None,
            details: update.details,
            stream: None,
            escalation_id: None,
        },
        Payload::CapsuleStdout(output) => command_output(output, "stdout"),
        Payload::CapsuleStderr(output) => command_output(output, "stderr"),
        Payload::CapsuleEscalating(asked) => Event::ToolNotification {
            call_id: call_id(&asked.command_id),
            text: format!("{}.{} waits for approval", asked.module, asked.r#fn),
            tool: None,
            command_id: Some(asked.command_id),
            details: crate::Json::of(&asked.args).ok(),
            stream: None,
            escalation_id: Some(asked.escalation_id),
        },
        Payload::CapsuleDenied(denied) => warning(kind, format!("{}.{} was denied", denied.module, denied.r#fn)),
        Payload::ProcDenied(denied) => warning(kind, denied.error),
        Payload::WorkspaceMoved(moved) => warning(kind, moved.error?),
        _ => return None,
    })
}

fn command_output(output: CapsuleOutput, stream: &'static str) -> Event {
    Event::ToolNotification {
        call_id: call_id(&output.command_id),
        text: output.data,
        tool: None,
        command_id: Some(output.command_id),
        details: None,
        stream: Some(stream),
        escalation_id: None,
    }
}

fn call_id(command_id: &str) -> String {
    call_of_command(command_id).unwrap_or(command_id).to_owned()
}

fn attempt_start(start: ModelStart) -> Vec<Event> {
    let ModelStart { attempt, provider, model, compaction, .. } = start;
    match attempt {
        _ if compaction == Some(true) => vec![Event::ModelCompactionStarted { attempt }],
        ..=1 => vec![Event::ModelCallStarted { provider, model }, Event::ModelAttemptStarted { attempt }],
        _ => vec![Event::ModelAttemptStarted { attempt }],
    }
}

fn attempt_end(end: ModelEnd, billing: Option<Box<Billing>>) -> Vec<Event> {
    let ModelEnd { attempt, stop_reason, error, compaction, unreachable, .. } = end;
    let connection =
        (unreachable == Some(true)).then(|| Event::ModelConnectionFailed { attempt, error: error.clone() });
    let outcome = match (&*stop_reason, compaction == Some(true)) {
        (FAILED | ABORTED, true) => Some(Event::ModelCompactionFailed { attempt, error }),
        // `context:compacted` follows, with the summary.
        (_, true) => None,
        // The call fails with its `engine:error`, if no retry follows.
        (FAILED, false) => Some(Event::ModelAttemptFailed { attempt, error, billing }),
        (ABORTED, false) => {
            Some(Event::ModelCallFailed { error: error.unwrap_or_else(|| "cancelled".into()), billing })
        }
        (_, false) => Some(Event::ModelCallCompleted { attempt, stop_reason, billing }),
    };
    connection.into_iter().chain(outcome).collect()
}

fn errors(error: &AgentError) -> impl Iterator<Item = Event> {
    let message = error.message().to_owned();
    let call = matches!(error, AgentError::Engine { .. })
        .then(|| Event::ModelCallFailed { error: message.clone(), billing: None });
    // A failed command becomes a tool's result, which the model reads.
    let observational = matches!(error, AgentError::Capsule { .. });
    call.into_iter().chain([Event::RunError { kind: error.kind(), message, observational }])
}
