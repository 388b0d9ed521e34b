//! An agent that is defined in Rust and runs in a node inside this program. Its conversation outlives a restart.
//!
//! `cargo run -p fascicle --example embedded`

use fascicle::actors::{Agent, BoxError, Definition, Tool};
use fascicle::engine::scripted::{Scripted, calls, says};
use fascicle::{Node, Settings};
use serde_json::{Map, Value};

fn clerk(model: Scripted) -> Definition {
    let stock = Tool::typed("stock", "Counts the parcels in stock.", |_: Map<String, Value>, _| async { Ok("12") });
    Definition::new("clerk", model).tool(stock)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let data = tempfile::tempdir()?;

    let model = Scripted::new([calls(["stock"]), says("There are 12 parcels.")]);
    let node = Node::start_with(Settings::local(data.path()), [clerk(model)]).await?;
    println!("HTTP and QUIC clients can reach it too, at {}", node.http_url());
    let agent = Agent::start(node.service().clone(), "clerk").await?;
    let ended = agent.prompt("How many parcels are there?").await?.ended().await?;
    println!("{}", ended.text.unwrap_or_default());
    let thread = agent.thread_id().to_owned();
    drop(agent);
    node.shutdown().await;

    let node = Node::start_with(Settings::local(data.path()), [clerk(Scripted::default())]).await?;
    let messages = Agent::open(node.service().clone(), thread).messages().await?;
    println!("After a restart the thread still has its {} messages.", messages.len());
    node.shutdown().await;
    Ok(())
}
