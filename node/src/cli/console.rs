use clap::Args;
use fascicle_client::Access;

use super::target::Target;
use super::terminal;

/// Prints a link that signs you in to the node's web console. The link holds your token
#[derive(Args)]
pub struct Console {
    #[command(flatten)]
    target: Target,
}

impl Console {
    pub async fn run(self) -> anyhow::Result<()> {
        terminal::line(link(&self.target.access()?))
    }
}

/// A browser sends a fragment to no server, so the token reaches no proxy's log.
pub(super) fn link(access: &Access) -> String {
    format!("{}/#token={}", access.http, access.token)
}
