//! Steering, following up, cancelling and continuing.
//!
//! `cargo run -p fascicle-actors --example steering`

use fascicle_actors::engine::scripted::{Scripted, says};
use fascicle_actors::wire::Kind;
use fascicle_actors::{Agent, BoxError, ContextMessage, Definition};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let model = Scripted::new([
        says("Once upon a time").then_hangs(),
        says("A fox found a key."),
        says("The Fox and the Key."),
    ]);
    let agent = Agent::new(Definition::new("writer", model)).await?;

    // Cancel once the answer has begun. What it had said stays in the conversation.
    let mut entries = agent.prompt("Tell a long story.").await?.entries();
    while entries.recv().await.transpose()?.is_some_and(|entry| entry.kind() != Kind::MessageDelta) {}
    println!("streaming: {:?}", agent.state().await?.streaming_message);
    agent.abort().await?;

    // Steering is read before the next model call, and a follow-up when the loop would stop.
    agent.follow_up("Now give it a title.").await?;
    agent.steer("Make it one sentence.").await?;
    agent.continue_run().await?;
    agent.wait_for_idle().await?;

    for message in agent.messages().await? {
        if let ContextMessage::Model(message) = message {
            println!("- {}", message.text());
        }
    }
    Ok(())
}
