//! Bills, their sums, and budgets. Money is summed in billionths of a dollar, and is a float only in an entry.

use std::sync::atomic::{AtomicU64, Ordering};

use fascicle_engine::{Bill, nano_usd};
use fascicle_wire::payload::{Billing, BillingTotal, Cost, Tokens};
use serde::{Deserialize, Serialize};

fn cost(input_nano_usd: u64, output_nano_usd: u64) -> Cost {
    let usd = |nano: u64| nano as f64 / 1e9;
    Cost {
        r#in: usd(input_nano_usd),
        out: usd(output_nano_usd),
        total: usd(input_nano_usd.saturating_add(output_nano_usd)),
    }
}

fn tokens(r#in: u64, out: u64, [cached, cache_write, reasoning]: [u64; 3]) -> Tokens {
    let some = |count| (count > 0).then_some(count);
    let total = r#in.saturating_add(out);
    Tokens { r#in, out, total, cached: some(cached), cache_write: some(cache_write), reasoning: some(reasoning) }
}

/// A bill, as an entry carries it.
pub(crate) fn billing(bill: Bill, duration_ms: u64) -> Billing {
    let Bill { provider, model, usage, cost: price } = bill;
    let known = price.unwrap_or_default();
    Billing {
        provider,
        model,
        tokens: tokens(usage.total_in(), usage.total_out(), [usage.cached, usage.cache_write, usage.reasoning]),
        cost: cost(known.input_nano_usd, known.output_nano_usd),
        duration_ms,
        estimated: usage.estimated.then_some(true),
        unpriced: (price.is_none() && usage.total() > 0).then_some(true),
    }
}

/// The sum of some calls' bills.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Tally {
    pub calls: u64,
    input: u64,
    output: u64,
    cached: u64,
    cache_write: u64,
    reasoning: u64,
    input_nano_usd: u64,
    output_nano_usd: u64,
    estimated: bool,
    unpriced: bool,
}

impl Tally {
    pub fn add(&mut self, billing: &Billing) {
        let Billing { tokens, cost, estimated, unpriced, .. } = billing;
        let (tokens, cost) = (tokens.clone(), cost.clone());
        self.add_total(&BillingTotal { tokens, cost, calls: 1, estimated: *estimated, unpriced: *unpriced });
    }

    pub fn add_total(&mut self, billing: &BillingTotal) {
        let BillingTotal { tokens, cost, calls, .. } = billing;
        for (sum, more) in [
            (&mut self.calls, *calls),
            (&mut self.input, tokens.r#in),
            (&mut self.output, tokens.out),
            (&mut self.cached, tokens.cached.unwrap_or(0)),
            (&mut self.cache_write, tokens.cache_write.unwrap_or(0)),
            (&mut self.reasoning, tokens.reasoning.unwrap_or(0)),
            (&mut self.input_nano_usd, nano_usd(cost.r#in)),
            (&mut self.output_nano_usd, nano_usd(cost.out)),
        ] {
            *sum = sum.saturating_add(more);
        }
        self.estimated |= billing.estimated == Some(true);
        self.unpriced |= billing.unpriced == Some(true);
    }

    pub fn nano_usd(&self) -> u64 {
        self.input_nano_usd.saturating_add(self.output_nano_usd)
    }

    pub fn total(&self) -> BillingTotal {
        BillingTotal {
            tokens: tokens(self.input, self.output, [self.cached, self.cache_write, self.reasoning]),
            cost: cost(self.input_nano_usd, self.output_nano_usd),
            calls: self.calls,
            estimated: self.estimated.then_some(true),
            unpriced: self.unpriced.then_some(true),
        }
    }

    /// `None` when no engine was called.
    pub fn total_if_called(&self) -> Option<BillingTotal> {
        (self.calls > 0).then(|| self.total())
    }
}

/// A sum that invocations may spend together, in any threads of one process.
///
/// It is checked before each model call and charged after it, so the calls in flight can take it past its limit.
#[derive(Debug)]
pub struct Budget {
    limit_nano_usd: u64,
    spent_nano_usd: AtomicU64,
}

impl Budget {
    pub fn new(limit_usd: f64) -> Self {
        Self { limit_nano_usd: nano_usd(limit_usd), spent_nano_usd: AtomicU64::new(0) }
    }

    pub fn charge(&self, nano_usd: u64) {
        self.spent_nano_usd.update(Ordering::Relaxed, Ordering::Relaxed, |spent| spent.saturating_add(nano_usd));
    }

    /// Takes in a total that also covers what was spent in other processes.
    pub fn catch_up(&self, spent_nano_usd: u64) {
        self.spent_nano_usd.fetch_max(spent_nano_usd, Ordering::Relaxed);
    }

    pub fn limit_usd(&self) -> f64 {
        self.limit_nano_usd as f64 / 1e9
    }

    pub(crate) fn spent_nano_usd(&self) -> u64 {
        self.spent_nano_usd.load(Ordering::Relaxed)
    }

    pub fn is_spent(&self) -> bool {
        self.spent_nano_usd.load(Ordering::Relaxed) >= self.limit_nano_usd
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_small_bills_sum_exactly() {
        let tenth_of_a_cent = Billing { cost: cost(1_000_000, 0), ..Billing::default() };
        let mut tally = Tally::default();
        (0..1_000_000).for_each(|_| tally.add(&tenth_of_a_cent));
        assert_eq!(tally.total().cost.total, 1000.0);
    }
}
