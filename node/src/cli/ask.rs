use std::io::{IsTerminal, Read};

use anyhow::{Context, bail};
use clap::Args;
use fascicle_client::{SubscribeOptions, Subscription};
use fascicle_wire::{Filter, Payload, Projection};

use super::talk::{Speech, WhichThread, cancel};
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

    #[command(flatten)]
    which: WhichThread,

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
        let thread = self.which.open(&client, &self.agent).await?;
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
            tokio::select! {
                cancelled = cancel(&client, &thread, &accepted.invocation_id) => cancelled?,
                _ = tokio::signal::ctrl_c() => {}
            }
        }
        printer.speech.end_line()?;
        if result.is_ok() && self.which.thread.is_none() && std::io::stdout().is_terminal() {
            terminal::note(format_args!("(thread {thread})"));
        }
        result
    }
}

/// Prints an invocation.
#[derive(Default)]
struct Printer {
    json: bool,
    speech: Speech,
    has_ended: bool,
}

impl Printer {
    async fn follow(&mut self, mut entries: Subscription) -> anyhow::Result<()> {
        while let Some(entry) = entries.next().await {
            let entry = entry?;
            self.has_ended = entry.kind().is_ending();
            if self.json {
                terminal::json_lines([&entry])?;
            } else {
                self.speech.print(&entry)?;
            }
            match entry.payload {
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
}
