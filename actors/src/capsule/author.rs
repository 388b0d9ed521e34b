//! The author's pathways, scripts, middleware and hooks, as parts of the agent.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fascicle_capsule::Job;
use fascicle_engine::Secret;
use fascicle_wire::Json;
use fascicle_wire::payload::{AgentError, InputQueued, Lang};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Command;
use super::command::CANCEL_GRACE;
use super::session::Kit;
use crate::{BoxError, ContextMessage, Definition, Halt, Hooks, Invocation, Pathway, ToolContext, ToolOutput};

/// A script runs as the pathway whose route is this and its name.
pub const SCRIPT_PREFIX: &str = "script:";

pub(super) const HOOKS_SOURCE: &str = "./hooks.ts";
pub(super) const HOOKS: [&str; 5] =
    ["transformContext", "convertToLlm", "getApiKey", "beforeToolCall", "afterToolCall"];

pub(super) fn equip(kit: &Kit, agent: &mut Definition) {
    let pathways = kit.code.pathways.iter().map(|(route, source)| (route.clone(), source));
    let scripts = kit.code.scripts.iter().map(|(name, source)| (format!("{SCRIPT_PREFIX}{name}"), source));
    for (route, source) in pathways.chain(scripts) {
        agent.pathways.entry(route).or_insert_with(|| Arc::new(Handler { kit: kit.clone(), source: source.clone() }));
    }
    if !kit.code.middleware.is_empty() || !kit.code.hooks.is_empty() {
        agent.hooks.push(Arc::new(AuthorHooks(kit.clone())));
    }
}

impl Kit {
    async fn call(
        &self,
        invocation: &Invocation,
        source: &str,
        export: &str,
        argument: Value,
    ) -> Result<Value, String> {
        let job = Job::Call { source: source.to_owned(), export: export.to_owned(), args: vec![argument] };
        self.command(invocation, &format!("{source}: {export}")).run_author(job).await
    }

    fn command(&self, invocation: &Invocation, label: &str) -> Arc<Command> {
        Command::new(self, invocation, None, Lang::Ts, &format!("// {}", label.trim_start_matches("./")))
    }
}

struct Handler {
    kit: Kit,
    source: String,
}

#[async_trait]
impl Pathway for Handler {
    async fn run(&self, invocation: &Invocation, input: InputQueued) -> Result<Option<Json>, Halt> {
        let Self { kit, source } = self;
        let argument = input.input.as_ref().map_or_else(|| json!({ "content": input.content }), |input| json!(input));
        // It cannot be resumed, so a crash must find that it had started.
        invocation.ready_for_effect().await?;
        let result = match invocation.pathway().strip_prefix(SCRIPT_PREFIX) {
            Some(script) => {
                let job = Job::Script { source: source.clone(), args: argument };
                let result = kit.command(invocation, source).run_author(job).await;
                result.map_err(|message| AgentError::Script { message, script: Some(script.to_owned()) })?
            }
            None => kit.call(invocation, source, "default", argument).await.map_err(Halt::failed)?,
        };
        Ok((!result.is_null()).then(|| Json::of(&kit.folder.secrets().mask_json(&result))).transpose()?)
    }

    fn cancel_grace(&self) -> Duration {
        CANCEL_GRACE
    }
}

struct AuthorHooks(Kit);

impl AuthorHooks {
    /// `None` if there is no such hook, or it returns nothing.
    async fn call<T: DeserializeOwned>(
        &self,
        invocation: &Invocation,
        hook: &str,
        argument: impl FnOnce() -> Value,
    ) -> Result<Option<T>, String> {
        if !self.0.code.hooks.iter().any(|exported| exported == hook) {
            return Ok(None);
        }
        let result = self.0.call(invocation, HOOKS_SOURCE, hook, argument()).await?;
        let secrets = self.0.folder.secrets();
        // A key goes to the provider alone. All else reaches the log or the model.
        let result = if hook == "getApiKey" { result } else { secrets.mask_json(&result) };
        serde_json::from_value(result)
            .map_err(|error| secrets.mask(&format!("hooks.ts: the result of {hook}: {error}")))
    }

