use std::io::Write;

use anyhow::{Context, anyhow, bail};
use clap::{Args, Command, FromArgMatches};
use fascicle_actors::capsule::SCRIPT_PREFIX;
use fascicle_client::{SubscribeOptions, Subscription};
use fascicle_wire::api::{CreateThread, SendMessage};
use fascicle_wire::{Fault, Json, Payload};
use serde_json::{Map, Value};

use super::target::Target;
use super::terminal;

/// Runs one of an agent's scripts, and prints its output and its result. Ctrl-C cancels it
#[derive(Args)]
#[command(after_help = "Example:\n  fascicle run helper hello --name Ada")]
pub struct Run {
    /// The agent's name
    agent: String,

    /// The name of a file in its scripts folder
    script: String,

    /// The script's arguments, as --NAME VALUE. A --NAME with no value is true
    #[arg(allow_hyphen_values = true, value_name = "--ARG VALUE")]
    args: Vec<String>,

    #[command(flatten)]
    target: Target,
}

impl Run {
    pub async fn run(mut self) -> anyhow::Result<()> {
        let input = Some(Json::of(&self.arguments()?)?);
        let script = self.script.trim_start_matches("scripts/").trim_end_matches(".ts");
        let (route, client) = (format!("{SCRIPT_PREFIX}{script}"), self.target.connect().await?);
        let name = Some(crate::http::thread_label(&route));
        let wish = CreateThread { agent: Some(self.agent), name, idle_timeout_s: Some(300), ..Default::default() };
        let thread = client.create_thread(&wish).await?;
        let accepted = client.send(&thread, &SendMessage { pathway: Some(route), input, ..Default::default() }).await?;
        let entries = client.subscribe(&thread, SubscribeOptions::default()).await?;
        let result = tokio::select! {
            result = follow(entries, &accepted.invocation_id) => result,
            _ = tokio::signal::ctrl_c() => Err(anyhow!("cancelled")),
        };
        if !result.as_ref().is_err_and(|error| error.is::<Fault>()) {
            client.close(&thread).await?;
        }
        result
    }

    /// The flags that name the node may stand among the script's own.
    fn arguments(&mut self) -> anyhow::Result<Map<String, Value>> {
        let (mut arguments, mut words) = (Map::new(), self.args.iter().peekable());
        let targets = Target::augment_args_for_update(Command::new("run").no_binary_name(true));
        while let Some(word) = words.next() {
            let flag = word.strip_prefix("--").filter(|flag| !flag.is_empty());
            let flag = flag.with_context(|| format!("expected --NAME VALUE, not {word:?}"))?;
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None => (flag, words.next_if(|next| !next.starts_with("--")).map(String::as_str)),
            };
            if targets.get_arguments().any(|argument| argument.get_long() == Some(name)) {
                let value = value.with_context(|| format!("--{name} needs a value"))?;
                self.target
                    .update_from_arg_matches(&targets.clone().try_get_matches_from([format!("--{name}={value}")])?)?;
            } else if arguments.insert(name.to_owned(), value.map_or(Value::Bool(true), Value::from)).is_some() {
                bail!("--{name} is given twice");
            }
        }
        Ok(arguments)
    }
}

async fn follow(mut entries: Subscription, invocation: &str) -> anyhow::Result<()> {
    while let Some(entry) = entries.next().await {
        let entry = entry?;
        match entry.payload {
            Payload::CapsuleEscalating(asked) => {
                terminal::note(format_args!("(waiting for `fascicle approve {}`)", asked.escalation_id));
            }
            // What the model does inside a request is not the script's output.
            _ if entry.invocation_id.as_deref() != Some(invocation) => {}
            Payload::CapsuleStdout(output) => terminal::write(terminal::safe(&output.data).as_bytes())?,
            Payload::CapsuleStderr(output) => std::io::stderr().write_all(terminal::safe(&output.data).as_bytes())?,
            Payload::PathwayComplete(complete) => {
                let Some(result) = complete.result else { return Ok(()) };
                let text = result.decode().unwrap_or_else(|_| result.as_str().to_owned());
                return terminal::write(format!("{}\n", terminal::safe(&text)));
            }
            Payload::PathwayAbort(abort) => bail!("cancelled: {}", abort.reason.as_deref().unwrap_or("no reason")),
            Payload::PathwayError(failure) => bail!("{}", failure.error),
            _ => {}
        }
    }
    bail!("the thread was closed before the script ended")
}
