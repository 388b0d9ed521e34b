//! Subagents and Council. Council's names are snake_case.

use super::BillingTotal;
use crate::Json;

choices! {
    enum SubagentMode { Request, Stream }

    enum CouncilKind {
        /// Work and questions.
        Coordination,
        /// Results and decisions.
        Informational,
        /// A failure, or a concrete improvement.
        Complain,
    }

    enum AuthorKind {
        /// A thread of the group. The author is its id.
        Member,
        /// The author is the name of their token.
        Person,
        /// An automatic complaint. The author is the member whose command failed.
        Runtime,
    }

    /// How far one recipient has come with a required reply. The last three are final.
    enum ReplyState {
        Pending,
        /// The recipient's model has been shown the request.
        Delivered,
        Replied,
        /// The recipient is closed, ignored its reminders, or passed the deadline.
        Unavailable,
        /// The recipient's invocation was cancelled or failed.
        Interrupted,
    }

    enum ComplaintStatus { Open, Closed }
}

shapes! {
    struct SubagentStart {
        /// The child's thread.
        id: String,
        command_id: String,
        prompt: String,
        mode: SubagentMode,
    }

    struct SubagentEntry {
        id: String,
        command_id: String,
        /// The child's entry. It travels as text, so that no archive nests.
        entry: Json,
    }

    struct SubagentComplete { id: String, command_id: String, duration_ms: u64 }
    optional {
        text: String,
        /// What the child and its own children spent. It counts towards this thread's totals.
        billing: BillingTotal,
    }

    struct SubagentError { id: String, command_id: String, error: String }
    optional { billing: BillingTotal }

    struct SubagentSpawn { id: String, command_id: String, agent: String, iteration_budget: u32 }

    struct SubagentCost { id: String, billing: BillingTotal }

    struct CouncilReply { #[serde(rename = "session_id")] session_id: String, state: ReplyState }
    optional {
        /// The entry that holds the reply, or the notice that none will come.
        #[serde(rename = "entry_id")] entry_id: u64,
        reason: String,
    }

    struct CouncilEntry {
        /// Its `seq` in the group's log.
        #[serde(rename = "entry_id")] entry_id: u64,
        /// The `entry_id` of the first entry of its Council thread.
        #[serde(default, rename = "thread_id")] thread_id: u64,
        #[serde(default, rename = "group_id")] group_id: String,
        author: String,
        #[serde(default, rename = "author_kind")] author_kind: AuthorKind,
        kind: CouncilKind,
        /// The title of its Council thread.
        #[serde(default)] title: String,
        content: String,
        #[serde(default)] ping: Vec<String>,
        #[serde(default, rename = "reply_required")] reply_required: bool,
        /// Milliseconds since the Unix epoch.
        #[serde(default, rename = "created_at")] created_at: u64,
    }
    optional {
        #[serde(rename = "reply_to")] reply_to: u64,
        /// Where this publication was made.
        #[serde(rename = "source_ref")] source_ref: Json,
        /// The complaint that it annotates, and the status that it gives that complaint.
        annotates: u64,
        status: ComplaintStatus,
        /// The state of each required reply. Council's own routes fill it in; the log does not hold it.
        replies: Vec<CouncilReply>,
    }

    struct CouncilPing {
        #[serde(rename = "entry_id")] entry_id: u64,
        #[serde(default, rename = "thread_id")] thread_id: u64,
        #[serde(default)] author: String,
        #[serde(default, rename = "author_kind")] author_kind: AuthorKind,
        #[serde(default)] kind: CouncilKind,
        preview: String,
        #[serde(default)] truncated: bool,
        #[serde(default, rename = "reply_required")] reply_required: bool,
        /// How many wakes led to it.
        #[serde(default)] hops: u32,
    }
    optional {
        /// The request of this member's that it answers.
        #[serde(rename = "reply_to")] reply_to: u64,
        /// Makes it a notice: `author` will not answer the request `entry_id`, and `preview` says why.
        state: ReplyState,
    }
}
