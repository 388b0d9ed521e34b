//! Which node a client command talks to.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::Args;
use fascicle_client::{Access, Client};

use crate::settings::{DEFAULT_PORT, data_dir};

// No doc comment: it would replace the help of each command that has a target.
#[derive(Args)]
#[command(next_help_heading = "Which node")]
pub struct Target {
    /// The data folder of a node on this machine [default: fascicle, in your standard data folder] [env: FASCICLE_DATA]
    #[arg(long, value_name = "DIR", global = true, conflicts_with = "node")]
    data: Option<PathBuf>,

    /// A node on another machine, as HOST or HOST:PORT; several with commas [env: FASCICLE_NODE]
    #[arg(long, value_name = "ADDR", global = true, visible_alias = "address")]
    node: Option<String>,

    /// The token for it. The variable keeps it out of the list of processes [env: FASCICLE_TOKEN]
    #[arg(long, value_name = "TOKEN", global = true)]
    token: Option<String>,
}

impl Target {
    /// Whether a flag names the node.
    pub fn is_named(&self) -> bool {
        self.data.is_some() || self.node.is_some()
    }

    pub fn access(&self) -> anyhow::Result<Access> {
        // Read here, not by clap, so that a flag for one node wins over the variables for another.
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty() && self.data.is_none());
        let token = self.token.clone().or_else(|| variable("FASCICLE_TOKEN"));
        if let Some(nodes) = self.node.clone().or_else(|| variable("FASCICLE_NODE")) {
            let token = token.context("a node's address needs a token; set FASCICLE_TOKEN or pass --token")?;
            let quic: Vec<_> = nodes.split(',').map(with_port).collect();
            return Ok(Access { http: format!("https://{}", quic[0]), quic, token });
        }
        let dir = data_dir(self.data.clone().or_else(|| variable("FASCICLE_DATA").map(PathBuf::from)))?;
        let access = Client::access(dir).map_err(|fault| {
            anyhow!("{fault}; start a node with `fascicle serve`, or name one with --data or --node")
        })?;
        Ok(Access { token: token.unwrap_or(access.token), ..access })
    }

    pub async fn connect(&self) -> anyhow::Result<Client> {
        Client::connect(&self.access()?).await.map_err(|fault| match fault.code.is_transient() {
            true => anyhow!("{fault}; check that the node is running, and that UDP reaches its port"),
            false => fault.into(),
        })
    }
}

/// `HOST:PORT`, also from a bare host or from the node's HTTP address.
fn with_port(address: &str) -> String {
    let address = address.trim().rsplit("://").next().unwrap_or_default().trim_end_matches('/');
    match address.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, DEFAULT_PORT).to_string(),
        Err(_) if address.contains(':') => address.to_owned(),
        Err(_) => format!("{address}:{DEFAULT_PORT}"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_may_be_written_in_any_usual_way() {
        let written = ["a.example", " https://a.example:9/", "10.0.0.1", "::1", "[::1]", "[::1]:9"];
        let meant = ["a.example:7420", "a.example:9", "10.0.0.1:7420", "[::1]:7420", "[::1]:7420", "[::1]:9"];
        assert_eq!(written.map(super::with_port), meant);
    }
}
