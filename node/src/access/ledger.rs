//! What each token with a spend limit has spent.
//!
//! Its account, in the metadata group, holds a settled sum and the invocations that are not yet known to have ended. An
//! invocation is entered before its first model call, and its cost is read from the log, so no crash loses a charge.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use fascicle_actors::{Attach, Budget, Definition, Extension, Halt, Invocation};
use fascicle_engine::nano_usd;
use fascicle_log::{Log, MetaChange};
use fascicle_wire::api::TokenInfo;
use fascicle_wire::journal::Read;
use fascicle_wire::payload::AgentError;
use fascicle_wire::{Code, Fault, Filter, Payload, Run};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::tokens;
use crate::meta;

const ACCOUNTS: &str = "spend/";
/// Each may be in a model call when the limit is reached, and so pass it.
pub(super) const MAX_AT_ONCE: usize = 16;
const READ_BYTES: u32 = 1 << 20;
const RETRY: Duration = Duration::from_millis(100);

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Account {
    settled_nano_usd: u64,
    open: Vec<Open>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Open {
    thread: String,
    invocation: String,
}

pub struct Ledger {
    log: Log,
    /// By token. Its invocations on this node share one, and so see each other's calls at once.
    budgets: Mutex<HashMap<String, Weak<Budget>>>,
}

impl Ledger {
    pub fn new(log: Log) -> Arc<Self> {
        Arc::new(Self { log, budgets: Mutex::default() })
    }

    /// Holds the invocations that name an account to its limit.
    pub fn extension(self: &Arc<Self>) -> Attach {
        let ledger = self.clone();
        Arc::new(move |_| ledger.clone())
    }

    /// Refuses a token that has spent its limit.
    pub async fn check(&self, token: &TokenInfo) -> Result<(), Fault> {
        match token.max_spend_usd {
            Some(limit) if self.settle(&token.id).await? >= nano_usd(limit) => {
                Err(Fault::new(Code::OverBudget, "this token has spent its budget; ask for a new one"))
            }
            _ => Ok(()),
        }
    }

    /// Charges for a model call that belongs to no invocation.
    pub async fn charge(&self, token: &str, nano_usd: u64) -> Result<(), Fault> {
        self.update(token, |account| account.settled_nano_usd = account.settled_nano_usd.saturating_add(nano_usd)).await
    }

    /// The removal of each account whose token is gone.
    pub fn stale_accounts(&self) -> impl Iterator<Item = MetaChange> {
        let keys = self.log.meta_scan(ACCOUNTS).into_iter().map(|(key, _)| key);
        keys.filter(|key| matches!(tokens::find(&self.log, &key[ACCOUNTS.len()..]), Ok(None))).map(meta::remove)
    }

    /// Moves the invocations that have ended into the settled sum, and returns all that was spent.
    async fn settle(&self, token: &str) -> Result<u64, Fault> {
        self.log.meta_sync().await?;
        let account: Account = meta::get(&self.log, &format!("{ACCOUNTS}{token}"))?.unwrap_or_default();
        let (mut spent, mut ended) = (account.settled_nano_usd, Vec::new());
        for open in &account.open {
            let (cost, has_ended) = self.cost(open).await?;
            spent = spent.saturating_add(cost);
            ended.extend(has_ended.then_some((open, cost)));
        }
        self.update(token, |account| {
            for (open, cost) in &ended {
                // Another request may have settled it meanwhile.
                if account.open.extract_if(.., |other| other == *open).count() > 0 {
                    account.settled_nano_usd = account.settled_nano_usd.saturating_add(*cost);
                }
            }
        })
        .await?;
        Ok(spent)
    }

    /// What an invocation has cost so far, and whether it has ended.
    async fn cost(&self, open: &Open) -> Result<(u64, bool), Fault> {
        let filter = Filter { without_deltas: true, invocation: Some(open.invocation.clone()), ..Filter::default() };
        let mut read =
            Read { thread: open.thread.clone(), after: 0, filter, max_entries: u32::MAX, max_bytes: READ_BYTES };
        let (mut cost, mut of_team) = (0u64, 0u64);
        loop {
            let slice = match self.log.read(read.clone()).await {
                Err(fault) if fault.code == Code::Gone => return Ok((cost, true)),
                slice => slice?,
            };
            for (_, record) in slice.runs.iter().flat_map(Run::iter) {
                let entry = record.to_new_entry()?;
                cost = cost.saturating_add(entry.billing.map_or(0, |billing| nano_usd(billing.cost.total)));
                let sum = match entry.payload {
                    Payload::PathwayComplete(ending) => ending.billing,
                    Payload::PathwayAbort(ending) => ending.billing,
                    Payload::PathwayError(ending) => ending.billing,
                    // A member of its team runs invocations of its own, which are entered by themselves.
                    Payload::SubagentCost(member) => {
                        of_team = of_team.saturating_add(nano_usd(member.billing.cost.total));
                        continue;
                    }
                    _ => continue,
                };
                // The ending's sum also covers nested invocations and subagents.
                return Ok((sum.map_or(cost, |sum| nano_usd(sum.cost.total).saturating_sub(of_team)), true));
            }
            if slice.through >= slice.head {
                return Ok((cost, slice.closed));
            }
            read.after = slice.through;
        }
    }

    async fn update<T>(&self, token: &str, change: impl Fn(&mut Account) -> T) -> Result<T, Fault> {
        let key = format!("{ACCOUNTS}{token}");
        loop {
            let before = self.log.meta_get(&key);
            let mut account = before.as_ref().map(|json| meta::decode(&key, json)).transpose()?.unwrap_or_default();
            let result = change(&mut account);
            let swap = meta::swap(&key, before.clone(), &account);
            if swap.value == before {
                return Ok(result);
            }
            match self.log.meta_write(vec![swap]).await {
                Err(fault) if fault.code == Code::Conflict => self.log.meta_sync().await?,
                written => return written.map(|()| result),
            }
        }
    }

    fn budget(&self, token: &str, limit_usd: f64) -> Arc<Budget> {
        let mut budgets = self.budgets.lock();
        budgets.get(token).and_then(Weak::upgrade).unwrap_or_else(|| {
            let budget = Arc::new(Budget::new(limit_usd));
            budgets.retain(|_, budget| budget.strong_count() > 0);
            budgets.insert(token.to_owned(), Arc::downgrade(&budget));
            budget
        })
    }

    /// Enters an invocation in the token's account, and gives the budget that it must keep to. It is safe to repeat.
    async fn enter(&self, token: &str, invocation: &Invocation) -> Result<Result<Arc<Budget>, AgentError>, Fault> {
        self.log.meta_sync().await?;
        let Some(limit_usd) = tokens::find(&self.log, token)?.and_then(|token| token.max_spend_usd) else {
            let message = "the token that was to pay for this has expired or was revoked".into();
            return Ok(Err(AgentError::Auth { message }));
        };
        // Taken before the log is read, so that a call which ends in between is counted in one or the other.
        let budget = self.budget(token, limit_usd);
        // The thread's last invocation may have ended, and let go of the budget, with its cost still on the way to the log.
        invocation.thread().committed().await?;
        budget.catch_up(self.settle(token).await?);
        let open = Open { thread: invocation.thread().id().to_owned(), invocation: invocation.id().to_owned() };
        let enter = |account: &mut Account| {
            if !account.open.contains(&open) && account.open.len() < MAX_AT_ONCE {
                account.open.push(open.clone());
            }
            account.open.contains(&open)
        };
        if !self.update(token, enter).await? {
            let message = format!("a token with a spend limit runs {MAX_AT_ONCE} invocations at once at most");
            return Ok(Err(AgentError::Rate { message, retry_after_ms: None }));
        }
        Ok(Ok(budget))
    }
}

#[async_trait]
impl Extension for Ledger {
    async fn equip(&self, invocation: &Invocation, agent: &mut Definition) -> Result<(), Halt> {
        let Some(token) = invocation.account() else { return Ok(()) };
        let budget = loop {
            match self.enter(&token, invocation).await {
                // An election in the metadata, or in the shard of another invocation, is no reason to fail this one.
                Err(fault) if fault.code.is_transient() => tokio::time::sleep(RETRY).await,
                entered => break entered??,
            }
        };
        // A member of a team may have it from its leader.
        if !agent.budgets.iter().any(|inherited| Arc::ptr_eq(inherited, &budget)) {
            agent.budgets.push(budget);
        }
        Ok(())
    }
}
