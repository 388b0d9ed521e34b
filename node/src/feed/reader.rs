//! A cursor into one thread. It reads from the tail when it can, and from history when it is behind.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use fascicle_log::Log;
use fascicle_log::tail::{Position, Segment, Watch};
use fascicle_wire::journal::{Read, Slice};
use fascicle_wire::{BatchBuilder, Fault, Projection, Run};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::render::{self, Framing, Renderer};

/// The most that a reader takes from history at once, and so about the most that it holds.
const HISTORY_BYTES: u32 = 136 << 10;
/// One chunk of history. Text is about four times the size of the records that it is made from.
const TEXT_SOURCE_BYTES: usize = 68 << 10;

/// What follows the segments that a reader has just given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// More can be taken at once.
    More,
    /// The waker is called when there is more.
    Wait,
    End,
}

pub struct Reader {
    log: Log,
    /// History is read here, so that a slow disk never stalls the caller's thread.
    runtime: Handle,
    watch: Watch,
    projection: Projection,
    head: u64,
    follow: bool,
    cursor: u64,
    loading: Option<AbortOnDropHandle<Result<Slice, Fault>>>,
    /// Taken and not yet handed out, so that a cancelled call loses nothing.
    staged: Vec<Arc<Segment>>,
    /// The SSE event after which the text starts, as its entry's `seq` and its index.
    resumed: Option<(u64, usize)>,
}

impl Reader {
    /// Without `follow`, the reader ends at the present head.
    pub async fn open(
        log: &Log,
        thread: &str,
        after: u64,
        projection: Projection,
        follow: bool,
    ) -> Result<Self, Fault> {
        let watch = log.watch(thread).await?;
        let head = watch.tail().head();
        if after > head {
            return Err(Fault::bad_request(format_args!("the cursor {after} is past the last entry; use 0 to {head}")));
        }
        let (log, runtime) = (log.clone(), Handle::current());
        Ok(Self {
            log,
            runtime,
            watch,
            projection,
            head,
            follow,
            cursor: after,
            loading: None,
            staged: Vec::new(),
            resumed: None,
        })
    }

    /// Steps back into the entry at the cursor, so that its SSE events after `index` come first.
    pub fn resume_after_event(&mut self, index: usize) {
        self.resumed = Some((self.cursor, index));
        self.cursor = self.cursor.saturating_sub(1);
    }

    /// The thread's last `seq` when the reader was opened.
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The last `seq` handed out, hidden or not.
    pub fn cursor(&self) -> u64 {
        self.staged.first().map_or(self.cursor, |segment| segment.run.first - 1)
    }

    pub fn projection(&self) -> &Projection {
        &self.projection
    }

    /// Moves the cursor over about `max_bytes` of entries, and adds them to `out`. The caller applies the filter.
    pub fn take(&mut self, cx: &mut Context<'_>, max_bytes: usize, out: &mut Vec<Arc<Segment>>) -> Result<Flow, Fault> {
        let flow = if self.is_done() {
            Flow::End
        } else if self.loading.is_some() {
            self.take_history(cx, out)?
        } else {
            self.take_tail(cx, max_bytes, out)?
        };
        Ok(if self.is_done() { Flow::End } else { flow })
    }

    /// A shorter way to [`Flow::Wait`] than [`Self::take`], which gives `copy` the first `seq` and the records. It serves
    /// a thread's only subscriber while that keeps up and wants every entry, and otherwise returns false.
    #[inline]
    pub fn take_live(&mut self, waker: &Waker, copy: impl FnOnce(u64, &BatchBuilder)) -> bool {
        self.follow
            && self.loading.is_none()
            && self.projection.filter.keeps_all()
            && self.watch.consume(self.cursor, waker, |records| {
                copy(self.cursor + 1, records);
                self.cursor += u64::from(records.count());
            })
    }

    fn is_done(&self) -> bool {
        !self.follow && self.cursor >= self.head
    }

