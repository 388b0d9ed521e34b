use std::time::Duration;

use crate::EngineError;

/// When to try a failed call again. It only decides; the caller waits and retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryPolicy {
    /// Attempts in all, the first included.
    pub max_attempts: u32,
    /// The wait after the first failure. It doubles with each further one.
    pub first_delay: Duration,
    /// Where the doubling stops.
    pub max_delay: Duration,
    /// A provider that asks for a longer wait gets no retry: an earlier one would fail, and a caller is better served
    /// by the error than by a silent hour.
    pub max_retry_after: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            max_attempts: 4,
            first_delay: Duration::from_millis(500),
            max_delay: Duration::from_secs(30),
            max_retry_after: Duration::from_secs(300),
        }
    }
}

impl RetryPolicy {
    /// The wait after attempt number `attempt` (from 1) failed with `error`, or `None` to give up.
    pub fn delay(&self, attempt: u32, error: &EngineError) -> Option<Duration> {
        self.delay_with_jitter(attempt, error, fastrand::f64())
    }

    /// [`delay`](Self::delay) as a pure function. `jitter`, from 0 to 1, adds up to a quarter of the backoff, so that
    /// threads which failed together do not come back together.
    pub fn delay_with_jitter(&self, attempt: u32, error: &EngineError, jitter: f64) -> Option<Duration> {
        let asked = error.retry_after().unwrap_or_default();
        if !error.is_retryable() || attempt >= self.max_attempts || asked > self.max_retry_after {
            return None;
        }
        let doubling = 2u32.saturating_pow(attempt.saturating_sub(1));
        let backoff = self.first_delay.saturating_mul(doubling).min(self.max_delay);
        Some(backoff.max(asked).saturating_add(backoff.mul_f64(jitter.clamp(0.0, 1.0) / 4.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delay_ms(attempt: u32, error: &EngineError, jitter: f64) -> Option<u128> {
        RetryPolicy::default().delay_with_jitter(attempt, error, jitter).map(|delay| delay.as_millis())
    }

    #[test]
    fn backoff_doubles_from_half_a_second_until_the_last_attempt() {
        let delays = [1, 2, 3, 4].map(|attempt| delay_ms(attempt, &EngineError::cut(), 0.0));
        assert_eq!(delays, [Some(500), Some(1000), Some(2000), None]);
        assert_eq!(delay_ms(1, &EngineError::cut(), 1.0), Some(625));
    }

    #[test]
    fn backoff_has_a_ceiling() {
        let policy = RetryPolicy { max_attempts: u32::MAX, ..RetryPolicy::default() };
        assert_eq!(policy.delay_with_jitter(1000, &EngineError::cut(), 0.0), Some(policy.max_delay));
    }

    #[test]
    fn retry_after_is_never_undercut() {
        let asks = |ms| EngineError { retry_after_ms: Some(ms), ..EngineError::http(429, "slow down") };
        assert_eq!(delay_ms(1, &asks(7000), 0.0), Some(7000));
        assert_eq!(delay_ms(1, &asks(3_600_000), 0.0), None);
    }

    #[test]
    fn only_transient_statuses_are_retried() {
        let retried = |status| delay_ms(1, &EngineError::http(status, ""), 0.0).is_some();
        assert!([408, 409, 429, 500, 503, 529].into_iter().all(retried));
        assert!(![400, 401, 402, 403, 404, 422].into_iter().any(retried));
    }
}
