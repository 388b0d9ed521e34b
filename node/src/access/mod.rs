//! Who may do what: tokens, the callers that hold them, and their limits.

mod caller;
mod rate;
mod tokens;

pub use caller::Caller;
pub(crate) use tokens::Tokens;
