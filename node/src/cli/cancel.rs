use clap::Args;

use super::target::Target;

/// Cancels a thread's running invocation. What it had said so far is kept
#[derive(Args)]
pub struct Cancel {
    /// The thread's id
    thread: String,

    #[command(flatten)]
    target: Target,
}

impl Cancel {
    pub async fn run(self) -> anyhow::Result<()> {
        Ok(self.target.connect().await?.cancel(&self.thread).await?)
    }
}
