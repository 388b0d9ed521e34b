//! Subagents and Council.

use crate::Json;

choices! {
    enum SubagentMode { Request, Stream }
}

shapes! {
    struct SubagentStart { id: String, command_id: String, prompt: String, mode: SubagentMode }

    struct SubagentEntry {
        id: String,
        command_id: String,
        /// The child's entry. It travels as text, so that no archive nests.
        entry: Json,
    }

    struct SubagentComplete { id: String, command_id: String, duration_ms: u64 }
    optional { text: String }

    struct SubagentError { id: String, command_id: String, error: String }

    struct CouncilEntry { #[serde(rename = "entry_id")] entry_id: u64, author: String, kind: String, content: String }

    struct CouncilPing { #[serde(rename = "entry_id")] entry_id: u64, preview: String }
}
