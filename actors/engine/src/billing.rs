//! Tokens and money, in integers.

use serde::{Deserialize, Serialize};

use crate::estimate::estimate_output;
use crate::{Answer, Request, estimate_request, estimate_text};

/// Tokens by class. The classes do not overlap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Usage {
    /// Input that was neither read from a cache nor written to one.
    pub input: u64,
    pub cached: u64,
    pub cache_write: u64,
    /// Output other than reasoning.
    pub output: u64,
    pub reasoning: u64,
    /// Some of these numbers are our estimate rather than the provider's count.
    pub estimated: bool,
}

impl Usage {
    /// From counts in the manner of OpenAI, whose totals include the cached and the reasoning tokens.
    pub(crate) fn from_totals(input: u64, cached: u64, cache_write: u64, output: u64, reasoning: u64) -> Self {
        let input = input.saturating_sub(cached).saturating_sub(cache_write);
        Self { input, cached, cache_write, output: output.saturating_sub(reasoning), reasoning, estimated: false }
    }

    /// All input: the size of the context that was sent.
    pub fn total_in(&self) -> u64 {
        self.input.saturating_add(self.cached).saturating_add(self.cache_write)
    }

    pub fn total_out(&self) -> u64 {
        self.output.saturating_add(self.reasoning)
    }

    pub fn total(&self) -> u64 {
        self.total_in().saturating_add(self.total_out())
    }

    /// The usage to bill for an attempt that connected, whether it finished, failed or was cancelled: the provider's
    /// count as far as it goes, and a marked estimate for the rest.
    pub fn settle(request: &Request, answer: &Answer) -> Self {
        let mut usage = answer.usage.unwrap_or_default();
        if usage.total_in() == 0 {
            usage.input = estimate_request(request);
            usage.estimated = true;
        }
        // A count from before the end, such as Anthropic's first, leaves out what was streamed after it.
        let is_final = answer.stop_reason.is_some() && usage.total_out() > 0;
        let streamed = estimate_output(&answer.message);
        if !is_final && streamed > usage.total_out() {
            usage.reasoning = estimate_text(&answer.message.thinking);
            usage.output = streamed - usage.reasoning;
            usage.estimated = true;
        }
        usage
    }
}

/// Billionths of a US dollar.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    pub input_nano_usd: u64,
    pub output_nano_usd: u64,
}

impl Cost {
    pub fn total_nano_usd(&self) -> u64 {
        self.input_nano_usd.saturating_add(self.output_nano_usd)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bill {
    pub provider: String,
    pub model: String,
    pub usage: Usage,
    /// `None` for a model with no known price.
    pub cost: Option<Cost>,
}

/// US dollars per million tokens, as `agent.toml` gives them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    #[serde(rename = "in")]
    pub input: f64,
    /// Reasoning costs the same.
    #[serde(rename = "out")]
    pub output: f64,
    /// As `in` if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cached: Option<f64>,
    /// As `in` if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_write: Option<f64>,
}

impl Price {
    pub fn cost(&self, usage: &Usage) -> Cost {
        let input = [
            (usage.input, self.input),
            (usage.cached, self.cached.unwrap_or(self.input)),
            (usage.cache_write, self.cache_write.unwrap_or(self.input)),
        ];
        Cost { input_nano_usd: charge(&input), output_nano_usd: charge(&[(usage.total_out(), self.output)]) }
    }

    pub(crate) fn is_valid(&self) -> bool {
        let mut rates = [Some(self.input), Some(self.output), self.cached, self.cache_write].into_iter().flatten();
        rates.all(|rate| rate.is_finite() && rate >= 0.0)
    }
}

/// Money is summed in billionths of a dollar.
pub fn nano_usd(usd: f64) -> u64 {
    (usd * 1e9).round() as u64
}

/// Each rate becomes an integer before it is multiplied, and the sum is rounded once.
fn charge(tokens_and_rates: &[(u64, f64)]) -> u64 {
    let per_million = tokens_and_rates
        .iter()
        .map(|&(tokens, usd)| u128::from(tokens) * u128::from(nano_usd(usd)))
        .fold(500_000, u128::saturating_add);
    u64::try_from(per_million / 1_000_000).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Assistant, Message, StopReason};

    #[test]
    fn each_class_has_its_own_rate() {
        let price = Price { input: 1.0, output: 4.0, cached: Some(0.1), cache_write: Some(1.25) };
        let usage = Usage { input: 10, cached: 990, cache_write: 100, output: 7, reasoning: 3, estimated: false };
        assert_eq!(price.cost(&usage), Cost { input_nano_usd: 10_000 + 99_000 + 125_000, output_nano_usd: 40_000 });
    }

    #[test]
    fn absurd_counts_saturate() {
        let usage = Usage { input: u64::MAX, cached: u64::MAX, output: u64::MAX, reasoning: 1, ..Usage::default() };
        let price = Price { input: 1e30, output: 1e30, ..Price::default() };
        assert_eq!(price.cost(&usage).total_nano_usd(), u64::MAX);
    }

    fn settled(usage: Option<Usage>, stop_reason: Option<StopReason>) -> Usage {
        let message = Assistant { text: "x".repeat(400), ..Assistant::default() };
        Usage::settle(&Request::new([Message::user("y".repeat(800))]), &Answer { message, usage, stop_reason })
    }

    #[test]
    fn a_finished_count_is_taken_as_it_is() {
        let counted = Usage { input: 3, output: 2, ..Usage::default() };
        assert_eq!(settled(Some(counted), Some(StopReason::Stop)), counted);
    }

    #[test]
    fn a_call_with_no_count_gets_a_marked_estimate() {
        assert_eq!(settled(None, None), Usage { input: 204, output: 100, estimated: true, ..Usage::default() });
    }

    #[test]
    fn a_cancelled_call_keeps_its_counted_input() {
        let early = Usage { input: 3, cached: 900, output: 1, ..Usage::default() };
        assert_eq!(settled(Some(early), None), Usage { output: 100, estimated: true, ..early });
    }
}
