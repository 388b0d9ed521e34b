//! What the agent loop records, so that a run can resume from the log alone.
//!
//! A message of the conversation is named by one `seq`: that of its `user:message`, `custom` or `tool:result`, or, for
//! the model's, of its `model:end`. The model's message starts at `model:start`.

use super::{Attachment, Custom};
use crate::Json;

choices! {
    /// What a message does while an invocation runs.
    enum Mode {
        /// Becomes its own invocation, afterwards.
        Queue,
        /// Joins the running invocation before its next model call.
        Steer,
        /// Joins the running invocation when that would stop.
        FollowUp,
        /// Cancels the running invocation, and runs next.
        Interrupt,
        /// Is refused.
        Reject,
    }

    enum ToolStatus { Completed, Failed, Cancelled, Unknown }

    /// How much of a queue the loop takes at once.
    enum QueueMode {
        #[serde(alias = "one-at-a-time")]
        OneAtATime,
        All,
    }

    enum ToolExecution { Parallel, Sequential }
}

shapes! {
    struct InputQueued { mode: Mode, #[serde(default)] content: String }
    optional {
        attachments: Vec<Attachment>,
        pathway: String,
        /// The input of a pathway other than the default one.
        input: Json,
        /// A custom message, in place of `content`.
        custom: Custom,
        /// It joins an invocation (the entry's, or else the next) rather than starting its own.
        joins: bool,
        /// What its invocation may spend, within the agent's own limit.
        max_cost_usd: f64,
        /// The id of the token whose spend limit its invocation counts against.
        account: String,
        overrides: Box<Overrides>,
        client: Box<ClientMessage>,
        /// Narrows the agent's policy for its invocation.
        policy: Json,
    }

    /// What a message sets for its own invocation.
    struct Overrides {}
    optional {
        /// Follows the agent's system prompt.
        instructions: String,
        max_tokens: u32,
        temperature: f64,
        top_p: f64,
    }

    /// A message's place in the history of a client that sends all of it each time.
    struct ClientMessage {
        /// A hash of the client's user messages before this one.
        before: String,
        /// The same, with this one.
        after: String,
    }
    optional {
        /// The client's id for the message.
        id: String,
    }

    struct InputWithdrawn { mode: Mode }
    optional {
        /// The `seq` of its `input:queued`.
        input: u64,
    }

    struct TurnStart { #[serde(default)] turn: u32 }

    struct TurnEnd { #[serde(default)] turn: u32 }
    optional {
        /// The `seq` of the turn's last `model:end`.
        message: u64,
        /// The `seq` of each `tool:result`, in the order asked.
        results: Vec<u64>,
    }

    struct ModelStart { attempt: u32 }
    optional {
        provider: String,
        model: String,
        /// The call writes a summary, and is no message of the conversation.
        compaction: bool,
    }

    /// A call that the model asked for. Its `tool:call` follows when it is taken up.
    struct RequestedCall { call_id: String, tool: String, arguments: Json }
    optional {
        /// Why it must not run.
        fault: String,
    }

    struct ModelEnd {
        attempt: u32,
        /// `stop`, `toolUse`, `length`, `refusal`, `aborted` or `error`.
        stop_reason: String,
    }
    optional {
        /// The `seq` of its `axon:agent:message`. An answer that only calls tools has none.
        message: u64,
        /// The `seq` of its `axon:agent:thinking`.
        thinking: u64,
        calls: Vec<RequestedCall>,
        compaction: bool,
        /// The provider's opaque blocks, which go back only to the model that made them.
        blocks: Json,
        error: String,
        /// No connection to the provider could be made.
        unreachable: bool,
    }

    struct ModelRaw { event: Json }

    struct ToolCall { call_id: String, tool: String, arguments: Json }

    struct ToolUpdate { call_id: String, tool: String, content: String }
    optional {
        details: Json,
        /// The `seq` of its `tool:call`.
        call: u64,
    }

    struct ToolResult { call_id: String, tool: String, content: String, status: ToolStatus }
    optional {
        attachments: Vec<Attachment>,
        details: Json,
        terminate: bool,
        /// The `seq` of each result that becomes a message here, in the order asked: this one in a sequential batch,
        /// and all of them on the last to finish in a parallel one.
        messages: Vec<u64>,
    }

    struct ContextCompacted {
        summary: String,
        /// The summary replaces the conversation up to this `seq`.
        through: u64,
    }

    struct ContextReset {
        /// The model no longer sees the conversation up to this `seq`.
        through: u64,
    }
    optional {
        /// It still sees what came before this `seq`.
        from: u64,
    }

    /// Holds only what changed.
    struct ThreadSettings {}
    optional {
        held: bool,
        system_prompt: String,
        /// The name of one of the agent's engines, or `default`.
        engine: String,
        model: String,
        thinking_level: String,
        /// The names of the tools that the model is offered.
        tools: Vec<String>,
        tool_execution: ToolExecution,
        steering_mode: QueueMode,
        follow_up_mode: QueueMode,
    }
}
