//! What every stream of server-sent events has in common: keep-alives, and an end when its token or its node goes.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use fascicle_wire::Fault;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::seldom::seldom;
use crate::{Caller, Service};

/// Proxies commonly give up after 30 or 60 s of silence.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const COMMENT: Bytes = Bytes::from_static(b": keep-alive\n\n");

/// Answers with `events`, each item of which is one or more whole events.
///
/// If they fail, the caller's token ends or the node stops, `last_words` gives the final events, in the route's own
/// protocol.
pub fn event_stream(
    service: &Service,
    caller: &Caller,
    events: impl Stream<Item = Result<Bytes, Fault>> + Send + 'static,
    last_words: impl FnOnce(Fault) -> Bytes + Send + 'static,
) -> Response {
    let period = KEEP_ALIVE.min(Duration::from_secs(service.limits().idle_s) / 3);
    let mut keep_alive = interval_at(Instant::now() + period, period);
    keep_alive.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (counted, caller) = (Counted::new(service), caller.clone());
    let interruption = Box::pin(seldom(async move {
        tokio::select! {
            fault = caller.ended() => fault,
            () = counted.stopping() => Fault::unavailable("the node is stopping"),
        }
    }));
    let mut open = Some((Box::pin(events), interruption, last_words));
    let body = stream::poll_fn(move |cx| {
        let Some((events, interruption, _)) = &mut open else { return Poll::Ready(None) };
        let fault = match interruption.poll_unpin(cx) {
            Poll::Ready(fault) => fault,
            Poll::Pending => match events.poll_next_unpin(cx) {
                Poll::Pending => return keep_alive.poll_tick(cx).map(|_| Some(COMMENT)),
                Poll::Ready(Some(Ok(bytes))) => return Poll::Ready(Some(bytes)),
                Poll::Ready(Some(Err(fault))) => fault,
                Poll::Ready(None) => return Poll::Ready(open.take().and(None)),
            },
        };
        Poll::Ready(open.take().map(|(.., last_words)| last_words(fault)))
    });
    let headers = [
        (header::CONTENT_TYPE.as_str(), "text/event-stream"),
        (header::CACHE_CONTROL.as_str(), "no-store, no-transform"),
        // Otherwise nginx holds events back until its buffer is full.
        ("x-accel-buffering", "no"),
    ];
    (headers, Body::from_stream(body.map(Ok::<_, Infallible>))).into_response()
}

struct Counted(Service);

impl Counted {
    fn new(service: &Service) -> Self {
        service.metrics().sse_streams.fetch_add(1, Relaxed);
        Self(service.clone())
    }

    async fn stopping(&self) {
        self.0.stopping().await;
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.metrics().sse_streams.fetch_sub(1, Relaxed);
    }
}
