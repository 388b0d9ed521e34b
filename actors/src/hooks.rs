//! Where a program steps into the agent loop.

use std::sync::Arc;

use async_trait::async_trait;
use fascicle_engine::{Message, Secret};
use fascicle_wire::api::SendMessage;
use fascicle_wire::payload::{Custom, InputQueued};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{BoxError, Halt, Invocation, ToolContext, ToolOutput};

/// A message of a conversation. Cloning it copies a pointer.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum ContextMessage {
    /// The model does not see it unless a hook converts it. In JSON it is `{"custom": {...}}`.
    Custom(Arc<Custom>),
    #[serde(untagged)]
    Model(Arc<Message>),
}

// Derived untagged forms cannot hold free-form JSON.
impl<'de> Deserialize<'de> for ContextMessage {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Either {
            custom: Option<Arc<Custom>>,
        }
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let message = match serde_json::from_str(raw.get()).map_err(D::Error::custom)? {
            Either { custom: Some(custom) } => Ok(Self::Custom(custom)),
            Either { custom: None } => serde_json::from_str(raw.get()).map(Self::Model),
        };
        message.map_err(D::Error::custom)
    }
}

impl From<Message> for ContextMessage {
    fn from(message: Message) -> Self {
        Self::Model(Arc::new(message))
    }
}

/// Every hook does nothing by default, and none of them changes the stored history.
///
/// After a restart the hooks of a step that had not finished run again.
#[async_trait]
#[allow(unused_variables)]
pub trait Hooks: Send + Sync {
    /// Middleware: runs before any pathway's handler, which an error keeps from running.
    async fn before_invocation(&self, invocation: &Invocation, input: &InputQueued) -> Result<(), Halt> {
        Ok(())
    }

    /// Prunes or adds to the messages of one model call.
    async fn transform_context(&self, invocation: &Invocation, messages: &mut Vec<ContextMessage>) -> Result<(), Halt> {
        Ok(())
    }

    /// Turns custom messages into ones that the model reads. Those that are left are dropped.
    async fn convert_to_llm(&self, invocation: &Invocation, messages: &mut Vec<ContextMessage>) -> Result<(), Halt> {
        Ok(())
    }

    /// Text to put last in one model call, behind the prefix that providers cache.
    async fn last_block(&self, invocation: &Invocation) -> Option<String> {
        None
    }

    /// A key for one attempt, in place of the engine's own.
    async fn get_api_key(&self, invocation: &Invocation, provider: &str) -> Result<Option<Secret>, Halt> {
        Ok(None)
    }

    /// Sees a call whose arguments are valid. An error blocks it, and is the result that the model sees.
    async fn before_tool_call(&self, call: &ToolContext, arguments: &mut Value) -> Result<(), BoxError> {
        Ok(())
    }

    /// Sees the output of a call that ran, failed or not. An error replaces it.
    async fn after_tool_call(
        &self,
        call: &ToolContext,
        arguments: &Value,
        output: &mut ToolOutput,
    ) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs when the loop has nothing left to do. A message keeps it going, as a follow-up does.
    async fn before_stop(&self, invocation: &Invocation) -> Result<Option<SendMessage>, Halt> {
        Ok(None)
    }
}