    fn take_tail(
        &mut self,
        cx: &mut Context<'_>,
        max_bytes: usize,
        out: &mut Vec<Arc<Segment>>,
    ) -> Result<Flow, Fault> {
        let mut bytes = 0;
        let position = self.watch.read(self.cursor, cx.waker(), |segment| {
            let whole = segment.run.first > self.cursor;
            out.push(if whole { segment.clone() } else { Segment::new(segment.run.after(self.cursor)) });
            self.cursor = segment.run.last();
            bytes += segment.run.batch.bytes().len();
            bytes < max_bytes
        });
        match position {
            Position::Inside => Ok(Flow::More),
            Position::Live => Ok(Flow::Wait),
            Position::Ended => Ok(Flow::End),
            Position::Failed(fault) => Err(fault),
            Position::Behind => {
                let read = Read {
                    thread: self.watch.tail().thread().to_string(),
                    after: self.cursor,
                    filter: self.projection.filter.clone(),
                    max_entries: u32::MAX,
                    max_bytes: u32::try_from(max_bytes).map_or(HISTORY_BYTES, |max| max.min(HISTORY_BYTES)),
                };
                let log = self.log.clone();
                self.loading = Some(AbortOnDropHandle::new(self.runtime.spawn(async move { log.read(read).await })));
                self.take_history(cx, out)
            }
        }
    }

    fn take_history(&mut self, cx: &mut Context<'_>, out: &mut Vec<Arc<Segment>>) -> Result<Flow, Fault> {
        let Some(Poll::Ready(loaded)) = self.loading.as_mut().map(|loading| Pin::new(loading).poll(cx)) else {
            return Ok(Flow::Wait);
        };
        self.loading = None;
        let slice = loaded.map_err(Fault::unavailable)??;
        self.cursor = slice.through;
        out.extend(slice.runs.into_iter().map(Segment::new));
        Ok(Flow::More)
    }

    /// Waits until something is staged. False at the end.
    async fn stage(&mut self) -> Result<bool, Fault> {
        poll_fn(|cx| {
            while self.staged.is_empty() {
                let mut staged = std::mem::take(&mut self.staged);
                let flow = self.take(cx, TEXT_SOURCE_BYTES, &mut staged)?;
                self.staged = staged;
                match flow {
                    Flow::Wait if self.staged.is_empty() => return Poll::Pending,
                    Flow::End => break,
                    _ => {}
                }
            }
            Poll::Ready(Ok(!self.staged.is_empty()))
        })
        .await
    }

    /// The next entries that pass the filter, or `None` at the end. It is cancel-safe.
    pub async fn next_runs(&mut self) -> Option<Result<Vec<Run>, Fault>> {
        async {
            while self.stage().await? {
                let runs: Vec<_> =
                    self.staged.drain(..).flat_map(|segment| self.projection.filter.apply(&segment.run)).collect();
                if !runs.is_empty() {
                    return Ok(Some(runs));
                }
            }
            Ok(None)
        }
        .await
        .transpose()
    }

    /// The next entries as text in the reader's view, or `None` at the end. It is cancel-safe.
    pub async fn next_text(&mut self, framing: Framing) -> Option<Result<Bytes, Fault>> {
        async {
            while self.stage().await? {
                let tail = self.watch.tail();
                let (thread, projection) = (tail.thread(), &self.projection);
                let renderer = Renderer { log: &self.log, thread, tail: Some(tail), projection, framing };
                let (mut text, through) = renderer.shared(&self.staged).await?;
                self.staged.retain(|segment| segment.run.last() > through);
                if let Some(cut) = self.staged.first_mut().filter(|segment| segment.run.first <= through) {
                    *cut = Segment::new(cut.run.after(through));
                }
                if let Some((seq, index)) = self.resumed.take() {
                    text = render::without_events_through(text, seq, index);
                }
                if !text.is_empty() {
                    return Ok(Some(text));
                }
            }
            Ok(None)
        }
        .await
        .transpose()
    }
}
