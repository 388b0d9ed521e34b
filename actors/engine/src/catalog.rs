//! Published prices and context windows, from the table that `genai-prices` bundles.

use std::sync::Once;

use genai_prices::{Calculator, PriceCalculation, PriceRequest, UsageKey};
use url::Url;

use crate::{Cost, Usage};

/// Decodes the table on a thread of its own, since that takes tens of milliseconds.
pub(crate) fn preload() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        // If no thread can be had, the first lookup decodes it.
        let _ = std::thread::Builder::new().name("prices".into()).spawn(Calculator::bundled);
    });
}

/// The address picks the price list: the same model costs something else, or nothing, at another server.
fn calculate(url: &Url, model: &str, usage: &Usage) -> Option<PriceCalculation> {
    let calculator = Calculator::bundled();
    let provider = calculator.find_provider(None, Some(url.as_str())).ok()??;
    let usage = genai_prices::Usage::from([
        (UsageKey::INPUT_TOKENS, usage.total_in() as f64),
        (UsageKey::CACHE_READ_TOKENS, usage.cached as f64),
        (UsageKey::CACHE_WRITE_TOKENS, usage.cache_write as f64),
        (UsageKey::OUTPUT_TOKENS, usage.total_out() as f64),
        (UsageKey::OUTPUT_REASONING_TOKENS, usage.reasoning as f64),
    ]);
    calculator.calculate(&PriceRequest::new(model, &usage).with_provider_id(provider.id())).ok()
}

pub(crate) fn cost(url: &Url, model: &str, usage: &Usage) -> Option<Cost> {
    let price = calculate(url, model, usage)?;
    let nano = |usd: f64| (usd * 1e9).round() as u64;
    // A fee per request is in the total alone.
    let output_nano_usd = nano(price.output_price);
    Some(Cost { input_nano_usd: nano(price.total_price).saturating_sub(output_nano_usd), output_nano_usd })
}

pub(crate) fn context_window(url: &Url, model: &str) -> Option<u64> {
    let found = calculate(url, model, &Usage::default())?;
    let provider = Calculator::bundled().find_provider(Some(&found.provider_id), None).ok()??;
    provider.models().find(|model| model.id() == found.model_id)?.context_window()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_model_is_priced_by_class_and_only_at_its_own_address() {
        let url = |text: &str| Url::parse(text).unwrap();
        let (home, model) = (url("https://api.anthropic.com/v1/messages"), "claude-haiku-4-5-20251001");
        let usage = Usage { input: 100, cached: 1000, cache_write: 200, output: 10, reasoning: 5, estimated: false };
        let expected = Cost { input_nano_usd: 100_000 + 100_000 + 250_000, output_nano_usd: 75_000 };
        assert_eq!(cost(&home, model, &usage), Some(expected));
        assert_eq!(context_window(&home, model), Some(200_000));
        assert_eq!(cost(&home, "no-such-model", &usage), None);
        assert_eq!(cost(&url("https://models.example/v1/messages"), model, &usage), None);
    }
}
