//! For a future that shares its task with a busy stream, and is rarely ready.
//!
//! `select!` would poll it for every event. A poll of a cancellation token takes its lock, which all streams share.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

struct Bell {
    rung: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.rung.store(true, Ordering::Release);
        self.task.wake();
    }
}

/// Polls `future` only after it has asked to be.
pub async fn seldom<T>(future: impl Future<Output = T>) -> T {
    let bell = Arc::new(Bell { rung: true.into(), task: AtomicWaker::new() });
    let (waker, mut future) = (Waker::from(bell.clone()), pin!(future));
    poll_fn(|cx| {
        bell.task.register(cx.waker());
        if bell.rung.swap(false, Ordering::AcqRel) {
            future.as_mut().poll(&mut Context::from_waker(&waker))
        } else {
            Poll::Pending
        }
    })
    .await
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_future_is_polled_once_and_then_only_when_woken() {
        let (sender, mut receiver) = tokio::sync::oneshot::channel();
        let mut polls = 0;
        let mut waiting = Box::pin(seldom(poll_fn(|cx| {
            polls += 1;
            receiver.poll_unpin(cx)
        })));
        assert!((0..5).all(|_| (&mut waiting).now_or_never().is_none()));
        sender.send(7).unwrap();
        assert_eq!((waiting.now_or_never(), polls), (Some(Ok(7)), 2));
    }
}
