//! The globals `subagent`, `council`, `read_session` and `doc`.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use fascicle_capsule::Reply;
use fascicle_capsule::policy::{Action, Permissions, Policy, Rule};
use fascicle_wire::Fault;
use fascicle_wire::payload::SubagentMode;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Command, HostCalls, arguments};
use crate::Delegation;
use crate::council::{Draft, GUIDE, Seat, Spawn};

const SUBAGENT: &str = "\
await subagent.request(prompt, { agent?, policy? }) runs a subagent, which knows only the prompt, and gives its final \
text. subagent.stream(prompt) yields its entries instead.";

const COUNCIL: &str = "\
council.publish(content, { kind: \"coordination\" | \"informational\" | \"complain\", title?, thread_id?, reply_to?, \
ping?: ids | \"all\", reply_required? }), .get(entry_id), .read(), .threads(), .members({ idle? }) and \
.publish_spawn(task) reach your group's shared log; await each. await doc(\"council\") explains them.";

pub(super) const COUNCIL_FUNCTIONS: [&str; 9] =
    ["publish", "publish_spawn", "annotate", "get", "read_session", "members", "read", "threads", "complaints"];

pub(super) fn hosts() -> BTreeMap<&'static str, Arc<dyn HostCalls>> {
    BTreeMap::from([
        ("subagent", Arc::new(Subagents) as _),
        ("council", Arc::new(Council) as _),
        ("doc", Arc::new(Doc) as _),
    ])
}

struct Subagents;
struct Council;
struct Doc;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DelegateOptions {
    agent: Option<String>,
    policy: Option<Policy>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SpawnOptions {
    title: Option<String>,
    agent: Option<String>,
    policy: Option<Policy>,
    iteration_budget: Option<u32>,
    reply_within_s: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GetOptions {
    group_id: Option<String>,
}

/// The code in front, so that a program can tell refusals apart.
fn thrown(fault: Fault) -> String {
    format!("{}: {fault}", json!(fault.code).as_str().unwrap_or_default())
}

fn returned(result: Result<impl Serialize, Fault>) -> Result<Value, String> {
    serde_json::to_value(result.map_err(thrown)?).map_err(|error| error.to_string())
}

fn is_on(permissions: &Permissions, rule: fn(&Policy) -> &Option<Rule>) -> bool {
    permissions.layers().iter().all(|policy| *rule(policy) != Some(Rule::Deny))
}

/// Judges the start of a child, and gives all that narrows it: it may do no more than this command may.
async fn permit_child(
    command: &Command,
    agent: Option<&str>,
    policy: Option<Policy>,
    call: [&str; 2],
    args: &[Value],
) -> Result<Vec<Policy>, String> {
    let parent = command.invocation().agent();
    command.permit(Action::Subagent(agent.unwrap_or(&parent.name)), call, args).await?;
    Ok(parent.permissions().narrowed(policy).layers().to_vec())
}

#[async_trait]
impl HostCalls for Subagents {
    async fn call(
        &self,
        command: &Arc<Command>,
        method: &str,
        args: Vec<Value>,
        reply: &Reply,
    ) -> Result<Value, String> {
        let (prompt, DelegateOptions { agent, policy }): (String, _) = arguments(args.clone())?;
        let narrowing = permit_child(command, agent.as_deref(), policy, ["subagent", method], &args).await?;
        let mode = if method == "stream" { SubagentMode::Stream } else { SubagentMode::Request };
        let delegation =
            Delegation { command_id: command.id().into(), prompt: command.mask(&prompt), agent, mode, narrowing };
        // The child has limits of its own, and may wait for a person.
        let _waiting = command.pause();
        let mut child = command.invocation().delegate(delegation).map_err(thrown)?;
        while let Some(entry) = child.next().await {
            reply.item(json!(entry)).await;
        }
        child.answer().await.map(Value::from).map_err(|fault| fault.message)
    }

    fn describe(&self, permissions: &Permissions) -> Option<String> {
        is_on(permissions, |policy| &policy.subagents).then(|| SUBAGENT.into())
    }
}

#[async_trait]
impl HostCalls for Council {
    async fn call(&self, command: &Arc<Command>, method: &str, args: Vec<Value>, _: &Reply) -> Result<Value, String> {
        let work = async {
            command.permit(Action::Council(method), ["council", method], &args).await?;
            let seat = command.invocation().seat(command.id()).map_err(thrown)?;
            // What a member publishes reaches other logs and other models.
            let masked = args.iter().map(|argument| command.secrets.mask_json(argument)).collect();
            council(command, &seat, method, masked).await
        };
        command.trace(["council", method], &args, work).await
    }

    fn describe(&self, permissions: &Permissions) -> Option<String> {
        is_on(permissions, |policy| &policy.council).then(|| COUNCIL.into())
    }
}

async fn council(command: &Command, seat: &Seat, method: &str, args: Vec<Value>) -> Result<Value, String> {
    let group = seat.council().map_err(thrown)?;
    // Through the list, so that policy knows every function that can be called.
    match COUNCIL_FUNCTIONS.into_iter().find(|known| *known == method).unwrap_or_default() {
        "publish" => {
            let (content, mut fields): (String, Map<String, Value>) = arguments(args)?;
            fields.insert("content".into(), content.into());
            let (draft,): (Draft,) = arguments(vec![fields.into()])?;
            returned(seat.publish(draft).await)
        }
        "publish_spawn" => {
            let (content, SpawnOptions { title, agent, policy, iteration_budget, reply_within_s }) =
                arguments(args.clone())?;
            let narrowing = permit_child(command, agent.as_deref(), policy, ["council", method], &args).await?;
            returned(
                seat.publish_spawn(Spawn { content, title, agent, iteration_budget, reply_within_s, narrowing }).await,
            )
        }
        "annotate" => {
            let (entry_id, annotation) = arguments(args)?;
            returned(seat.annotate(entry_id, annotation).await)
        }
        "get" => {
            let (entry_id, GetOptions { group_id }) = arguments(args)?;
            group.check_is(group_id.as_deref()).map_err(thrown)?;
            returned(group.get(entry_id).await)
        }
        "read_session" => {
            let (session_id, query): (String, _) = arguments(args)?;
            returned(group.read_session(&session_id, query).await)
        }
        "members" => returned(group.members(arguments::<(_,)>(args)?.0).await),
        "read" => returned(group.read(arguments::<(_,)>(args)?.0).await),
        "threads" => returned(group.threads(arguments::<(_,)>(args)?.0).await),
        "complaints" => returned(group.complaints(arguments::<(_,)>(args)?.0).await),
        _ => Err(format!("council has no function {method}")),
    }
}

#[async_trait]
impl HostCalls for Doc {
    async fn call(&self, _: &Arc<Command>, _: &str, args: Vec<Value>, _: &Reply) -> Result<Value, String> {
        match arguments::<(String,)>(args)?.0.to_lowercase().as_str() {
            "council" => Ok(GUIDE.into()),
            "subagent" => Ok(SUBAGENT.into()),
            other => Err(format!("there is no doc {other:?}; there are \"council\" and \"subagent\"")),
        }
    }
}
