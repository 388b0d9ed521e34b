//! Entries, in batches, to a sink.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fascicle_wire::{Entry, Fault};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{Entries, Shape};
use crate::{BoxError, Journal};

/// A batch that is waiting for its window stops growing here.
const BATCH_ENTRIES: usize = 1024;

#[async_trait]
pub trait Sink<E = Entry>: Send + 'static {
    /// The next batch waits for this one. An error ends the delivery.
    async fn deliver(&mut self, batch: Vec<E>) -> Result<(), BoxError>;
}

/// A running delivery. Dropping it stops it.
pub struct Delivery {
    journal: Arc<dyn Journal>,
    thread: String,
    /// The `seq` up to which the sink has taken everything.
    delivered: watch::Receiver<Result<u64, Fault>>,
    _task: AbortOnDropHandle<()>,
}

impl<E: Shape> Entries<E> {
    /// Hands the entries to `sink`. A batch that ends in a delta waits up to `window` for more.
    pub fn deliver_to(self, window: Duration, sink: impl Sink<E>) -> Delivery {
        let (progress, delivered) = watch::channel(Ok(0));
        let (journal, thread) = (self.source.journal.clone(), self.source.thread.clone());
        let task = tokio::spawn(async move {
            let outcome = self.pump(window, sink, &progress).await;
            drop(progress.send_replace(outcome.map(|()| u64::MAX)));
        });
        Delivery { journal, thread, delivered, _task: AbortOnDropHandle::new(task) }
    }

    async fn pump(
        mut self,
        window: Duration,
        mut sink: impl Sink<E>,
        progress: &watch::Sender<Result<u64, Fault>>,
    ) -> Result<(), Fault> {
        loop {
            let deadline = Instant::now() + window;
            while self.may_grow()
                && let Ok(fetched) = timeout_at(deadline, self.fetch()).await
            {
                fetched?;
            }
            if !self.unread.is_empty() {
                let delivered = sink.deliver(self.unread.drain(..).map(|unread| unread.value).collect()).await;
                delivered.map_err(|error| Fault::internal(error).within("the sink"))?;
            }
            if self.is_over {
                return Ok(());
            }
            drop(progress.send_replace(Ok(self.source.cursor)));
            self.fetch().await?;
        }
    }

    fn may_grow(&self) -> bool {
        !self.is_over && self.unread.len() < BATCH_ENTRIES && self.unread.back().is_some_and(|last| last.is_delta)
    }
}

impl Delivery {
    /// Waits until the sink has taken every entry that has committed so far.
    pub async fn drained(&self) -> Result<(), Fault> {
        let head = self.journal.thread(&self.thread).await?.seq;
        let mut delivered = self.delivered.clone();
        let reached = delivered.wait_for(|delivered| !delivered.as_ref().is_ok_and(|seq| *seq < head)).await;
        reached.map_err(|_| Fault::internal("the sink panicked"))?.clone().map(drop)
    }
}
