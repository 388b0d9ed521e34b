use std::io::{IsTerminal, Read};

use anyhow::{Context, bail};
use clap::Args;
use fascicle_client::{Client, SubscribeOptions, Subscription, path_segment};
use fascicle_wire::api::CreateThread;
use fascicle_wire::{Filter, Payload, Projection};
use serde::de::IgnoredAny;
use serde_json::json;

use super::target::Target;
use super::terminal;

/// Sends a message to an agent, and streams the answer to stdout. Ctrl-C cancels it
#[derive(Args)]
#[command(after_help = "Examples:\n  fascicle ask demo hello\n  git diff | fascicle ask reviewer - --name review")]
pub struct Ask {
    /// The agent's name. Every node has `demo`
    agent: String,

    /// The message, or - to read it from stdin
    #[arg(required = true)]
    text: Vec<String>,

    /// Go on in the thread with this id, rather than in a new one
    #[arg(long, value_name = "ID", conflicts_with = "name")]
    thread: Option<String>,

    /// Go on in the agent's thread with this name, which is created if need be
    #[arg(long)]
    name: Option<String>,

    /// Print each entry of the invocation as one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: Target,
}

impl Ask {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut text = self.text.join(" ");
        if text == "-" {
            text.clear();
            std::io::stdin().read_to_string(&mut text).context("cannot read the message from stdin")?;
        }
        let client = self.target.connect().await?;
        let thread = self.thread(&client).await?;
        let accepted = client.send(&thread, &text.into()).await?;
        let filter = Filter { invocation: Some(accepted.invocation_id.clone()), ..Filter::default() };
        let projection = Projection { filter, ..Projection::default() };
        let options = SubscribeOptions { after: accepted.seq - 1, projection, ..SubscribeOptions::default() };
        let mut printer = Printer { json: self.json, ..Printer::default() };
        let result = tokio::select! {
            result = async { printer.follow(client.subscribe(&thread, options).await?).await } => result,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("cancelled")),
        };
        if !printer.has_ended && !result.as_ref().is_err_and(|error| error.is::<fascicle_wire::Fault>()) {
            // Nobody is left to read the answer, and it would go on costing money.
            let path = format!("/v1/threads/{}/cancel", path_segment(&thread));
            let body = json!({"invocationId": accepted.invocation_id});
            tokio::select! {
                cancelled = client.post::<IgnoredAny>(&path, &body) => cancelled.map(drop).context("cannot cancel")?,
                _ = tokio::signal::ctrl_c() => {}
            }
        }
        printer.end_line()?;
        if result.is_ok() && self.thread.is_none() && std::io::stdout().is_terminal() {
            terminal::note(format_args!("(thread {thread})"));
        }
        result
    }

    async fn thread(&self, client: &Client) -> anyhow::Result<String> {
        let Some(id) = &self.thread else {
            let create =
                CreateThread { agent: Some(self.agent.clone()), name: self.name.clone(), ..Default::default() };
            return Ok(client.create_thread(&create).await?);
        };
        match client.thread(id).await?.agent {
            Some(agent) if agent != self.agent => bail!("the thread {id} belongs to the agent {agent}; ask that one"),
            _ => Ok(id.clone()),
        }
    }
}

/// Prints an invocation's messages, each once.
#[derive(Default)]
struct Printer {
    json: bool,
    /// The message whose deltas are being printed.
    streaming: Option<String>,
    is_mid_line: bool,
    has_ended: bool,
}

impl Printer {
    async fn follow(&mut self, mut entries: Subscription) -> anyhow::Result<()> {
        while let Some(entry) = entries.next().await {
            let entry = entry?;
            self.has_ended = entry.kind().is_ending();
            if self.json {
                terminal::json_lines([&entry])?;
            }
            match entry.payload {
                Payload::MessageDelta(delta) => {
                    self.streaming = Some(entry.id);
                    self.print(&delta.content)?;
                }
                Payload::AgentMessage(message) => {
                    if self.streaming.take() != Some(entry.id) {
                        self.print(&message.content)?;
                    }
                    self.end_line()?;
                }
                Payload::EngineRetry(_) if self.streaming.take().is_some() => {
                    self.end_line()?;
                    terminal::note("(the model was cut off; its answer starts again)");
                }
                Payload::CapsuleEscalating(asked) => {
                    terminal::note(format_args!("(waiting for `fascicle approve {}`)", asked.escalation_id));
                }
                Payload::PathwayComplete(_) => return Ok(()),
                Payload::PathwayAbort(abort) => bail!("cancelled: {}", abort.reason.as_deref().unwrap_or("no reason")),
                Payload::PathwayError(failure) => bail!("{}", failure.error),
                _ => {}
            }
        }
        self.has_ended = true;
        bail!("the thread was closed before it answered")
    }

    fn print(&mut self, text: &str) -> anyhow::Result<()> {
        if self.json || text.is_empty() {
            return Ok(());
        }
        self.is_mid_line = !text.ends_with('\n');
        terminal::write(terminal::safe(text).as_bytes())
    }

    fn end_line(&mut self) -> anyhow::Result<()> {
        if self.is_mid_line { self.print("\n") } else { Ok(()) }
    }
}
