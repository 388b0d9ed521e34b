//! The agent loop as a library. It runs on the same actors as in a node, so there is one loop for both.

mod agent;
mod delivery;
mod entries;
mod host;

use fascicle_wire::Fault;
use fascicle_wire::api::SendMessage;

pub use self::agent::{Agent, Prompted};
pub use self::delivery::{Delivery, Sink};
pub use self::entries::{Entries, Shape};
pub use self::host::{Host, Local};
use crate::{ContextMessage, Definition};

/// Runs one invocation on `history` and gives its entries. Without a `prompt` it continues from the history's last
/// message. Dropping the entries stops it.
pub async fn agent_loop(
    definition: Definition,
    history: Vec<ContextMessage>,
    prompt: Option<SendMessage>,
) -> Result<Entries, Fault> {
    let agent = Agent::new(definition).await?;
    if !history.is_empty() {
        agent.import(history).await?;
    }
    let prompted = match prompt {
        Some(prompt) => agent.prompt(prompt).await?,
        None => agent.continue_run().await?,
    };
    Ok(prompted.entries())
}
