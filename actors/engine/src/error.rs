use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Why an attempt failed. It never holds a key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "camelCase")]
#[error("{message}")]
pub struct EngineError {
    pub kind: ErrorKind,
    pub message: String,
    /// The HTTP status, where there was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The provider's own name for the error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// How long the provider asked us to wait.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// No connection, or it broke before an answer began.
    Connection,
    /// The stream ended before the answer did.
    Cut,
    /// Nothing but keep-alives within the stall deadline.
    Stall,
    RateLimit,
    /// The provider failed or is overloaded: 408, 409, 5xx, or an error event in the stream.
    Server,
    /// The provider sent something that its protocol does not allow.
    Malformed,
    /// The request does not fit the model's window. Compact, then try again.
    ContextOverflow,
    /// The account has no credit or quota left.
    Quota,
    /// The key is missing or was refused.
    Auth,
    /// The same request would fail again.
    BadRequest,
    /// The answer, or one event of it, passed a size limit.
    TooLarge,
}

impl ErrorKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Connection => "connection",
            Self::Cut => "cut",
            Self::Stall => "stall",
            Self::RateLimit => "rate_limit",
            Self::Server => "server",
            Self::Malformed => "malformed",
            Self::ContextOverflow => "context_overflow",
            Self::Quota => "quota",
            Self::Auth => "auth",
            Self::BadRequest => "bad_request",
            Self::TooLarge => "too_large",
        }
    }

    pub(crate) fn of_status(status: u16) -> Self {
        match status {
            401 | 403 => Self::Auth,
            402 => Self::Quota,
            429 => Self::RateLimit,
            408 | 409 | 500.. => Self::Server,
            _ => Self::BadRequest,
        }
    }
}

impl EngineError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), status: None, code: None, retry_after_ms: None }
    }

    /// An error whose kind follows from its HTTP status.
    pub fn http(status: u16, message: impl Into<String>) -> Self {
        Self { status: Some(status), ..Self::new(ErrorKind::of_status(status), message) }
    }

    /// For a stream that ended with neither a finish nor an error.
    pub fn cut() -> Self {
        Self::new(ErrorKind::Cut, "the provider's stream ended before the answer was complete")
    }

    /// Whether the same request may succeed later.
    pub fn is_retryable(&self) -> bool {
        use ErrorKind::*;
        matches!(self.kind, Connection | Cut | Stall | RateLimit | Server | Malformed)
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after_ms.map(Duration::from_millis)
    }
}
