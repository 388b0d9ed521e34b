use clap::Args;
use fascicle_client::{SubscribeOptions, Update};
use fascicle_wire::{Filter, Projection, Run, View, json};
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

    #[command(flatten)]
    target: Target,
}

impl Tail {
    pub async fn run(self) -> anyhow::Result<()> {
        let filter =
            Filter { without_deltas: self.no_deltas, invocation: self.invocation.clone(), ..Filter::default() };
        let projection = Projection { view: self.view, filter };
        let options = SubscribeOptions { after: self.after, follow: !self.no_follow, projection, ..Default::default() };
        let mut subscription = self.target.connect().await?.subscribe(&self.thread, options).await?;
        while let Some(update) = subscription.next_update().await {
            match update? {
                Update::Entries(run) => terminal::write(self.render(&run)?)?,
                Update::Lines(lines) => terminal::write(lines)?,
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
                let payload = record.to_new_entry()?.payload;
                out.extend(format!("{seq:>6}  {}  {:<26}", terminal::time(record.ms()), payload.kind().name()).bytes());
                out.push(b' ');
                out.extend(terminal::safe(&json::to_line(&payload)?).bytes());
            }
            out.push(b'\n');
        }
        Ok(out)
    }
}

fn view(name: &str) -> Result<View, value::Error> {
    View::deserialize(name.to_lowercase().into_deserializer())
}
