//! Drives one request: the socket, and the stall deadline.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt};
use reqwest::Response;
use tokio::time::{Instant, Sleep};

use super::failure;
use super::reader::Reader;
use crate::protocol::{Decoder, Output};
use crate::{EngineError, ErrorKind, Event, Secret};

/// A successful response, and what is needed to read it.
pub(crate) struct Opened {
    pub response: Response,
    pub decoder: Box<dyn Decoder>,
    pub output: Output,
}

type Chunks = BoxStream<'static, reqwest::Result<Bytes>>;

pub(crate) struct Attempt {
    state: State,
    reader: Option<Reader>,
    deadline: Deadline,
    /// Struck from whatever the provider echoes.
    key: Option<Secret>,
    announce: bool,
}

enum State {
    Opening(BoxFuture<'static, Result<Opened, EngineError>>),
    Reading(Chunks),
    /// The error follows the events that were read before it.
    Closed(Option<EngineError>),
}

impl Attempt {
    pub(crate) fn new(
        stall: Duration,
        key: Option<Secret>,
        open: impl Future<Output = Result<Opened, EngineError>> + Send + 'static,
    ) -> Self {
        let deadline = Deadline { stall, progress_at: None, timer: None };
        Self { state: State::Opening(open.boxed()), reader: None, deadline, key, announce: true }
    }

    /// For a stream that carries its own [`Event::Connected`].
    pub(crate) fn without_connected(self) -> Self {
        Self { announce: false, ..self }
    }

    /// Takes one step on the socket.
    fn advance(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), EngineError>> {
        match (&mut self.state, &mut self.reader) {
            (State::Opening(open), _) => {
                let Poll::Ready(opened) = open.poll_unpin(cx) else { return self.deadline.poll(cx).map(Err) };
                let Opened { response, decoder, mut output } = opened?;
                output.events.extend(self.announce.then_some(Event::Connected));
                self.reader = Some(Reader::new(decoder, output));
                self.state = State::Reading(response.bytes_stream().boxed());
                self.deadline.progress_at = None;
                Poll::Ready(Ok(()))
            }
            (State::Reading(chunks), Some(reader)) => Poll::Ready(match chunks.poll_next_unpin(cx) {
                Poll::Ready(Some(Ok(chunk))) => {
                    reader.feed(&chunk)?;
                    if std::mem::take(&mut reader.output.progressed) {
                        self.deadline.progress_at = None;
                    } else if let Poll::Ready(stalled) = self.deadline.poll(cx) {
                        reader.close(stalled)?;
                    }
                    Ok(())
                }
                Poll::Ready(Some(Err(error))) => {
                    let message = format!("the provider's stream broke: {}", failure::cause(error));
                    reader.close(EngineError::new(ErrorKind::Cut, message))
                }
                Poll::Ready(None) => reader.close(EngineError::cut()),
                Poll::Pending => reader.close(std::task::ready!(self.deadline.poll(cx))),
            }),
            _ => unreachable!("a closed attempt is not advanced"),
        }
    }
}

impl Stream for Attempt {
    type Item = Result<Event, EngineError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            match this.reader.as_mut().and_then(|reader| reader.output.events.pop_front()) {
                Some(Event::Raw(raw)) => return Poll::Ready(Some(Ok(Event::Raw(failure::mask(raw, &this.key))))),
                Some(event) => return Poll::Ready(Some(Ok(event))),
                None => {}
            }
            if let State::Closed(error) = &mut this.state {
                return Poll::Ready(error.take().map(Err));
            }
            let step = std::task::ready!(this.advance(cx));
            if this.reader.as_ref().is_some_and(|reader| reader.output.finished) {
                if let State::Reading(chunks) = std::mem::replace(&mut this.state, State::Closed(None)) {
                    release(chunks, cx);
                }
            } else if let Err(error) = step {
                this.state = State::Closed(Some(failure::presentable(error, &this.key)));
            }
        }
    }
}

/// A connection goes back to the pool only once its body has been read to the end, which may be a packet later.
fn release(mut chunks: Chunks, cx: &mut Context<'_>) {
    if !matches!(chunks.poll_next_unpin(cx), Poll::Ready(None | Some(Err(_)))) {
        let drain = async move { while let Some(Ok(_)) = chunks.next().await {} };
        tokio::spawn(tokio::time::timeout(Duration::from_secs(1), drain));
    }
}

/// Progress only clears a field. The timer is moved when it fires, so once per `stall` and not once per token.
struct Deadline {
    stall: Duration,
    /// `None` until we next have to wait, so that the time our own reader takes is not held against the provider.
    progress_at: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Deadline {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<EngineError> {
        let due = *self.progress_at.get_or_insert_with(Instant::now) + self.stall;
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(due)));
        loop {
            std::task::ready!(timer.as_mut().poll(cx));
            if timer.deadline() >= due {
                let message = format!("the provider made no progress for {:?} (stall_timeout_s)", self.stall);
                return Poll::Ready(EngineError::new(ErrorKind::Stall, message));
            }
            timer.as_mut().reset(due);
        }
    }
}
