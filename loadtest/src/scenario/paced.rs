//! `fleet` and `audience`: tokens leave on a fixed schedule, whether or not the system keeps up.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Instant;

use anyhow::{Result, ensure};
use tokio::task::coop::unconstrained;
use tokio::time::sleep_until;

use super::session::Session;
use crate::tally::{Schedule, Tally, Timing};
use crate::{Outcome, Plan, Writer};

/// A generator that is itself behind still reads between its sends.
const MAX_SENT_AT_ONCE: u64 = 16_384;

pub(super) async fn run(mut session: Session<'_>) -> Result<Outcome> {
    let plan = session.plan;
    session.subscribe(plan.subscribers()).await?;
    let writers = session.writers().await?;
    let schedule = Schedule { start: Instant::now(), threads: plan.threads, rate: plan.rate };
    session.tally.time_by(Timing::Scheduled(schedule));
    session.crew.spawn(unconstrained(send(plan.clone(), schedule, writers, session.tally.clone())));
    let meter = session.measure().await?;
    session.finish_live(meter).await
}

async fn send(plan: Plan, schedule: Schedule, mut writers: Vec<Box<dyn Writer>>, tally: Rc<Tally>) -> Result<()> {
    let audience = u64::from(plan.subscribers() / plan.threads);
    let mut sent = 0;
    while !tally.is_stopped() {
        let now = Instant::now();
        let behind = now.saturating_duration_since(schedule.due(tally.count() / audience));
        ensure!(behind < plan.patience, "the deliveries fell {:?} behind the schedule", plan.patience);
        let due = schedule.due_by(now).clamp(sent, sent + MAX_SENT_AT_ONCE);
        for place in std::mem::replace(&mut sent, due)..due {
            let thread = (place % u64::from(plan.threads)) as u32;
            writers[(thread % plan.writers()) as usize].append(thread, tally.send(thread, 1));
        }
        exchange(&mut writers, async {
            tokio::task::yield_now().await;
            sleep_until(schedule.due(sent).into()).await;
        })
        .await?;
    }
    exchange(&mut writers, std::future::pending()).await
}

/// Sends what the writers have queued and takes their acknowledgements, until `pause` is over.
async fn exchange(writers: &mut [Box<dyn Writer>], pause: impl Future<Output = ()>) -> Result<()> {
    let mut pause = pin!(pause);
    poll_fn(|cx| {
        if pause.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Ok(()));
        }
        for writer in &mut *writers {
            while writer.poll_acknowledged(cx)?.is_ready() {}
        }
        Poll::Pending
    })
    .await
}
