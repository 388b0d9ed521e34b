//! Capsules on a real node: commands, the `process` API, policy, approvals, and agents written in TypeScript.

mod approvals;
mod authoring;
mod commands;
mod guards;
mod mcp;
mod moving;
mod process_api;

use std::ops::Deref;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::rig::*;

pub const ANY_COMMAND: &str = "[policy]\nproc = true\n";

/// Makes the tool call that the user's last message holds as `[tool, arguments]`, and then says "done".
pub async fn obedient_model() -> Provider {
    Provider::answering(|request| {
        let messages = request["messages"].as_array().unwrap().iter().rev();
        let mut said = messages
            .filter(|message| !message["content"].to_string().contains("<processes>\\n") || message["role"] != "user");
        let last = said.next().filter(|last| last["role"] == "user");
        match last.and_then(|last| serde_json::from_str::<(String, Value)>(last["content"].as_str()?).ok()) {
            Some((tool, arguments)) => calls([(tool.as_str(), arguments)]),
            None => says(["done"]),
        }
    })
    .await
}

pub fn order(tool: &str, code: &str) -> String {
    json!([tool, { "code": code }]).to_string()
}

/// All the text in the entries of one type.
pub fn data(log: &[Value], of_kind: &str) -> String {
    payloads(log, of_kind).iter().map(|payload| payload["data"].as_str().unwrap()).collect()
}

pub fn error_kinds(log: &[Value]) -> Vec<&str> {
    payloads(log, "axon:agent:error").iter().map(|error| error["kind"].as_str().unwrap()).collect()
}

/// The content of the last tool result.
pub fn result(log: &[Value]) -> String {
    payloads(log, "tool:result").pop().expect("a tool ran")["content"].as_str().unwrap().to_owned()
}

/// The states of the processes that work in `folder` or below it.
pub fn processes_in(folder: &std::path::Path) -> Vec<char> {
    let all = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let ours = all.filter(|path| path.join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(folder)));
    ours.filter_map(|path| std::fs::read_to_string(path.join("stat")).ok()?.rsplit(") ").next()?.chars().next())
        .collect()
}

/// One thread of an agent whose model does as it is told.
pub struct Desk {
    pub node: Node,
    pub provider: Provider,
    pub thread: String,
}

impl Deref for Desk {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Desk {
    pub async fn new(toml: &str, files: &[(&str, &str)]) -> Self {
        Self::on(Node::launch(), toml, files).await
    }

    pub async fn on(launch: Launch, toml: &str, files: &[(&str, &str)]) -> Self {
        let provider = obedient_model().await;
        let node = launch.agent(&provider, toml, files).start().await;
        Self { thread: node.thread(json!({"agent": "helper"})).await, node, provider }
    }

    /// Returns the invocation's id.
    pub async fn begin(&self, tool: &str, code: &str) -> String {
        self.send(&self.thread, order(tool, code)).await
    }

    /// What the model is told.
    pub async fn finish(&self, invocation: &str) -> String {
        result(&self.ended(&self.thread, invocation, "pathway:complete").await)
    }

    pub async fn sh(&self, code: &str) -> String {
        self.finish(&self.begin("shell", code).await).await
    }

    pub async fn ts(&self, code: &str) -> String {
        self.finish(&self.begin("typescript", code).await).await
    }

    pub async fn log(&self) -> Vec<Value> {
        self.entries(&self.thread).await
    }

    pub fn workspace(&self) -> PathBuf {
        self.data().join("workspaces").join(&self.thread).join("workspace")
    }

    pub async fn until_running(&self, count: usize) {
        until("the processes to start", async || (processes_in(&self.workspace()).len() >= count).then_some(())).await;
    }

    pub async fn until_none_runs(&self) {
        until("the processes to end", async || processes_in(&self.workspace()).is_empty().then_some(())).await;
    }

    /// The id of the one pending escalation, once there is one.
    pub async fn escalation(&self) -> String {
        until("an escalation", async || Some(self.pending().await.first()?["escalationId"].as_str()?.to_owned())).await
    }

    pub async fn pending(&self) -> Vec<Value> {
        self.get("/v1/escalations").await.ok()["escalations"].as_array().unwrap().clone()
    }
}
