//! What `ask` and `chat` share.

use anyhow::{Context, bail};
use clap::Args;
use fascicle_client::{Client, path_segment};
use fascicle_wire::api::CreateThread;
use fascicle_wire::{Entry, Payload};
use serde::de::IgnoredAny;
use serde_json::json;

use super::terminal;
use crate::http::ShownThread;

// No doc comment: it would replace the help of each command that has this.
#[derive(Args)]
pub struct WhichThread {
    /// Go on in the thread with this id, rather than in a new one
    #[arg(long, value_name = "ID", conflicts_with = "name")]
    pub thread: Option<String>,

    /// Go on in the agent's thread with this name, which is created if need be
    #[arg(long)]
    name: Option<String>,
}

impl WhichThread {
    pub async fn open(&self, client: &Client, agent: &str) -> anyhow::Result<String> {
        let id = match &self.thread {
            Some(id) => id.clone(),
            None => {
                let create = CreateThread { agent: Some(agent.into()), name: self.name.clone(), ..Default::default() };
                client.create_thread(&create).await?
            }
        };
        if self.thread.is_none() && self.name.is_none() {
            return Ok(id);
        }
        let ShownThread { info, held } = client.get(&format!("/v1/threads/{}", path_segment(&id))).await?;
        match info.agent {
            Some(owner) if owner != agent => bail!("the thread {id} belongs to the agent {owner}; ask that one"),
            _ if info.closed && self.name.is_some() => {
                bail!("the thread {id}, which has that name, is closed; `fascicle delete {id}` frees the name")
            }
            _ if info.closed => bail!("the thread {id} is closed; read it with `fascicle tail`, or start another"),
            _ if held => {
                terminal::note(format_args!("(the thread is held, and answers after `fascicle release {id}`)"))
            }
            _ => {}
        }
        Ok(id)
    }
}

pub async fn cancel(client: &Client, thread: &str, invocation: &str) -> anyhow::Result<()> {
    let path = format!("/v1/threads/{}/cancel", path_segment(thread));
    client.post::<IgnoredAny>(&path, &json!({"invocationId": invocation})).await.map(drop).context("cannot cancel")
}

/// Prints an agent's messages, each once.
#[derive(Default)]
pub struct Speech {
    /// The message whose deltas are being printed.
    streaming: Option<String>,
    is_mid_line: bool,
}

impl Speech {
    pub fn print(&mut self, entry: &Entry) -> anyhow::Result<()> {
        match &entry.payload {
            Payload::MessageDelta(delta) => {
                self.streaming = Some(entry.id.clone());
                self.write(&delta.content)
            }
            Payload::AgentMessage(message) => {
                if self.streaming.take().as_ref() != Some(&entry.id) {
                    self.write(&message.content)?;
                }
                self.end_line()
            }
            Payload::EngineRetry(_) if self.streaming.take().is_some() => {
                self.end_line().map(|()| terminal::note("(the model was cut off; its answer starts again)"))
            }
            _ => Ok(()),
        }
    }

    pub fn end_line(&mut self) -> anyhow::Result<()> {
        if self.is_mid_line { self.write("\n") } else { Ok(()) }
    }

    fn write(&mut self, text: &str) -> anyhow::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        self.is_mid_line = !text.ends_with('\n');
        terminal::write(terminal::safe(text).as_bytes())
    }
}
