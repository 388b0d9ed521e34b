//! Hooks that block a tool call, and show the model a custom message.
//!
//! `cargo run -p fascicle-actors --example hooks`

use fascicle_actors::engine::Message;
use fascicle_actors::engine::scripted::{Scripted, call, says};
use fascicle_actors::wire::Json;
use fascicle_actors::wire::api::SendMessage;
use fascicle_actors::wire::payload::Custom;
use fascicle_actors::{
    Agent, BoxError, ContextMessage, Definition, Halt, Hooks, Invocation, Tool, ToolContext, async_trait,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize, JsonSchema)]
struct Refund {
    dollars: u32,
}

struct Rules;

#[async_trait]
impl Hooks for Rules {
    async fn before_tool_call(&self, call: &ToolContext, arguments: &mut Value) -> Result<(), BoxError> {
        if call.tool == "refund" && arguments["dollars"].as_u64() > Some(100) {
            return Err("Refunds above $100 need a manager.".into());
        }
        Ok(())
    }

    async fn convert_to_llm(&self, _: &Invocation, messages: &mut Vec<ContextMessage>) -> Result<(), Halt> {
        for message in messages {
            if let ContextMessage::Custom(custom) = message {
                *message = Message::user(format!("[{}] {}", custom.name, custom.data.as_str())).into();
            }
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let model = Scripted::new([call("refund", json!({ "dollars": 500 })), says("I have asked a manager.")]);
    let refund = Tool::typed("refund", "Refunds an order.", |refund: Refund, _| async move {
        Ok(format!("Refunded ${}.", refund.dollars))
    });
    let agent = Agent::new(Definition::new("support", model.clone()).tool(refund).hooks(Rules)).await?;

    let ticket = Custom { name: "ticket".into(), data: Json::of(&json!({ "wants": 500 }))?, ..Custom::default() };
    let ended = agent.prompt(SendMessage { custom: Some(ticket), ..SendMessage::default() }).await?.ended().await?;

    for message in model.requests().iter().skip(1).flat_map(|request| &request.messages) {
        println!("the model read: {:?}", message.text());
    }
    println!("and said: {}", ended.text.unwrap_or_default());
    Ok(())
}
