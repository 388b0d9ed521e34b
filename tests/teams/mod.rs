//! Subagents and Council on real nodes, from TypeScript, HTTP, QUIC and the command line.
//!
//! Most of it is scenes, which share three nodes and the kill of one: see [`stage`].

mod council;
mod delegation;
mod delivery;
mod example;
mod failover;
mod improve;
mod model;
mod publishing;
mod replies;
mod spending;
mod stage;
mod subagents;
mod vocabulary;

use serde_json::{Value, json};

use self::model::{Model, last_words, pings, typescript};
use self::stage::{Act, DYING, LIVING, Scene, acts, perform};
use crate::rig::*;

const POLICY: &str = "[policy]\nsubagents = true\ncouncil = true\n";

#[tokio::test]
async fn council_keeps_its_word_on_three_nodes_with_one_killed() {
    perform([publishing::scenes(), improve::scenes(), delivery::scenes(), replies::scenes()].concat()).await;
}

#[tokio::test]
async fn trees_teams_and_their_budgets_hold_on_three_nodes_with_one_killed() {
    perform([delegation::scenes(), spending::scenes()].concat()).await;
}

async fn obedient_node(toml: &str, files: &[(&str, &str)]) -> (Node, Provider) {
    let provider = Model::default().provider().await;
    (Node::launch().agent(&provider, toml, files).start().await, provider)
}

/// All of these but `join` wait through an election.
impl Http {
    async fn join(&self, group: &str, id: &str) -> String {
        self.thread(json!({"agent": "helper", "group": group, "id": id})).await
    }

    /// Sends a message, and gives its invocation's id.
    async fn order(&self, thread: &str, content: &str) -> String {
        let accepted = self.patiently(&format!("/v1/threads/{thread}/messages"), json!({ "content": content })).await;
        field([&accepted], "invocationId")[0].to_owned()
    }

    /// Sends a message, and gives its invocation's entries once that has ended.
    async fn run(&self, thread: &str, content: &str) -> Vec<Value> {
        let invocation = self.order(thread, content).await;
        let ends_it = |entry: &Value| ENDINGS.contains(&kind(entry)) && entry["invocationId"] == invocation;
        let mut log = self.log_with(thread, "the invocation's ending", ends_it).await;
        log.retain(|entry| entry["invocationId"] == invocation);
        log
    }

    /// Runs code in a thread, and gives what the model is told of it.
    async fn ts(&self, thread: &str, code: &str) -> String {
        let log = self.run(thread, &format!("ts:{code}")).await;
        let told = field(payloads(&log, "tool:result"), "content").pop().unwrap_or_else(|| panic!("{}", json!(log)));
        let notice = told.split_once("]\n").filter(|_| told.starts_with("[The capsule was stopped"));
        notice.map_or(told, |(_, rest)| rest).to_owned()
    }

    /// The value of an expression.
    async fn value(&self, thread: &str, expression: &str) -> Value {
        let printed = self.ts(thread, &format!("console.log(JSON.stringify({expression}))")).await;
        serde_json::from_str(&printed).unwrap_or_else(|_| panic!("{expression} gave {printed}"))
    }

    /// Checks that each call throws, and says this.
    async fn assert_throw(&self, thread: &str, refusals: &[(&str, &str)]) {
        let calls: String = refusals.iter().map(|(call, _)| format!("await {call}.catch(String),")).collect();
        let thrown = self.value(thread, &format!("[{calls}]")).await;
        for (at, (call, refusal)) in refusals.iter().enumerate() {
            assert!(thrown[at].as_str().is_some_and(|text| text.contains(refusal)), "{call} gave {}", thrown[at]);
        }
    }

    /// Posts `{}` to a route such as `cancel` or `hold`.
    async fn tell(&self, thread: &str, action: &str) {
        self.patiently(&format!("/v1/threads/{thread}/{action}"), json!({})).await;
    }

    /// The group's entries, once there are at least `count`.
    async fn council(&self, group: &str, count: usize) -> Vec<Value> {
        let path = format!("/v1/councils/{group}/entries");
        let read = async || Some(self.insist("GET", &path, None).await.ok()["entries"].as_array()?.clone());
        until("the Council's entries", async || read().await.filter(|entries| entries.len() >= count)).await
    }

    /// A thread's log, once it passes.
    async fn log_when(&self, thread: &str, what: &str, passes: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        until(&format!("{what} in {thread}"), async || Some(self.entries(thread).await).filter(|log| passes(log))).await
    }

    async fn log_with(&self, thread: &str, what: &str, is_wanted: impl Fn(&Value) -> bool) -> Vec<Value> {
        self.log_when(thread, what, |log| log.iter().any(&is_wanted)).await
    }

    /// A thread's log, once it has an entry of this type and is idle.
    async fn at_rest(&self, thread: &str, of_kind: &str) -> Vec<Value> {
        self.log_with(thread, of_kind, |entry| kind(entry) == of_kind).await;
        let rested = async || {
            let idle = self.insist("GET", &format!("/v1/threads/{thread}/idle"), None).await.ok();
            Some(self.entries(thread).await).filter(|log| idle["seq"] == log.len())
        };
        let log = until("the thread to rest", rested).await;
        assert_sound(&log);
        log
    }

    /// A member's log, once its model has been shown a ping with this text and it is idle.
    async fn heard(&self, member: &str, text: &str) -> Vec<Value> {
        self.log_when(member, text, |log| shown(log).concat().iter().any(|preview| preview.contains(text))).await;
        self.at_rest(member, "council:ping").await
    }
}

/// The previews that each model call was shown.
fn shown(log: &[Value]) -> Vec<Vec<&str>> {
    let showings = payloads(log, "custom").into_iter().filter(|custom| custom["name"] == "council:pings");
    showings.map(|custom| field(custom["data"].as_array().unwrap(), "preview")).collect()
}

fn endings(log: &[Value]) -> Vec<&str> {
    kinds(log).into_iter().filter(|kind| ENDINGS.contains(kind)).collect()
}

/// Code that has a child follow `script`.
fn delegating(script: &str, options: &str) -> String {
    format!("await subagent.request({}, {options})", json!(script))
}

/// The thread's newest child.
fn child(log: &[Value]) -> &str {
    field(payloads(log, "subagent:start"), "id").pop().unwrap()
}

fn field<'a>(values: impl IntoIterator<Item = &'a Value>, name: &str) -> Vec<&'a str> {
    values.into_iter().map(|value| value[name].as_str().unwrap_or_else(|| panic!("no {name} in {value}"))).collect()
}
