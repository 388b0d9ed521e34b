//! Plays a conversation of `conversations.json`, given as the argument, and prints its `agent` view as JSON Lines.

use std::sync::{Arc, OnceLock};

use fascicle_actors::engine::scripted::{self, Scripted};
use fascicle_actors::wire::json;
use fascicle_actors::wire::payload::{QueueMode, ToolExecution};
use fascicle_actors::wire::view::agent::{Content, Event};
use fascicle_actors::{Agent, BoxError, Definition, Hooks, Prompted, Tool, ToolContext, ToolOutput, async_trait};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conversation {
    sequential: bool,
    all: bool,
    continues: bool,
    replies: Vec<Reply>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    thinks: String,
    says: String,
    calls: Vec<(String, Value)>,
    fails: bool,
    hangs: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Work {
    name: String,
    /// Waits for the result of the call with this name.
    after: Option<String>,
    progress: Option<bool>,
    fail: Option<bool>,
    terminate: Option<bool>,
    steer: Option<Vec<String>>,
    follow_up: Option<Vec<String>>,
}

#[derive(Default)]
struct Stage {
    agent: OnceLock<Agent>,
    results: watch::Sender<Vec<String>>,
}

struct Blocker;

#[async_trait]
impl Hooks for Blocker {
    async fn before_tool_call(&self, _: &ToolContext, arguments: &mut Value) -> Result<(), BoxError> {
        if arguments["name"] == "blocked" { Err("blocked".into()) } else { Ok(()) }
    }
}

impl Reply {
    fn scripted(&self) -> scripted::Reply {
        let reply = scripted::thinks(&self.thinks).says(&self.says);
        let reply = self.calls.iter().fold(reply, |reply, (tool, arguments)| reply.call(tool, arguments.clone()));
        match self {
            Self { fails: true, .. } => scripted::fails(400),
            Self { hangs: true, .. } => reply.then_hangs(),
            _ => reply,
        }
    }
}

impl Stage {
    async fn work(self: Arc<Self>, work: Work, call: ToolContext) -> Result<ToolOutput, BoxError> {
        let agent = self.agent.get().expect("it is set before the prompt");
        for text in work.steer.into_iter().flatten() {
            agent.steer(text).await?;
        }
        for text in work.follow_up.into_iter().flatten() {
            agent.follow_up(text).await?;
        }
        self.results.subscribe().wait_for(|results| work.after.iter().all(|name| results.contains(name))).await?;
        if work.progress.is_some() {
            call.update("half", None).await;
        }
        if work.fail.is_some() {
            return Err("it failed".into());
        }
        Ok(ToolOutput { terminate: work.terminate.is_some(), ..work.name.into() })
    }

    async fn print(&self, run: Prompted, cancels: bool) -> Result<(), BoxError> {
        let mut events = run.entries().agent_events();
        while let Some(placed) = events.recv().await.transpose()? {
            println!("{}", json::to_line(&placed)?);
            match placed.event {
                Event::MessageUpdate { .. } if cancels => self.agent.get().expect("it has run").abort().await?,
                Event::ToolExecutionEnd { mut result, .. } => {
                    if let Some(Content::Text { text }) = result.content.pop() {
                        self.results.send_modify(|results| results.push(text));
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let conversation: Conversation = serde_json::from_str(&std::env::args().nth(1).ok_or("give a conversation")?)?;
    let stage = Arc::new(Stage::default());
    let tool = |name| {
        let stage = stage.clone();
        Tool::typed(name, "Does as its arguments say.", move |work, call| stage.clone().work(work, call))
    };
    let model = Scripted::new(conversation.replies.iter().map(Reply::scripted));
    let mut definition =
        Definition::new("pi", model).tool(tool("work")).tool(tool("alone").sequential()).hooks(Blocker);
    if conversation.sequential {
        definition.options.tool_execution = ToolExecution::Sequential;
    }
    if conversation.all {
        (definition.options.steering_mode, definition.options.follow_up_mode) = (QueueMode::All, QueueMode::All);
    }
    let agent = Agent::new(definition).await?;
    let agent = stage.agent.get_or_init(|| agent);
    stage.print(agent.prompt("go").await?, conversation.replies.iter().any(|reply| reply.hangs)).await?;
    if conversation.continues {
        stage.print(agent.continue_run().await?, false).await?;
    }
    Ok(())
}
