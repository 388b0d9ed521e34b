use clap::Args;

use super::target::Target;

/// Puts a node under load, checks every entry, and reports throughput and latency
///
/// Without --data or --node it starts a node of its own, and removes it afterwards.
#[derive(Args)]
#[command(mut_arg("data", |data| data.help("The data folder of a running node to test")))]
#[command(mut_arg("node", |node| node.help("A running node to test, as HOST or HOST:PORT; several with commas")))]
pub struct Loadtest {
    #[command(flatten)]
    arguments: fascicle_loadtest::Args,

    #[command(flatten)]
    target: Target,
}

impl Loadtest {
    pub async fn run(self) -> anyhow::Result<()> {
        // A variable alone never puts a real node under load.
        let named = self.target.is_named().then(|| self.target.access()).transpose()?;
        tokio::task::spawn_blocking(|| fascicle_loadtest::run(self.arguments, named)).await?
    }
}
