use std::time::{Duration, Instant};

use anyhow::bail;
use clap::{Args, Subcommand};
use fascicle_client::Client;
use fascicle_wire::cluster::{GroupStatus, Held, Invite, Invited, NodeStatus, Standing, Status};
use serde::de::IgnoredAny;

use super::target::Target;
use super::terminal;

const POLL: Duration = Duration::from_millis(200);

/// Adds, shows, drains and removes nodes
#[derive(Args)]
pub struct Cluster {
    #[command(subcommand)]
    action: Action,

    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Action {
    /// Prints an invitation, alone on stdout, with which one node can join
    #[command(
        after_help = "Then, on the new machine:\n  fascicle serve --listen 0.0.0.0:7420 --advertise HOST --join INVITE"
    )]
    Invite {
        /// Its life, such as 10min [default: 1h]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        expires_in: Option<Duration>,
    },
    /// Shows the nodes, and whether the data is protected
    Status {
        /// Also show each shard
        #[arg(long)]
        shards: bool,

        /// Print all of it as one line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Moves work off a node before maintenance. It stays a member, and serves requests
    Drain {
        #[command(flatten)]
        change: Change,

        /// Let the node take work again
        #[arg(long)]
        undo: bool,
    },
    /// Moves everything off a node, dead or alive, and ends its membership for good
    Remove(Change),
}

#[derive(Args)]
struct Change {
    /// The node's id, as `fascicle cluster status` shows it
    #[arg(value_name = "NODE")]
    id: u64,

    /// How long to wait for the moves. They go on afterwards
    #[arg(long, value_name = "TIME", default_value = "10min", value_parser = humantime::parse_duration)]
    wait: Duration,
}

impl Cluster {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.target.connect().await?;
        match self.action {
            Action::Invite { expires_in } => {
                let wish = Invite { expires_in_s: expires_in.map(|life| life.as_secs()) };
                let invited: Invited = client.post("/v1/cluster/invitations", &wish).await?;
                if invited.loopback_only {
                    terminal::note(
                        "This invitation works only on this machine, since the node advertises a loopback address. For \
                         other machines, restart it with --listen 0.0.0.0:7420 --advertise HOST and invite again.",
                    );
                }
                terminal::note(format_args!("It admits one node, until {}.", terminal::time(invited.expires_ms)));
                terminal::line(invited.invitation)
            }
            Action::Status { json: true, .. } => terminal::json_lines([client.get::<Status>("/v1/cluster").await?]),
            Action::Status { shards, .. } => show(client.get("/v1/cluster").await?, shards),
            Action::Drain { change, undo: true } => change.ask(&client, "DELETE", "/drain").await,
            Action::Drain { change, undo: false } => {
                change.ask(&client, "POST", "/drain").await?;
                let is_idle = |node: &NodeStatus| node.standing == Standing::Draining && node.leads == 0;
                change.wait(&client, |status, node| status.settled && node.is_some_and(is_idle)).await
            }
            Action::Remove(change) => {
                change.ask(&client, "DELETE", "").await?;
                change.wait(&client, |_, node| node.is_none()).await
            }
        }
    }
}

impl Change {
    async fn ask(&self, client: &Client, method: &str, rest: &str) -> anyhow::Result<()> {
        client.call::<(), IgnoredAny>(method, &format!("/v1/cluster/nodes/{}{rest}", self.id), None, None).await?;
        Ok(())
    }

    async fn wait(
        &self,
        client: &Client,
        is_done: impl Fn(&Status, Option<&NodeStatus>) -> bool,
    ) -> anyhow::Result<()> {
        let (id, started, mut shown) = (self.id, Instant::now(), String::new());
        loop {
            let status: Status = client.get("/v1/cluster").await?;
            let node = status.nodes.iter().find(|node| node.id == id);
            let progress = node.map_or(format!("Node {id} is removed."), |node| {
                format!("Node {id} keeps {} shards and leads {}.", node.replicas, node.leads)
            });
            let held = async || client.get::<Held>(&format!("/v1/cluster/nodes/{id}/workspaces")).await;
            // The last thing to leave a node that is up is its threads' files.
            if is_done(&status, node) && (!node.is_some_and(|node| node.live) || held().await?.workspaces == Some(0)) {
                return terminal::line(format_args!("{progress} {}", status.summary));
            }
            if started.elapsed() >= self.wait {
                bail!(
                    "{progress} The moves go on when enough nodes are up; follow them with `fascicle cluster status`"
                );
            }
            if progress != shown {
                terminal::note(&progress);
                shown = progress;
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

fn show(status: Status, shards: bool) -> anyhow::Result<()> {
    let moving = if status.settled { "" } else { " Replicas or leaders are being moved." };
    terminal::line(format_args!("{}{moving}", status.summary))?;
    terminal::line(format_args!("Cluster {}, as node {} sees it:", status.cluster, status.node))?;
    let header = ["NODE", "ADDRESS", "PEERS", "STATE", "SHARDS", "LEADS", "ELECTIONS", "VERSION"];
    terminal::table(header, status.nodes.into_iter().map(node_row))?;
    if shards {
        let groups = status.shards.into_iter().chain([status.metadata]);
        terminal::line("")?;
        terminal::table(["SHARD", "LEADER", "TERM", "VOTERS", "LEARNERS", "BEHIND"], groups.map(group_row))?;
    }
    Ok(())
}

fn node_row(node: NodeStatus) -> [String; 8] {
    let standing = format!("{:?}", node.standing).to_lowercase();
    let state = match (node.live, node.standing) {
        (true, _) => standing,
        (false, Standing::Active) => "down".into(),
        (false, _) => format!("down, {standing}"),
    };
    let [id, replicas, leads, elections] =
        [node.id, node.replicas as u64, node.leads as u64, node.elections].map(|number| number.to_string());
    [id, node.address, node.peer_address, state, replicas, leads, elections, node.version.unwrap_or_else(|| "-".into())]
}

fn group_row(group: GroupStatus) -> [String; 6] {
    let list = |ids: &[u64]| match ids {
        [] => "-".into(),
        ids => ids.iter().map(u64::to_string).collect::<Vec<_>>().join(","),
    };
    let name = group.id.map_or("metadata".into(), |id| id.to_string());
    let (leader, term) = (list(group.leader.as_slice()), group.term.to_string());
    [name, leader, term, list(&group.voters), list(&group.learners), list(&group.behind)]
}
