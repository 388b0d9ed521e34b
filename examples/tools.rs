//! An agent with a typed tool, alone in this process.
//!
//! `cargo run -p fascicle-actors --example tools` uses a scripted model. Give it an agent's folder to use a real one.

use std::io::Write;

use fascicle_actors::engine::scripted::{Scripted, call, says};
use fascicle_actors::wire::Payload;
use fascicle_actors::{Agent, BoxError, Definition, Tool, ToolContext};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize, JsonSchema)]
struct Count {
    /// The text whose words are counted.
    text: String,
}

async fn count_words(arguments: Count, call: ToolContext) -> Result<String, BoxError> {
    call.update("counting", None).await;
    Ok(arguments.text.split_whitespace().count().to_string())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let script = [call("count_words", json!({ "text": "to be or not to be" })), says("It has six words.")];
    let definition = match std::env::args_os().nth(1) {
        Some(folder) => Definition::load(folder)?,
        None => Definition::new("counter", Scripted::new(script)).system("Use your tools to count."),
    };
    let tool = Tool::typed("count_words", "Counts the words in a text.", count_words).idempotent();
    let agent = Agent::new(definition.tool(tool)).await?;

    let prompted = agent.prompt("How many words are in \"to be or not to be\"?").await?;
    let mut entries = prompted.entries();
    while let Some(entry) = entries.recv().await {
        match entry?.payload {
            Payload::MessageDelta(delta) => print!("{}", delta.content),
            Payload::ToolCall(call) => println!("> {}({})", call.tool, call.arguments.as_str()),
            Payload::ToolResult(result) => println!("< {}", result.content),
            Payload::AgentError(error) => return Err(error.message().into()),
            _ => {}
        }
        std::io::stdout().flush()?;
    }
    let billing = prompted.ended().await?.billing.unwrap_or_default();
    println!("\n{} model calls, {} tokens", billing.calls, billing.tokens.total);
    Ok(())
}
