//! Three ways to read a run: JSON Lines, batches to a sink, and the bare loop as a stream.
//!
//! `cargo run -p fascicle-actors --example streams`

use std::time::Duration;

use fascicle_actors::engine::Message;
use fascicle_actors::wire::Entry;
use fascicle_actors::{Agent, BoxError, Definition, Sink, agent_loop, async_trait};
use futures_util::TryStreamExt;

struct Audit;

#[async_trait]
impl Sink for Audit {
    async fn deliver(&mut self, entries: Vec<Entry>) -> Result<(), BoxError> {
        eprintln!("audit: a batch of {}", entries.len());
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let agent = Agent::new(Definition::demo()).await?;
    let audit = agent.subscribe().await?.deliver_to(Duration::from_millis(500), Audit);
    agent.prompt("Hello").await?.entries().events().write_jsonl(std::io::stdout()).await?;
    audit.drained().await?;

    let history = vec![Message::user("Hello again").into()];
    let entries: Vec<Entry> = agent_loop(Definition::demo(), history, None).await?.into_stream().try_collect().await?;
    eprintln!("the bare loop wrote {} entries", entries.len());
    Ok(())
}
