//! `axon` and `$engine`. Each call is a nested invocation, followed through the log.

use fascicle_capsule::Reply;
use fascicle_wire::api::SendMessage;
use fascicle_wire::journal::Read;
use fascicle_wire::{Entry, Filter, Json, Payload};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Command, SCRIPT_PREFIX, arguments, text};
use crate::{Ended, Ending, Nest};

/// How much of an invocation's entries `axon.request` returns. The latest are kept.
const MAX_ENTRIES_BYTES: usize = 8 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RequestOptions {
    policy: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EngineOptions {
    system: Option<String>,
}

pub(super) async fn axon(command: &Command, method: &str, args: Vec<Value>, reply: &Reply) -> Result<Value, String> {
    if method == "run" {
        let (script, args): (String, Value) = arguments(args)?;
        let (pathway, input) = (Some(format!("{SCRIPT_PREFIX}{script}")), Some(Json::of(&args).map_err(text)?));
        let nest = Nest { message: SendMessage { pathway, input, ..SendMessage::default() }, ..Nest::default() };
        return Ok(Followed::start(command, nest, false).await?.finish().await?.1);
    }
    let (prompt, RequestOptions { policy }): (String, RequestOptions) = arguments(args)?;
    let policy = policy.map(|policy| Json::of(&policy)).transpose().map_err(text)?;
    let nest = Nest { message: SendMessage { policy, ..command.mask(&prompt).into() }, ..Nest::default() };
    let mut followed = Followed::start(command, nest, method == "stream").await?;
    let (mut kept, mut bytes) = (std::collections::VecDeque::new(), 0);
    while let Some(entries) = followed.next().await? {
        for entry in entries.iter().map(|entry| json!(entry)) {
            if method == "stream" {
                reply.item(entry).await;
                continue;
            }
            kept.push_back((entry.to_string().len(), entry));
            bytes += kept.back().map_or(0, |(size, _)| *size);
            while bytes > MAX_ENTRIES_BYTES {
                bytes -= kept.pop_front().map_or(0, |(size, _)| size);
            }
        }
    }
    let entries: Vec<_> = kept.into_iter().map(|(_, entry)| entry).collect();
    Ok(json!({ "text": followed.finish().await?.0, "entries": entries }))
}

pub(super) async fn engine(command: &Command, method: &str, args: Vec<Value>, reply: &Reply) -> Result<Value, String> {
    let (name, prompt, EngineOptions { system }): (Option<String>, String, EngineOptions) = arguments(args)?;
    let mut agent = crate::Definition::clone(&command.invocation().agent());
    if let Some(name) = name {
        if let Err(error) = agent.named_engine(&name) {
            command.invocation().stop(Ending::Error(error.clone()));
            return Err(error.message().to_owned());
        }
        (agent.engine, agent.model) = (name, None);
    }
    (agent.system_prompt, agent.tools, agent.hooks) = (system.unwrap_or_default().into(), Vec::new(), Vec::new());
    let nest = Nest { message: command.mask(&prompt).into(), agent: Some(agent), isolated: true };
    let mut followed = Followed::start(command, nest, true).await?;
    let mut has_streamed = false;
    while let Some(entries) = if method == "stream" { followed.next().await? } else { None } {
        for entry in entries {
            match entry.payload {
                Payload::MessageDelta(delta) => {
                    has_streamed = true;
                    reply.item(delta.content.into()).await;
                }
                // Text that the code has read cannot be taken back.
                Payload::EngineRetry(_) if has_streamed => return Err("the engine's stream broke off".to_owned()),
                _ => {}
            }
        }
    }
    Ok(json!({ "text": followed.finish().await?.0 }))
}

/// A nested invocation and a cursor into its entries. The command's time does not run meanwhile.
struct Followed<'a> {
    nested: crate::Nested,
    read: Option<Read>,
    _pause: super::command::Pause<'a>,
}

impl<'a> Followed<'a> {
    async fn start(command: &'a Command, nest: Nest, with_deltas: bool) -> Result<Self, String> {
        let (invocation, _pause) = (command.invocation(), command.pause());
        let after = invocation.thread().committed().await.map_err(text)?;
        let nested = invocation.nest(nest).map_err(text)?;
        let filter = Filter {
            without_deltas: !with_deltas,
            invocation: Some(nested.invocation.id().to_owned()),
            ..Filter::default()
        };
        let read =
            Read { thread: invocation.thread().id().to_owned(), after, filter, max_entries: 256, max_bytes: 1 << 20 };
        Ok(Self { nested, read: Some(read), _pause })
    }

    /// `None` after its ending.
    async fn next(&mut self) -> Result<Option<Vec<Entry>>, String> {
        let (journal, Some(read)) = (self.nested.invocation.thread().journal(), &mut self.read) else {
            return Ok(None);
        };
        journal.wait_past(&read.thread, read.after).await.map_err(text)?;
        let slice = journal.read(read.clone()).await.map_err(text)?;
        let entries = slice.runs.iter().flat_map(|run| run.entries(&read.thread));
        let entries = entries.collect::<Result<Vec<_>, _>>().map_err(text)?;
        read.after = slice.through;
        if slice.closed || entries.iter().any(|entry| entry.kind().is_ending()) {
            self.read = None;
        }
        Ok(Some(entries))
    }

    /// Its last answer and its result.
    async fn finish(self) -> Result<(String, Value), String> {
        let Ended { ending, text: answer, .. } = self.nested.ended().await.map_err(text)?;
        match ending {
            Ending::Complete { result } => Ok((answer.unwrap_or_default(), json!(result))),
            Ending::Abort { reason } => Err(reason.unwrap_or_else(|| "the request was cancelled".to_owned())),
            Ending::Error(error) => Err(error.message().to_owned()),
        }
    }
}
