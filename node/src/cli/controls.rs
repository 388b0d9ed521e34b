use clap::Args;

use super::target::Target;

/// Each is a command that takes a thread, and the client's method that it calls.
macro_rules! controls {
    ($($(#[$help:meta])* $name:ident: $method:ident,)*) => {$(
        $(#[$help])*
        #[derive(Args)]
        pub struct $name {
            /// The thread's id
            thread: String,

            #[command(flatten)]
            target: Target,
        }

        impl $name {
            pub async fn run(self) -> anyhow::Result<()> {
                Ok(self.target.connect().await?.$method(&self.thread).await?)
            }
        }
    )*};
}

controls! {
    /// Cancels a thread's running invocation. What it had said so far is kept
    Cancel: cancel,
    /// Has a thread queue its messages and start nothing. A running invocation goes on
    Hold: hold,
    /// Lets a held thread answer its messages
    Release: release,
    /// Cancels a thread's work and ends it for good. Its entries stay readable
    Close: close,
    /// Removes a thread with its entries and its workspace, and frees its name. This cannot be undone
    Delete: delete,
}
