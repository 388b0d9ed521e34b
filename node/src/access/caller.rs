//! The holder of a valid token, and what it allows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fascicle_wire::api::{Scope, TokenInfo};
use fascicle_wire::{Code, Fault, Filter};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::ledger::MAX_AT_ONCE;
use super::rate::Rate;
use crate::now_ms;

/// Whoever showed a valid token. Cheap to clone.
#[derive(Clone)]
pub struct Caller(Arc<Shared>);

struct Shared {
    token: TokenInfo,
    rate: Option<Rate>,
    engine_calls: Arc<Semaphore>,
    revoked: CancellationToken,
}

impl Caller {
    pub(super) fn new(mut token: TokenInfo) -> Self {
        token.threads.iter_mut().chain(&mut token.agents).for_each(|names| names.sort_unstable());
        let rate = token.requests_per_minute.map(|requests| Rate::per_minute(requests, Instant::now()));
        let engine_calls = Arc::new(Semaphore::new(MAX_AT_ONCE));
        Self(Arc::new(Shared { token, rate, engine_calls, revoked: CancellationToken::new() }))
    }

    pub fn token(&self) -> &TokenInfo {
        &self.0.token
    }

    /// The token's name, under which its holder approves and publishes.
    pub fn name(&self) -> &str {
        &self.0.token.name
    }

    /// Whom the work that it starts is charged to. Only a token with a spend limit has an account.
    pub fn account(&self) -> Option<String> {
        self.token().max_spend_usd.map(|_| self.token().id.clone())
    }

    /// Whether the token reaches only the threads and agents that it names.
    pub fn is_confined(&self) -> bool {
        self.token().threads.is_some() || self.token().agents.is_some()
    }

    /// Checks the scope alone. A listing calls this, and then shows only what [`may_on`](Self::may_on) allows.
    pub fn has(&self, scope: Scope) -> Result<(), Fault> {
        self.check_live()?;
        if self.token().scopes.iter().any(|&held| held == scope || held == Scope::Admin) {
            return Ok(());
        }
        Err(forbidden(format_args!("this token lacks the scope \"{}\"", scope.name())))
    }

    /// For what belongs to no one thread or agent, and so is out of a confined token's reach.
    pub fn may(&self, scope: Scope) -> Result<(), Fault> {
        self.has(scope)?;
        if self.is_confined() {
            return Err(forbidden("this token reaches only the threads and agents that it names"));
        }
        Ok(())
    }

    pub fn may_on(&self, scope: Scope, thread: &str) -> Result<(), Fault> {
        self.has(scope)?;
        self.reaches("thread", &self.token().threads, thread)
    }

    pub fn may_read(&self, thread: &str) -> Result<(), Fault> {
        self.may_on(Scope::Read, thread)
    }

    pub fn may_send(&self, thread: &str) -> Result<(), Fault> {
        self.may_on(Scope::Send, thread)
    }

    /// For starting work on an agent outside any existing thread.
    pub fn may_use_agent(&self, agent: &str) -> Result<(), Fault> {
        self.has(Scope::Send)?;
        self.reaches("agent", &self.token().agents, agent)
    }

    /// For an answer that holds more than the conversation: prompts, reasoning, commands or costs.
    pub fn may_see_internals(&self) -> Result<(), Fault> {
        if self.token().conversation_only {
            return Err(forbidden("this token sees only the conversation"));
        }
        Ok(())
    }

    /// `filter`, with whatever else the token must not see.
    pub fn narrow(&self, filter: Filter) -> Filter {
        Filter { conversation_only: filter.conversation_only || self.token().conversation_only, ..filter }
    }

    /// Counts one request against the token's rate. A refusal comes with the time to wait.
    pub fn count_request(&self) -> Result<(), (Fault, Duration)> {
        let Some(rate) = &self.0.rate else { return Ok(()) };
        rate.take(Instant::now()).map_err(|wait| {
            let (limit, ms) = (self.token().requests_per_minute.unwrap_or_default(), wait.as_millis() + 1);
            let message = format_args!("this token is over its rate of {limit} requests a minute; retry in {ms} ms");
            (Fault::new(Code::RateLimited, message), wait)
        })
    }

    /// A place for a model call outside any invocation, if the token has a spend limit. Hold it until the call is charged.
    pub(crate) fn start_engine_call(&self) -> Result<Option<OwnedSemaphorePermit>, Fault> {
        let place = self.token().max_spend_usd.map(|_| self.0.engine_calls.clone().try_acquire_owned());
        place.transpose().map_err(|_| {
            let message = format_args!("a token with a spend limit makes {MAX_AT_ONCE} engine calls at once at most");
            Fault::new(Code::RateLimited, message)
        })
    }

    /// Resolves when the token is revoked or expires.
    pub async fn ended(&self) -> Fault {
        // Expiry goes by the wall clock, which can move while a timer runs.
        const RECHECK_MS: u64 = 60_000;
        loop {
            if let Err(fault) = self.check_live() {
                return fault;
            }
            let revoked = self.0.revoked.cancelled();
            match self.token().expires_ms {
                None => revoked.await,
                Some(at) => {
                    let left = Duration::from_millis(at.saturating_sub(now_ms()).min(RECHECK_MS));
                    tokio::time::timeout(left, revoked).await.unwrap_or_default();
                }
            }
        }
    }

    pub(super) fn revoke(&self) {
        self.0.revoked.cancel();
    }

    pub(super) fn check_live(&self) -> Result<(), Fault> {
        if self.token().expires_ms.is_some_and(|at| at <= now_ms()) {
            return Err(Fault::new(Code::Unauthorized, "the token has expired; ask for a new one"));
        }
        if self.0.revoked.is_cancelled() {
            return Err(Fault::new(Code::Unauthorized, "the token was revoked; ask for a new one"));
        }
        Ok(())
    }

    fn reaches(&self, kind: &str, sorted: &Option<Vec<String>>, name: &str) -> Result<(), Fault> {
        let is_named = |names: &Vec<String>| names.binary_search_by(|named| named.as_str().cmp(name)).is_ok();
        if !self.is_confined() || sorted.as_ref().is_some_and(is_named) {
            return Ok(());
        }
        Err(forbidden(format_args!("this token does not reach the {kind} {name:?}")))
    }
}

fn forbidden(message: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Forbidden, message)
}
