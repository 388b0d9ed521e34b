//! `burst`: one writer stays a fixed number of tokens ahead of the slowest subscriber.
//!
//! That saturates any system without overrunning those that drop a slow reader.

use std::future::poll_fn;
use std::task::Poll;

use anyhow::Result;

use super::session::Session;
use crate::Outcome;
use crate::tally::Timing;

/// The tokens in flight are sent in this many groups, so that the next is on its way while the last is delivered.
const GROUPS: u32 = 4;

pub(super) async fn run(mut session: Session<'_>) -> Result<Outcome> {
    let (plan, tally) = (session.plan.clone(), session.tally.clone());
    let appends_in_group = (plan.in_flight / GROUPS / plan.batch).max(1);
    let groups = (plan.in_flight / (appends_in_group * plan.batch)) as usize;
    tally.time_by(Timing::grouped(appends_in_group * plan.batch));
    session.subscribe(plan.subscribers()).await?;
    let mut writer = session.writers().await?.remove(0);
    session.crew.spawn(poll_fn(move |cx| {
        while !tally.is_stopped() && tally.poll_open_group(plan.subscribers(), groups, cx.waker()).is_ready() {
            (0..appends_in_group).for_each(|_| writer.append(0, tally.send(0, plan.batch)));
        }
        while writer.poll_acknowledged(cx)?.is_ready() {}
        Poll::Pending
    }));
    let meter = session.measure().await?;
    session.finish_live(meter).await
}