    async fn rewrite(
        &self,
        invocation: &Invocation,
        hook: &str,
        messages: &mut Vec<ContextMessage>,
    ) -> Result<(), Halt> {
        if let Some(rewritten) = self.call(invocation, hook, || json!(messages)).await.map_err(Halt::failed)? {
            *messages = rewritten;
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BeforeCall {
    #[serde(default)]
    block: bool,
    reason: Option<String>,
    args: Option<Value>,
}

/// The fields of a tool's result that TypeScript may set.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Outcome {
    content: Option<String>,
    details: Option<Value>,
    is_error: Option<bool>,
    terminate: Option<bool>,
}

impl Outcome {
    fn apply(self, output: &mut ToolOutput) {
        if let Some(content) = self.content {
            output.content = content;
        }
        output.details = self.details.and_then(|details| Json::of(&details).ok()).or(output.details.take());
        output.is_error = self.is_error.unwrap_or(output.is_error);
        output.terminate = self.terminate.unwrap_or(output.terminate);
    }
}

/// A string is the content, an [`Outcome`] with content is taken as one, and any other value is shown as JSON.
pub(super) fn tool_output(returned: Value) -> ToolOutput {
    let mut output = ToolOutput::default();
    match (Outcome::deserialize(&returned).ok().filter(|_| returned["content"].is_string()), returned) {
        (Some(outcome), _) => outcome.apply(&mut output),
        (None, Value::String(content)) => output.content = content,
        (None, other) => output.content = other.to_string(),
    }
    output
}

#[async_trait]
impl Hooks for AuthorHooks {
    async fn before_invocation(&self, invocation: &Invocation, input: &InputQueued) -> Result<(), Halt> {
        let request = json!({
            "pathway": invocation.pathway(),
            "threadId": invocation.thread().id(),
            "invocationId": invocation.id(),
            "content": input.content,
            "input": input.input,
        });
        for (name, source) in &self.0.code.middleware {
            if let Err(message) = self.0.call(invocation, source, "default", request.clone()).await {
                let (pathway, middleware) = (invocation.pathway().to_owned(), Some(name.clone()));
                return Err(AgentError::MiddlewareRejected { message, pathway, middleware }.into());
            }
        }
        Ok(())
    }

    async fn transform_context(&self, invocation: &Invocation, messages: &mut Vec<ContextMessage>) -> Result<(), Halt> {
        self.rewrite(invocation, "transformContext", messages).await
    }

    async fn convert_to_llm(&self, invocation: &Invocation, messages: &mut Vec<ContextMessage>) -> Result<(), Halt> {
        self.rewrite(invocation, "convertToLlm", messages).await
    }

    async fn get_api_key(&self, invocation: &Invocation, provider: &str) -> Result<Option<Secret>, Halt> {
        let key = self.call::<String>(invocation, "getApiKey", || json!(provider)).await;
        Ok(key.map_err(Halt::failed)?.map(Secret::new))
    }

    async fn before_tool_call(&self, call: &ToolContext, arguments: &mut Value) -> Result<(), BoxError> {
        let asked = || json!({ "tool": call.tool, "callId": call.call_id, "args": arguments });
        match self.call(&call.invocation, "beforeToolCall", asked).await? {
            Some(BeforeCall { block: true, reason, .. }) => {
                return Err(reason.unwrap_or("the call was blocked".into()).into());
            }
            Some(BeforeCall { args: Some(args), .. }) => *arguments = args,
            _ => {}
        }
        Ok(())
    }

    async fn after_tool_call(
        &self,
        call: &ToolContext,
        arguments: &Value,
        output: &mut ToolOutput,
    ) -> Result<(), BoxError> {
        // The hook could not run, and its failure would replace what the cancelled call handed in.
        if call.invocation.is_cancelled() {
            return Ok(());
        }
        let ToolOutput { content, details, is_error, terminate, .. } = &*output;
        let done = || {
            let result = json!({ "content": content, "details": details, "isError": is_error, "terminate": terminate });
            json!({ "tool": call.tool, "callId": call.call_id, "args": arguments, "result": result })
        };
        if let Some(outcome) = self.call::<Outcome>(&call.invocation, "afterToolCall", done).await? {
            outcome.apply(output);
        }
        Ok(())
    }
}
