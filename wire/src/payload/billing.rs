//! What model calls cost.

shapes! {
    struct Tokens { r#in: u64, out: u64, total: u64 }
    optional {
        /// The part of `in` that was read from the provider's cache.
        cached: u64,
        /// The part of `in` that was written to the provider's cache.
        cache_write: u64,
        /// The part of `out` that was reasoning.
        reasoning: u64,
    }

    /// In US dollars.
    struct Cost { r#in: f64, out: f64, total: f64 }

    /// One model call.
    struct Billing { provider: String, model: String, tokens: Tokens, cost: Cost, duration_ms: u64 }
    optional {
        /// The provider reported no usage, so the tokens are a guess.
        estimated: bool,
        /// The model has no known price, so a cost of zero does not mean free.
        unpriced: bool,
    }

    /// The sum over an invocation or a thread. It is `estimated` or `unpriced` if any of its calls is.
    struct BillingTotal { tokens: Tokens, cost: Cost, calls: u64 }
    optional { estimated: bool, unpriced: bool }
}
