//! The search for the largest `fleet` or `audience` that a system holds within its latency bound.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::{Figure, Outcome, Plan, Scenario, WrongEntry};

/// A trial that is this far behind cannot make its bound, so it ends early.
const TRIAL_PATIENCE: Duration = Duration::from_secs(1);

/// The first step is short, since a search often starts near its end. Later ones double or halve.
const FIRST_STEP: f64 = 1.4;
const LEAST_SIZE: u32 = 10;
/// How often a spoilt trial is run again.
const REPEATS: usize = 2;

/// How far and how finely to search.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub most: u32,
    /// The search ends once a size this many times the largest that held has failed.
    pub resolution: f64,
    /// After this long, it ends as soon as one size has held and another has failed.
    pub within: Duration,
}

impl Default for Limit {
    fn default() -> Self {
        Self { most: 64_000, resolution: 1.06, within: Duration::from_secs(300) }
    }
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
    let (mut search, started) = (Search::new(limit), Instant::now());
    let (mut size, mut best, mut reason) = (Some(first.min(limit.most)), None, String::new());
    while let Some(tried) =
        size.filter(|_| best.is_none() || search.failed.is_none() || started.elapsed() < limit.within)
    {
        let mut plan = Plan { patience: TRIAL_PATIENCE, ..plan.clone() };
        match plan.scenario {
            Scenario::Fleet => (plan.threads, plan.connections) = (tried, plan.connections.min(tried)),
            _ => plan.connections = tried,
        }
        let mut outcome = trial(&plan).await;
        // One hiccup of the machine would put a ceiling on the whole search. A system's own stalls come again.
        for _ in 0..REPEATS {
            if outcome.as_ref().is_ok_and(|outcome| is_spoilt(outcome, bound_ms)) {
                outcome = trial(&plan).await;
            }
        }
        let held = match outcome {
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
    best.figures.extend(search.failed.map(|failed| Figure::new("not held", failed.into(), unit)));
    Ok(best)
}

/// Whether the trial missed its bound though most of its intervals held it.
fn is_spoilt(outcome: &Outcome, bound_ms: f64) -> bool {
    let held = outcome.timeline.iter().filter(|interval| interval.p99_ms.is_some_and(|p99_ms| p99_ms < bound_ms));
    held.count() > outcome.timeline.len() / 2 && outcome.latency.as_ref().is_some_and(|all| all.p99_ms >= bound_ms)
}

struct Search {
    held: u32,
    failed: Option<u32>,
    step: f64,
    limit: Limit,
}

impl Search {
    fn new(limit: Limit) -> Self {
        Self { held: 0, failed: None, step: FIRST_STEP, limit }
    }

    /// Steps up or down until the limit is bracketed, then narrows the bracket.
    fn next(&mut self, tried: u32, held: bool) -> Option<u32> {
        match held {
            true => self.held = tried,
            false => self.failed = Some(tried),
        }
        let (step, size) = (std::mem::replace(&mut self.step, 2.0), f64::from(tried));
        let next = match (self.held, self.failed) {
            (_, None) => ((size * step).ceil() as u32).min(self.limit.most),
            (0, Some(_)) => Some((size / step) as u32).filter(|&less| less >= LEAST_SIZE)?,
            (held, Some(failed)) if f64::from(failed) <= f64::from(held) * self.limit.resolution => return None,
            (held, Some(failed)) => held.midpoint(failed),
        };
        (next > self.held).then_some(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trials(first: u32, capacity: u32) -> Vec<u32> {
        let mut search = Search::new(Limit { most: 10_000, resolution: 1.11, ..Limit::default() });
        std::iter::successors(Some(first), |&tried| search.next(tried, tried <= capacity)).collect()
    }

    #[test]
    fn the_search_closes_in_from_either_side_and_always_ends() {
        assert_eq!(trials(1000, 3300), [1000, 1400, 2800, 5600, 4200, 3500, 3150, 3325]);
        assert_eq!(trials(1000, 400), [1000, 714, 357, 535, 446, 401, 379]);
        assert_eq!(trials(4000, 99_999), [4000, 5600, 10_000]);
        assert_eq!(trials(50, 0), [50, 35, 17]);
    }
}
