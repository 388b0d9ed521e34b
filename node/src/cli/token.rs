use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use fascicle_client::path_segment;
use fascicle_wire::Code;
use fascicle_wire::api::{AgentList, CreateToken, IssuedToken, Scope, TokenInfo, TokenList};
use serde::de::IgnoredAny;

use super::target::Target;
use super::terminal;

/// Creates, lists and revokes tokens
#[derive(Args)]
pub struct Token {
    #[command(subcommand)]
    action: Action,

    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Action {
    Create(Create),
    /// Lists the tokens, without their secrets
    List {
        /// Print each token as one line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Revokes a token, and ends its open streams. Revoking `root` replaces the root token
    Revoke {
        /// The token's id
        id: String,
    },
}

/// Creates a token and prints it, alone on stdout. It cannot be shown again
#[derive(Args)]
#[command(after_help = "Example:\n  fascicle token create --scope read,send --thread t1 --expires-in 1h")]
struct Create {
    /// What it may do
    #[arg(long, required = true, value_delimiter = ',', ignore_case = true, value_parser = scope(), alias = "scopes")]
    scope: Vec<Scope>,

    /// The name under which its holder approves and publishes [default: its id]
    #[arg(long)]
    name: Option<String>,

    /// Confine it to this thread. Repeat it for more
    #[arg(long, value_name = "ID")]
    thread: Option<Vec<String>>,

    /// Confine it to direct calls of this agent. Repeat it for more
    #[arg(long, value_name = "NAME")]
    agent: Option<Vec<String>>,

    /// Its life, such as 15min or 30days [default: no end]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    expires_in: Option<Duration>,

    /// Hide reasoning, commands and costs from it
    #[arg(long)]
    conversation_only: bool,

    /// Its rate, on each node
    #[arg(long, value_name = "N")]
    requests_per_minute: Option<u32>,

    /// What its model calls may cost in all
    #[arg(long, value_name = "USD", value_parser = dollars)]
    max_spend_usd: Option<f64>,

    /// Print its id and the token as JSON
    #[arg(long)]
    json: bool,
}

impl Token {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.target.connect().await?;
        match self.action {
            Action::Create(create) => {
                if let Some(wanted) = &create.agent {
                    let AgentList { agents } = client.get("/v1/agents").await?;
                    for name in wanted.iter().filter(|name| agents.iter().all(|agent| agent.name != **name)) {
                        terminal::note(format_args!("warning: no agent named {name:?} is deployed"));
                    }
                }
                let wish = CreateToken {
                    scopes: create.scope,
                    name: create.name,
                    threads: create.thread,
                    agents: create.agent,
                    expires_in_s: create.expires_in.map(|life| life.as_secs()),
                    conversation_only: create.conversation_only,
                    requests_per_minute: create.requests_per_minute,
                    max_spend_usd: create.max_spend_usd,
                };
                let issued: IssuedToken = client.post("/v1/tokens", &wish).await?;
                if create.json {
                    return terminal::json_lines([issued]);
                }
                terminal::note(format_args!("To revoke it: fascicle token revoke {}", issued.id));
                terminal::line(issued.token)
            }
            Action::List { json } => {
                let TokenList { tokens } = client.get("/v1/tokens").await?;
                if json {
                    return terminal::json_lines(tokens);
                }
                terminal::table(["ID", "NAME", "SCOPES", "REACHES", "EXPIRES"], tokens.into_iter().map(row))
            }
            Action::Revoke { id } => {
                let is_own = client.get::<TokenInfo>("/v1/whoami").await?.id == id;
                let path = format!("/v1/tokens/{}", path_segment(&id));
                match client.call::<(), IgnoredAny>("DELETE", &path, None, None).await {
                    // Revoking closes the token's connections, which can come before the answer.
                    Err(fault) if !(is_own && fault.code == Code::Unauthorized) => Err(fault.into()),
                    _ => Ok(()),
                }
            }
        }
    }
}

fn row(token: TokenInfo) -> [String; 5] {
    let scopes: Vec<_> = token.scopes.iter().map(|scope| scope.name()).collect();
    let reaches = match (token.threads, token.agents) {
        (None, None) => "all".into(),
        (threads, agents) => [threads, agents].into_iter().flatten().flatten().collect::<Vec<_>>().join(","),
    };
    [token.id, token.name, scopes.join(","), reaches, token.expires_ms.map_or("never".into(), terminal::time)]
}

fn scope() -> impl TypedValueParser<Value = Scope> {
    PossibleValuesParser::new(Scope::ALL.map(Scope::name)).try_map(|name| {
        Scope::ALL.into_iter().find(|scope| scope.name().eq_ignore_ascii_case(&name)).ok_or("unknown scope")
    })
}

/// JSON would carry `nan` or `inf` as null, which means no limit.
fn dollars(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|usd: &f64| usd.is_finite()).ok_or("write a number, such as 2.50")
}
