use clap::Args;
use fascicle_client::path_segment;

use super::target::Target;
use super::terminal;
use crate::http::{ShownThread, ShownThreads};

const PAGE: u32 = 1000;

/// Lists the threads, the most recently active last
#[derive(Args)]
pub struct Threads {
    /// Print each thread as one line of JSON, in the order of their ids
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: Target,
}

impl Threads {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.target.connect().await?;
        let (mut threads, mut after) = (Vec::new(), String::new());
        loop {
            let page: ShownThreads = client.get(&format!("/v1/threads?holds=true&limit={PAGE}{after}")).await?;
            if self.json {
                terminal::json_lines(&page.threads)?
            } else {
                threads.extend(page.threads)
            }
            if !page.has_more {
                break;
            }
            after = format!("&after={}", path_segment(&page.next_cursor.unwrap_or_default()));
        }
        if self.json {
            return Ok(());
        }
        // The newest end up next to the prompt.
        threads.sort_by_key(|thread| thread.info.updated_ms);
        terminal::table(["ID", "AGENT", "NAME", "ENTRIES", "UPDATED", "STATE"], threads.into_iter().map(row))
    }
}

fn row(ShownThread { info: thread, held }: ShownThread) -> [String; 6] {
    let [agent, name] = [thread.agent, thread.name].map(|text| text.unwrap_or_else(|| "-".into()));
    let state = if thread.closed {
        "closed"
    } else if held {
        "held"
    } else {
        "open"
    };
    [thread.id, agent, name, thread.seq.to_string(), terminal::time(thread.updated_ms), state.into()]
}
