//! The search for the largest `fleet` or `audience` that a system holds within its latency bound.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::{Figure, Outcome, Plan, Scenario, WrongEntry};

/// A trial that is this far behind cannot make its bound, so it ends early.
const TRIAL_PATIENCE: Duration = Duration::from_secs(1);

/// How far and how finely to search.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub most: u32,
    /// Each halves the gap between the largest size held and the smallest not held, which starts at a factor of two.
    pub refinements: u32,
}

/// Runs `trial` from the plan's size on, and returns the largest that held, with that size as its headline.
pub async fn find_limit(
    plan: &Plan,
    limit: Limit,
    mut trial: impl AsyncFnMut(&Plan) -> Result<Outcome>,
) -> Result<Outcome> {
    let (bound_ms, first, unit) = match plan.scenario {
        Scenario::Fleet => (50.0, plan.threads, "threads"),
        Scenario::Audience => (100.0, plan.connections, "connections"),
        other => bail!("only fleet and audience have a limit to find, not {other}"),
    };
    let mut search = Search { held: 0, failed: None, limit };
    let (mut size, mut best, mut reason) = (Some(first.min(limit.most)), None, String::new());
    while let Some(tried) = size {
        let mut plan = Plan { patience: TRIAL_PATIENCE, ..plan.clone() };
        match plan.scenario {
            Scenario::Fleet => (plan.threads, plan.connections) = (tried, plan.connections.min(tried)),
            _ => plan.connections = tried,
        }
        let held = match trial(&plan).await {
            Err(error) if error.is::<WrongEntry>() => return Err(error),
            Err(error) => Err(format!("{error:#}")),
            Ok(outcome) => match outcome.latency.as_ref().map_or(f64::INFINITY, |latency| latency.p99_ms) {
                p99_ms if p99_ms < bound_ms => Ok(outcome),
                p99_ms => Err(format!("p99 was {p99_ms:.0} ms")),
            },
        };
        size = search.next(tried, held.is_ok());
        match held {
            Ok(outcome) => best = Some(outcome),
            Err(why) => reason = format!("not even {tried} {unit} held: {why}"),
        }
    }
    let mut best = best.context(reason)?;
    let name = if search.failed.is_some() { "limit" } else { "limit, at least" };
    best.figures.insert(0, Figure::new(name, search.held.into(), unit));
    Ok(best)
}

struct Search {
    held: u32,
    failed: Option<u32>,
    limit: Limit,
}

impl Search {
    /// Doubles or halves until the limit is bracketed, then narrows the bracket.
    fn next(&mut self, tried: u32, held: bool) -> Option<u32> {
        match held {
            true => self.held = tried,
            false => self.failed = Some(tried),
        }
        let next = match (self.held, self.failed) {
            (held, None) => (held * 2).min(self.limit.most),
            (0, Some(failed)) => Some(failed / 2).filter(|&half| half >= 10)?,
            (held, Some(failed)) => {
                self.limit.refinements = self.limit.refinements.checked_sub(1)?;
                held.midpoint(failed)
            }
        };
        (next > self.held).then_some(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trials(first: u32, capacity: u32) -> Vec<u32> {
        let mut search = Search { held: 0, failed: None, limit: Limit { most: 10_000, refinements: 2 } };
        std::iter::successors(Some(first), |&tried| search.next(tried, tried <= capacity)).collect()
    }

    #[test]
    fn the_search_closes_in_from_either_side_and_always_ends() {
        assert_eq!(trials(1000, 3300), [1000, 2000, 4000, 3000, 3500]);
        assert_eq!(trials(1000, 400), [1000, 500, 250, 375, 437]);
        assert_eq!(trials(4000, 99_999), [4000, 8000, 10_000]);
        assert_eq!(trials(50, 0), [50, 25, 12]);
    }
}
