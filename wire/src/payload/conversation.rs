//! Threads, messages and invocations.

use super::{BillingTotal, Mode};
use crate::Json;

choices! {
    enum EndReason {
        #[serde(rename = "axon:agent:shutdown")]
        Shutdown,
        #[serde(rename = "client:disconnect")]
        ClientDisconnect,
        Error,
        Timeout,
    }

    enum AttachmentKind { File, Image, Url }
}

shapes! {
    struct ThreadStart { schema_version: u32, agent_id: String, client_id: String, authenticated: bool }
    optional {
        agent_name: String,
        agent_version: String,
        thread_name: String,
        capsule_session_id: String,
        context: Json,
    }

    struct ThreadEnd { reason: EndReason, billing: BillingTotal }

    struct Attachment { kind: AttachmentKind }
    optional {
        name: String,
        url: String,
        /// Base64.
        data: String,
        mime_type: String,
        /// In bytes.
        size: u64,
    }

    struct UserMessage { content: String }
    optional {
        attachments: Vec<Attachment>,
        /// The `seq` of its `input:queued`.
        input: u64,
        /// How it joined an invocation that another message started.
        mode: Mode,
    }

    struct AgentMessage { content: String }
    optional {
        attachments: Vec<Attachment>,
        /// The answer was cancelled part-way.
        interrupted: bool,
    }

    /// A delta, or the whole of a model's reasoning.
    struct Text { content: String }

    struct PathwayStart { pathway: String, invocation_id: String }
    optional {
        agent_version: String,
        /// The `seq` of its `input:queued`. A `continue` has none.
        input: u64,
        /// The invocation that this one is nested in.
        parent: String,
        /// It has a conversation of its own, which starts empty and ends with it.
        isolated: bool,
    }

    struct PathwayComplete {
        pathway: String,
        invocation_id: String,
        duration_ms: u64,
        /// `null` when no engine was called.
        billing: Option<BillingTotal>,
    }
    optional {
        /// The `seq` of each message that the invocation added to the conversation.
        messages: Vec<u64>,
        /// The `seq` of its last `axon:agent:message`.
        answer: u64,
        /// What the pathway's handler returned.
        result: Json,
    }

    struct PathwayAbort { pathway: String, invocation_id: String }
    optional {
        reason: String,
        /// As in `pathway:complete`. Absent if the invocation was withdrawn before it started.
        messages: Vec<u64>,
        billing: BillingTotal,
    }

    struct PathwayError { pathway: String, invocation_id: String, error: String }
    optional { messages: Vec<u64>, billing: BillingTotal }

    struct EngineRetry {
        engine: String,
        /// The attempt that failed, from 1.
        attempt: u32,
        max_attempts: u32,
        delay_ms: u64,
    }
    optional {
        status: u16,
        /// The ids of the deltas that the failed attempt had already sent.
        discards: Vec<String>,
    }

    struct Custom { name: String, #[serde(default)] data: Json }
    optional {
        /// It is a message of the conversation, which the model sees only if a hook converts it.
        message: bool,
        /// The `seq` of its `input:queued`.
        input: u64,
    }
}

impl<T: Into<String>> From<T> for Text {
    fn from(content: T) -> Self {
        Self { content: content.into() }
    }
}
