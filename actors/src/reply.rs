//! The way back to a caller.

use fascicle_wire::Fault;
use tokio::sync::oneshot;

/// Answers exactly once. An actor that dies drops its mailbox, and so answers everyone who was waiting.
pub(crate) struct Reply<T>(Option<Box<Callback<T>>>);

type Callback<T> = dyn FnOnce(Result<T, Fault>) + Send;

impl<T: Send + 'static> Reply<T> {
    pub fn new(callback: impl FnOnce(Result<T, Fault>) + Send + 'static) -> Self {
        Self(Some(Box::new(callback)))
    }

    pub fn channel() -> (Self, impl Future<Output = Result<T, Fault>> + Send + 'static) {
        let (sender, receiver) = oneshot::channel();
        (Self::new(|result| drop(sender.send(result))), async { receiver.await.unwrap_or_else(|_| Err(stopped())) })
    }

    pub fn send(mut self, result: Result<T, Fault>) {
        if let Some(callback) = self.0.take() {
            callback(result);
        }
    }

    /// A reply that converts its value, and passes it on to this one.
    pub fn map<U: Send + 'static>(self, convert: impl FnOnce(U) -> T + Send + 'static) -> Reply<U> {
        Reply::new(|result| self.send(result.map(convert)))
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        if let Some(callback) = self.0.take() {
            callback(Err(stopped()));
        }
    }
}

pub(crate) fn stopped() -> Fault {
    Fault::unavailable("the thread restarted or moved before it answered; repeat the request")
}
