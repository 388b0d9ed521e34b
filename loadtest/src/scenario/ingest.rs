//! `ingest` and `replicated`: each connection keeps a fixed number of tokens in flight, over its share of the threads.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result};

use super::session::Session;
use crate::tally::Tally;
use crate::{Figure, Outcome, Writer};

pub(super) async fn run(mut session: Session<'_>) -> Result<Outcome> {
    let plan = session.plan;
    for (first, writer) in (0..).zip(session.writers().await?) {
        let threads = (first..plan.threads).step_by(plan.writers() as usize).cycle();
        let batch = plan.batch;
        let appends = threads.map(move |thread| (thread, batch));
        session.crew.spawn(saturate(writer, appends, plan.in_flight.max(batch) - batch, session.tally.clone()));
    }
    let meter = session.measure().await?;
    session.drain(plan.threads).await?;
    session.read_back().await?;
    let figure = Figure::new("acknowledged", meter.per_second(), "acknowledged/s");
    Ok(session.finish(meter, figure))
}

/// Sends `appends`, each a thread and a number of tokens, whenever at most `threshold` tokens are in flight.
pub(super) async fn saturate(
    mut writer: Box<dyn Writer>,
    mut appends: impl Iterator<Item = (u32, u32)>,
    threshold: u32,
    tally: Rc<Tally>,
) -> Result<()> {
    // When tokens were sent, and how many of them are still in flight.
    let mut flights = VecDeque::<(Instant, u32)>::new();
    let mut in_flight = 0;
    loop {
        let before = in_flight;
        while in_flight <= threshold
            && !tally.is_stopped()
            && let Some((thread, count)) = appends.next()
        {
            writer.append(thread, tally.send(thread, count));
            in_flight += count;
        }
        if in_flight == 0 {
            return Ok(());
        }
        flights.extend((in_flight > before).then(|| (Instant::now(), in_flight - before)));
        let mut acknowledged = poll_fn(|cx| writer.poll_acknowledged(cx)).await?;
        let now = Instant::now();
        while acknowledged > 0 {
            let (sent, left) = flights.front_mut().context("more was acknowledged than was sent")?;
            let count = acknowledged.min(*left);
            tally.record(*sent, now, count.into());
            (*left, acknowledged, in_flight) = (*left - count, acknowledged - count, in_flight - count);
            flights.pop_front_if(|(_, left)| *left == 0);
        }
    }
}
