//! Who may do what: tokens, the callers that hold them, and their limits.

mod caller;
mod ledger;
mod rate;
mod tokens;

pub use caller::Caller;
pub(crate) use ledger::Ledger;
pub(crate) use tokens::Tokens;
