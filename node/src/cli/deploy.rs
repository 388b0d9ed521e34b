use std::path::PathBuf;

use clap::Args;
use fascicle_client::path_segment;
use fascicle_wire::api::{AgentInfo, AgentList};
use serde::de::IgnoredAny;

use super::target::Target;
use super::terminal;
use crate::{Deployment, Source};

/// Ships an agent's folder to the cluster, as a new version. Running invocations keep theirs
#[derive(Args)]
pub struct Deploy {
    /// The folder that holds agent.toml. Several may be named
    #[arg(required = true)]
    dir: Vec<PathBuf>,

    /// Print the name and the version as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: Target,
}

impl Deploy {
    pub async fn run(self) -> anyhow::Result<()> {
        let sources = Source::read_all(&self.dir)?;
        let client = self.target.connect().await?;
        for source in sources {
            let Deployment { agent, warnings } = client.post("/v1/agents", &source).await?;
            warnings.iter().for_each(|warning| terminal::note(format_args!("warning: {}: {warning}", agent.name)));
            if self.json {
                terminal::json_lines([agent])?;
            } else {
                terminal::line(format_args!("{} is at version {}", agent.name, agent.version))?;
            }
        }
        Ok(())
    }
}

/// Removes an agent with its files and secrets, and closes its threads. Their entries stay readable
#[derive(Args)]
pub struct Undeploy {
    /// The agent's name
    agent: String,

    #[command(flatten)]
    target: Target,
}

impl Undeploy {
    pub async fn run(self) -> anyhow::Result<()> {
        let path = format!("/v1/agents/{}", path_segment(&self.agent));
        self.target.connect().await?.call::<(), IgnoredAny>("DELETE", &path, None, None).await?;
        Ok(())
    }
}

/// Lists the agents
#[derive(Args)]
pub struct Agents {
    /// Print each agent as one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: Target,
}

impl Agents {
    pub async fn run(self) -> anyhow::Result<()> {
        let AgentList { agents } = self.target.connect().await?.get("/v1/agents").await?;
        if self.json {
            return terminal::json_lines(agents);
        }
        let row = |agent: AgentInfo| [agent.name, agent.version, agent.deployed_ms.map_or("-".into(), terminal::time)];
        terminal::table(["NAME", "VERSION", "DEPLOYED"], agents.into_iter().map(row))
    }
}
