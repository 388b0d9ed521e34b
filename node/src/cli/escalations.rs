use clap::Args;
use fascicle_actors::capsule::Escalation;
use fascicle_client::{Client, path_segment};
use fascicle_wire::{Fault, Json};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::target::Target;
use super::terminal;

/// Lists what waits for approval, in the whole cluster
#[derive(Args)]
pub struct Escalations {
    /// Print each escalation as one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: Target,
}

#[derive(Deserialize)]
struct Pending {
    escalations: Vec<Escalation>,
}

impl Escalations {
    pub async fn run(self) -> anyhow::Result<()> {
        let Pending { escalations } = self.target.connect().await?.get("/v1/escalations").await?;
        if self.json {
            return terminal::json_lines(escalations);
        }
        let row = |asked: Escalation| {
            let call = describe(&asked.module, &asked.r#fn, &asked.args);
            [asked.escalation_id, asked.agent, terminal::time(asked.created_ms), asked.rule, call]
        };
        terminal::table(["ID", "AGENT", "ASKED", "RULE", "CALL"], escalations.into_iter().map(row))
    }
}

/// The whole call, with its arguments as JSON, so that no line break can hide a part of it.
pub fn describe(module: &str, function: &str, args: &[Json]) -> String {
    format!("{module}.{function}({})", args.iter().map(Json::as_str).collect::<Vec<_>>().join(", "))
}

pub async fn answer(client: &Client, id: &str, allow: bool, reason: Option<&str>) -> Result<(), Fault> {
    let path = format!("/v1/escalations/{}", path_segment(id));
    client.post::<IgnoredAny>(&path, &json!({ "allow": allow, "reason": reason })).await.map(drop)
}

#[derive(Args)]
struct Answer {
    /// From `fascicle escalations`
    id: String,

    /// Why. The model sees the reason for a denial
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    #[command(flatten)]
    target: Target,
}

impl Answer {
    async fn give(self, allow: bool) -> anyhow::Result<()> {
        Ok(answer(&self.target.connect().await?, self.id.trim(), allow, self.reason.as_deref()).await?)
    }
}

/// Lets an escalated call go ahead
#[derive(Args)]
pub struct Approve {
    #[command(flatten)]
    answer: Answer,
}

impl Approve {
    pub async fn run(self) -> anyhow::Result<()> {
        self.answer.give(true).await
    }
}

/// Refuses an escalated call
#[derive(Args)]
pub struct Deny {
    #[command(flatten)]
    answer: Answer,
}

impl Deny {
    pub async fn run(self) -> anyhow::Result<()> {
        self.answer.give(false).await
    }
}
