//! The tie between an ephemeral thread and the reader whose leaving closes it.

use fascicle_actors::Control;
use fascicle_wire::Fault;

use super::Service;
use crate::Caller;

/// Tells a thread that its client has gone, when it is dropped.
pub(crate) struct Attachment(Option<Box<(Service, Caller, String)>>);

impl Service {
    pub(crate) fn attach(&self, caller: &Caller, thread: &str) -> Result<Attachment, Fault> {
        caller.may_send(thread)?;
        Ok(Attachment(Some(Box::new((self.clone(), caller.clone(), thread.to_owned())))))
    }
}

impl Attachment {
    /// For a reader that the node has failed, and that will come back.
    pub fn release(mut self) {
        self.0 = None;
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let Some((service, caller, thread)) = self.0.take().map(|tie| *tie) else { return };
        // A node's restart ends no thread.
        if !service.is_stopping() {
            service.0.runtime.clone().spawn(async move {
                if let Err(fault) = service.control(&caller, &thread, Control::Disconnect, None).await {
                    tracing::debug!(thread, %fault, "cannot tell a thread that its client left");
                }
            });
        }
    }
}
