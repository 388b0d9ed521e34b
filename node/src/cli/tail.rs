use clap::Args;
use fascicle_client::{SubscribeOptions, Update};
use fascicle_wire::{Filter, Payload, Projection, Run, View, json};
use serde::Deserialize;
use serde::de::{IntoDeserializer, value};

use super::target::Target;
use super::terminal;

/// Prints a thread's entries, and then each new one. It goes on from its place when a node restarts
#[derive(Args)]
pub struct Tail {
    /// The thread's id
    thread: String,

    /// Start after the entry with this seq
    #[arg(long, value_name = "N", default_value_t = 0)]
    after: u64,

    /// entries, events or agent. The last two are always JSON
    #[arg(long, value_name = "VIEW", default_value = "entries", value_parser = view)]
    view: View,

    /// Print each value as one line of JSON
    #[arg(long)]
    json: bool,

    /// Stop at the last stored entry
    #[arg(long)]
    no_follow: bool,

    /// Leave out the deltas, which their final entry repeats
    #[arg(long)]
    no_deltas: bool,

    /// Print only the entries of this invocation
    #[arg(long, value_name = "ID")]
    invocation: Option<String>,

    /// Follow its subagents too. Each line then starts with its thread's id
    #[arg(long, conflicts_with_all = ["view", "invocation"])]
    tree: bool,

    #[command(flatten)]
    target: Target,
}

impl Tail {
    pub async fn run(self) -> anyhow::Result<()> {
        let filter =
            Filter { without_deltas: self.no_deltas, invocation: self.invocation.clone(), ..Filter::default() };
        let projection = Projection { view: self.view, filter };
        let options = SubscribeOptions { after: self.after, follow: !self.no_follow, projection, ..Default::default() };
        if self.tree {
            return self.follow_tree(options).await;
        }
        let mut subscription = self.target.connect().await?.subscribe(&self.thread, options).await?;
        while let Some(update) = subscription.next_update().await {
            match update? {
                Update::Entries(run) => terminal::write(self.render(&run)?)?,
                Update::Lines(lines) => terminal::write(lines)?,
            }
        }
        Ok(())
    }

    async fn follow_tree(&self, options: SubscribeOptions) -> anyhow::Result<()> {
        let client = self.target.connect().await?;
        let mut tree = client.subscribe_tree(&self.thread, &self.after.to_string(), options).await?;
        while let Some(entry) = tree.next().await.transpose()? {
            if self.json {
                terminal::json_lines([entry])?;
            } else {
                let line = plain(entry.time.seq, entry.time.ms, &entry.payload)?;
                terminal::line(format_args!("{}  {line}", entry.thread_id))?;
            }
        }
        Ok(())
    }

    fn render(&self, run: &Run) -> anyhow::Result<Vec<u8>> {
        let mut out = Vec::new();
        for (seq, record) in run.iter() {
            if self.json {
                record.write_json(&mut out, &self.thread, seq)?;
            } else {
                out.extend(plain(seq, record.ms(), &record.to_new_entry()?.payload)?.bytes());
            }
            out.push(b'\n');
        }
        Ok(out)
    }
}

fn plain(seq: u64, ms: u64, payload: &Payload) -> anyhow::Result<String> {
    let (time, kind) = (terminal::time(ms), payload.kind().name());
    Ok(format!("{seq:>6}  {time}  {kind:<26} {}", terminal::safe(&json::to_line(payload)?)))
}

fn view(name: &str) -> Result<View, value::Error> {
    View::deserialize(name.to_lowercase().into_deserializer())
}
