//! Asks an agent one question while many QUIC connections watch, and checks that they all saw what was stored.
//!
//! ```sh
//! cargo run -p fascicle-client --example audience -- DATA_FOLDER demo 1000 "Hello"
//! ```

use std::error::Error;

use fascicle_client::wire::api::CreateThread;
use fascicle_client::wire::{Entry, Fault, Kind, Payload};
use fascicle_client::{Client, Connector, SubscribeOptions, Subscription};
use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, data, agent, count, question]: [String; 5] = Vec::from_iter(std::env::args())
        .try_into()
        .map_err(|_| "usage: audience DATA_FOLDER AGENT SUBSCRIBERS QUESTION")?;
    let (access, connector) = (Client::access(data)?, Connector::new());
    let asker = connector.connect(&access).await?;
    let thread = asker.create_thread(&CreateThread { agent: Some(agent), ..CreateThread::default() }).await?;

    let mut audience = JoinSet::new();
    for _ in 0..count.parse()? {
        let client = connector.connect(&access).await?;
        audience.spawn(until_the_ending(client.subscribe(&thread, SubscribeOptions::default()).await?));
    }
    asker.send(&thread, &question.into()).await?;
    let seen = audience.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;

    let stored = until_the_ending(asker.subscribe(&thread, SubscribeOptions::default()).await?).await?;
    if seen.iter().any(|entries| *entries != stored) {
        return Err("a subscriber saw other entries than were stored".into());
    }
    let deltas = stored.iter().filter(|entry| entry.kind() == Kind::MessageDelta).count();
    println!("{} subscribers saw the same {} entries, {deltas} of them deltas", seen.len(), stored.len());
    for entry in stored {
        match entry.payload {
            Payload::AgentMessage(message) => println!("answer: {:?}", message.content),
            Payload::AgentError(error) => return Err(error.message().into()),
            _ => {}
        }
    }
    Ok(())
}

async fn until_the_ending(mut subscription: Subscription) -> Result<Vec<Entry>, Fault> {
    let mut entries: Vec<Entry> = Vec::new();
    while entries.last().is_none_or(|last| !last.kind().is_ending())
        && let Some(entry) = subscription.next().await
    {
        entries.push(entry?);
    }
    Ok(entries)
}
