//! What a token with a spend limit has spent.
//!
//! Its account, in the metadata group, holds a settled sum and the invocations that are not yet known to have ended.
//! Their cost is read from the log when the token next asks for work, so no crash or failover loses a charge.

use bytes::Bytes;
use fascicle_actors::{Control, Outcome};
use fascicle_log::MetaChange;
use fascicle_wire::journal::{Read, RequestId};
use fascicle_wire::{Code, Fault, Filter, Kind, Run};
use serde::{Deserialize, Serialize};

use super::Service;
use crate::{Caller, meta};

const ACCOUNTS: &str = "spend/";
/// Each of them may pass the limit before its cost is known, and each is read at every check.
const MAX_OPEN_INVOCATIONS: usize = 16;
const READ_BYTES: u32 = 1 << 20;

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

impl Service {
    /// What a caller with a limit may still spend. One who has spent it all is refused.
    pub async fn remaining_usd(&self, caller: &Caller) -> Result<Option<f64>, Fault> {
        let Some(limit_usd) = caller.token().max_spend_usd else { return Ok(None) };
        self.log().meta_sync().await?;
        let (_, account) = self.account(caller)?;
        let (mut spent, mut ended) = (account.settled_nano_usd, Vec::new());
        for open in &account.open {
            let (cost, has_ended) = self.cost(open).await?;
            spent = spent.saturating_add(cost);
            ended.extend(has_ended.then_some((open, cost)));
        }
        if !ended.is_empty() {
            self.update_account(caller, |account| {
                for (open, cost) in &ended {
                    // Another request may have settled it meanwhile.
                    if account.open.extract_if(.., |other| other == *open).count() > 0 {
                        account.settled_nano_usd = account.settled_nano_usd.saturating_add(*cost);
                    }
                }
            })
            .await?;
        }
        if spent >= nano_usd(limit_usd) {
            return Err(Fault::new(Code::OverBudget, "this token has spent its budget; ask for a new one"));
        }
        if account.open.len() - ended.len() >= MAX_OPEN_INVOCATIONS {
            let message =
                format_args!("a token with a spend limit has at most {MAX_OPEN_INVOCATIONS} open invocations");
            return Err(Fault::new(Code::RateLimited, message));
        }
        Ok(Some((nano_usd(limit_usd) - spent) as f64 / 1e9))
    }

    /// Charges for a model call that belongs to no invocation.
    pub async fn charge(&self, caller: &Caller, nano_usd: u64) -> Result<(), Fault> {
        let add = |account: &mut Account| account.settled_nano_usd = account.settled_nano_usd.saturating_add(nano_usd);
        if caller.token().max_spend_usd.is_some() { self.update_account(caller, add).await } else { Ok(()) }
    }

    /// Passes on a request that starts work, and puts that work on the caller's account.
    pub(super) async fn metered(
        &self,
        caller: &Caller,
        thread: &str,
        mut control: Control,
        request: Option<RequestId>,
    ) -> Result<Outcome, Fault> {
        if caller.token().max_spend_usd.is_none() {
            return self.ask_actor(thread, control, request).await;
        }
        let is_repeat = match &request {
            Some(request) => self.log().recall(thread, request).await?.is_some(),
            None => false,
        };
        if is_repeat {
            return self.ask_actor(thread, control, request).await;
        }
        let remaining = self.remaining_usd(caller).await?;
        let message = match &mut control {
            Control::Send(message) => Some(message),
            Control::Revise(revision) => Some(&mut revision.message),
            _ => None,
        };
        if let Some(message) = message {
            message.max_cost_usd = message.max_cost_usd.into_iter().chain(remaining).reduce(f64::min);
        }
        let (service, caller, thread) = (self.clone(), caller.clone(), thread.to_owned());
        // Hanging up must not be a way to avoid the charge.
        self.detached(async move {
            let outcome = service.ask_actor(&thread, control, request).await?;
            if let Outcome::Accepted(accepted) = &outcome {
                let open = Open { thread, invocation: accepted.invocation_id.clone() };
                let add = |account: &mut Account| {
                    account.open.retain(|other| *other != open);
                    account.open.push(open.clone());
                };
                service.update_account(&caller, add).await?;
            }
            Ok(outcome)
        })
        .await
    }

    /// The removal of each account whose token is gone.
    pub(super) fn stale_accounts(&self) -> impl Iterator<Item = MetaChange> {
        let keys = self.log().meta_scan(ACCOUNTS).into_iter().map(|(key, _)| key);
        keys.filter(|key| !self.tokens().exists(&key[ACCOUNTS.len()..])).map(meta::remove)
    }

    /// What an invocation has cost so far, and whether it has ended.
    async fn cost(&self, open: &Open) -> Result<(u64, bool), Fault> {
        let filter = Filter { without_deltas: true, invocation: Some(open.invocation.clone()), ..Filter::default() };
        let mut read =
            Read { thread: open.thread.clone(), after: 0, filter, max_entries: u32::MAX, max_bytes: READ_BYTES };
        let mut cost = 0u64;
        loop {
            let slice = match self.log().read(read.clone()).await {
                Err(fault) if fault.code == Code::Gone => return Ok((cost, true)),
                slice => slice?,
            };
            for (_, record) in slice.runs.iter().flat_map(Run::iter) {
                let entry = record.to_new_entry()?;
                cost = cost.saturating_add(entry.billing.map_or(0, |billing| nano_usd(billing.cost.total)));
                if record.kind().is_some_and(Kind::is_ending) {
                    // The ending's sum also covers what nested invocations and subagents spent.
                    let total = ending_total(&entry.payload).map_or(0, nano_usd);
                    return Ok((cost.max(total), true));
                }
            }
            if slice.through >= slice.head {
                return Ok((cost, slice.closed));
            }
            read.after = slice.through;
        }
    }

    fn account(&self, caller: &Caller) -> Result<(Option<Bytes>, Account), Fault> {
        let key = account_key(caller);
        let stored = self.log().meta_get(&key);
        let account = stored.as_ref().map(|json| meta::decode(&key, json)).transpose()?;
        Ok((stored, account.unwrap_or_default()))
    }

    async fn update_account(&self, caller: &Caller, change: impl Fn(&mut Account)) -> Result<(), Fault> {
        loop {
            let (before, mut account) = self.account(caller)?;
            change(&mut account);
            match self.log().meta_write(vec![meta::swap(account_key(caller), before, &account)]).await {
                Err(fault) if fault.code == Code::Conflict => self.log().meta_sync().await?,
                result => return result,
            }
        }
    }
}

fn ending_total(ending: &fascicle_wire::Payload) -> Option<f64> {
    use fascicle_wire::Payload::{PathwayAbort, PathwayComplete, PathwayError};
    let billing = match ending {
        PathwayComplete(ending) => &ending.billing,
        PathwayAbort(ending) => &ending.billing,
        PathwayError(ending) => &ending.billing,
        _ => return None,
    };
    billing.as_ref().map(|billing| billing.cost.total)
}

fn account_key(caller: &Caller) -> String {
    format!("{ACCOUNTS}{}", caller.token().id)
}

fn nano_usd(usd: f64) -> u64 {
    (usd * 1e9).round() as u64
}
