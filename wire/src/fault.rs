//! The one error that crosses every interface.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// What went wrong, and so what the caller should do next.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    // The order is stored and sent: add new codes at the end.
    /// The request is malformed. Repeating it will not help.
    BadRequest,
    /// The token is missing, wrong, expired or revoked.
    Unauthorized,
    /// The token lacks a scope.
    Forbidden,
    NotFound,
    /// The request contradicts what is stored.
    Conflict,
    /// The thread was deleted.
    Gone,
    /// The request is past a stated limit.
    TooLarge,
    /// The token is over its rate. Nothing was done.
    RateLimited,
    /// The node is overloaded. Nothing was done.
    Busy,
    /// No owner or no quorum just now. A write may or may not have been stored: repeat it with the same key.
    Unavailable,
    /// Another node owns the thread's shard. Nothing was done.
    NotOwner,
    /// A bug or damaged storage.
    Internal,
    /// The token has spent its budget. Nothing was done.
    OverBudget,
}

impl Code {
    pub fn http_status(self) -> u16 {
        match self {
            Self::BadRequest => 400,
            Self::Unauthorized => 401,
            Self::OverBudget => 402,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::Conflict => 409,
            Self::Gone => 410,
            Self::TooLarge => 413,
            Self::RateLimited => 429,
            Self::Internal => 500,
            Self::Busy | Self::Unavailable | Self::NotOwner => 503,
        }
    }

    /// The nearest code to an HTTP status.
    pub fn from_http_status(status: u16) -> Self {
        use Code::*;
        [BadRequest, Unauthorized, Forbidden, NotFound, Conflict, Gone, TooLarge, RateLimited, Unavailable]
            .into_iter()
            .find(|code| code.http_status() == status)
            .unwrap_or(Internal)
    }

    /// Whether the same request may succeed later.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::RateLimited | Self::Busy | Self::Unavailable | Self::NotOwner)
    }
}

/// A refusal or failure, with a message that names the cause.
#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    thiserror::Error,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
#[error("{message}")]
pub struct Fault {
    pub code: Code,
    pub message: String,
}

impl Fault {
    /// Messages quote their input, which can be megabytes long.
    const MAX_MESSAGE_BYTES: usize = 2048;

    pub fn new(code: Code, message: impl Display) -> Self {
        let mut message = message.to_string();
        if message.len() > Self::MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(Self::MAX_MESSAGE_BYTES));
            message.push('…');
        }
        Self { code, message }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(Code::BadRequest, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(Code::Unavailable, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(Code::Internal, message)
    }

    /// Says where the fault arose: `entry 3: unknown type`.
    pub fn within(self, place: impl Display) -> Self {
        Self::new(self.code, format_args!("{place}: {}", self.message))
    }
}
