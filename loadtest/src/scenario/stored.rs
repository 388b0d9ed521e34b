//! `replay` and `idle`: what a system does with things at rest.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use super::ingest::saturate;
use super::meter::Meter;
use super::session::Session;
use crate::{Figure, Outcome, report};

const FILL_BATCH: u32 = 500;
const FILL_IN_FLIGHT: u32 = 4 * FILL_BATCH;

/// Ends when every reader has the whole thread, or the plan's time is up.
pub(super) async fn replay(mut session: Session<'_>) -> Result<Outcome> {
    let (plan, system, entries) = (session.plan, session.system, session.plan.entries);
    session.progress.set_message("storing the thread");
    let appends = (0..entries).step_by(FILL_BATCH as usize).map(move |first| (0, FILL_BATCH.min(entries - first)));
    let writer = session.writers().await?.remove(0);
    session.crew.spawn(saturate(writer, appends, FILL_IN_FLIGHT, session.tally.clone()));
    session.crew.reach(&session.tally, entries.into(), plan.patience).await?;

    let tally = session.tally.for_reading_back();
    session.tally = tally.clone();
    let expected = u64::from(entries) * u64::from(plan.connections);
    let mut meter = Meter::start(plan, &tally, system.usage());
    session.subscribe(plan.connections).await?;
    while tally.count() < expected && (meter.elapsed() < plan.duration || tally.count() == 0) {
        ensure!(meter.elapsed() < plan.duration + plan.patience, "the readers got nothing");
        timeout(Meter::interval(plan), session.crew.reach(&tally, expected, plan.patience)).await.unwrap_or(Ok(()))?;
        report::show_sample(session.progress, meter.sample(&tally, system.usage()), plan, false);
    }
    if tally.count() == expected {
        meter.trim(&tally);
    }
    let figure = Figure::new("read", meter.per_second(), "entries/s");
    Ok(session.finish(meter, figure))
}

/// Every connection subscribes to the first thread, and gets one token to show that it is alive.
pub(super) async fn idle(mut session: Session<'_>) -> Result<Outcome> {
    let (plan, system) = (session.plan, session.system);
    let resident_bytes = || system.usage().map(|usage| usage.resident_bytes).context("idle needs a server of its own");
    let writer = session.writers().await?.remove(0);
    let before = resident_bytes()?;
    session.subscribe(plan.connections).await?;
    let mut meter = Meter::start(plan, &session.tally, system.usage());
    session.progress.set_message("idling");
    while meter.elapsed() < plan.duration {
        let pause = Meter::interval(plan).max(Duration::from_millis(50));
        session.crew.during(sleep(pause).map(Ok)).await?;
        report::show_sample(session.progress, meter.sample(&session.tally, system.usage()), plan, false);
    }
    let kib = resident_bytes()?.saturating_sub(before) as f64 / 1024.0 / f64::from(plan.connections);

    let acknowledgements = session.tally.for_reading_back();
    session.tally.send(0, 1);
    session.crew.spawn(saturate(writer, std::iter::once((0, 1)), 0, acknowledgements));
    session.drain(plan.connections).await?;
    Ok(session.finish(meter, Figure::new("memory", kib, "KiB/connection")))
}
