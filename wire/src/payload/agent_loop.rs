//! What the agent loop records, so that a run can resume from the log alone.

use super::Attachment;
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
}

shapes! {
    struct InputQueued { mode: Mode, #[serde(default)] content: String }
    optional { attachments: Vec<Attachment>, pathway: String }

    struct InputWithdrawn { mode: Mode }
    optional {
        /// The `seq` of its `input:queued`.
        input: u64,
    }

    struct TurnStart { #[serde(default)] turn: u32 }

    struct TurnEnd { #[serde(default)] turn: u32 }

    struct ModelStart { attempt: u32 }
    optional { provider: String, model: String }

    struct ModelEnd { attempt: u32, stop_reason: String }
    optional {
        /// The provider's opaque blocks, which go back only to the model that made them.
        blocks: Json,
        error: String,
    }

    struct ModelRaw { event: Json }

    struct ToolCall { call_id: String, tool: String, arguments: Json }

    struct ToolUpdate { call_id: String, tool: String, content: String }
    optional { details: Json }

    struct ToolResult { call_id: String, tool: String, content: String, status: ToolStatus }
    optional { attachments: Vec<Attachment>, details: Json, terminate: bool }

    struct ContextCompacted {
        summary: String,
        /// The summary replaces the conversation up to this `seq`.
        through: u64,
    }

    struct ContextReset {
        /// The model no longer sees the conversation up to this `seq`.
        through: u64,
    }

    /// Holds only what changed.
    struct ThreadSettings {}
    optional { held: bool, system_prompt: String, model: String, thinking_level: String }
}
