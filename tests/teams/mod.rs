//! Subagents and Council on real nodes, from TypeScript, HTTP, QUIC and the command line.

mod council;
mod example;
mod failover;
mod subagents;
mod vocabulary;

use serde_json::{Value, json};

use crate::rig::*;

const POLICY: &str = "[policy]\nsubagents = true\ncouncil = true\n";

/// The text of the request's last message, if that is not a tool's result.
fn last_words(request: &Value) -> Option<&str> {
    let said = request["messages"].as_array()?.iter().rev();
    let mut said =
        said.filter(|message| !message["content"].as_str().is_some_and(|text| text.starts_with("<processes>")));
    said.next().filter(|last| last["role"] == "user")?["content"].as_str()
}

/// The pings and notices in a message to a model.
fn pings(words: &str) -> Vec<Value> {
    words
        .lines()
        .filter(|_| words.starts_with("<council>"))
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

fn typescript(code: &str) -> Reply {
    calls([("typescript", json!({ "code": code }))])
}

/// Does what its last message says: `ts:CODE`, `sh:CODE` or `hang`. So it does for a ping, which the code knows as `ping`.
fn obey(request: &Value) -> Reply {
    let Some(words) = last_words(request) else { return says(["done"]) };
    let ping = pings(words).into_iter().find(|ping| ping["content"].is_string()).unwrap_or_default();
    let words = ping["content"].as_str().unwrap_or(words);
    match words.split_once(':') {
        Some(("ts", code)) if ping.is_null() => typescript(code),
        Some(("ts", code)) => typescript(&format!("const ping = {ping};\n{code}")),
        Some(("sh", code)) => calls([("shell", json!({ "code": code }))]),
        _ if words == "hang" => Reply::new().text("so far").hang(),
        _ => says(["I heard ", words]),
    }
}

async fn obedient_node(toml: &str, files: &[(&str, &str)]) -> (Node, Provider) {
    let provider = Provider::answering(obey).await;
    (Node::launch().agent(&provider, toml, files).start().await, provider)
}

impl Http {
    async fn join(&self, group: &str, id: &str) -> String {
        self.thread(json!({"agent": "helper", "group": group, "id": id})).await
    }

    /// Sends a message, through an election if it must, and gives its invocation's id.
    async fn order(&self, thread: &str, content: &str) -> String {
        let accepted = self.patiently(&format!("/v1/threads/{thread}/messages"), json!({ "content": content })).await;
        field([&accepted], "invocationId")[0].to_owned()
    }

    /// Runs code in a thread, and gives what the model is told.
    async fn ts(&self, thread: &str, code: &str) -> String {
        let invocation = self.order(thread, &format!("ts:{code}")).await;
        let ends_it = |entry: &Value| ENDINGS.contains(&kind(entry)) && entry["invocationId"] == invocation;
        let mut log = self.log_with(thread, "the invocation's ending", ends_it).await;
        log.retain(|entry| entry["invocationId"] == invocation);
        payloads(&log, "tool:result")[0]["content"].as_str().unwrap().to_owned()
    }

    /// The value of an expression.
    async fn value(&self, thread: &str, expression: &str) -> Value {
        let printed = self.ts(thread, &format!("console.log(JSON.stringify({expression}))")).await;
        serde_json::from_str(&printed).unwrap_or_else(|_| panic!("{expression} gave {printed}"))
    }

    /// The group's entries, once there are at least `count`.
    async fn council(&self, group: &str, count: usize) -> Vec<Value> {
        let path = format!("/v1/councils/{group}/entries");
        let read = async || Some(self.get(&path).await.body["entries"].as_array()?.clone());
        until("the Council's entries", async || read().await.filter(|entries| entries.len() >= count)).await
    }

    /// A thread's log, once it has such an entry. It waits through an election.
    async fn log_with(&self, thread: &str, what: &str, is_wanted: impl Fn(&Value) -> bool) -> Vec<Value> {
        let path = format!("/v1/threads/{thread}/entries?limit=1000");
        let read = async || Some(self.get(&path).await.body["entries"].as_array()?.clone());
        until(what, async || read().await.filter(|log| log.iter().any(&is_wanted))).await
    }

    /// Likewise, once it is idle and has an entry of this type.
    async fn at_rest(&self, thread: &str, of_kind: &str) -> Vec<Value> {
        let rested = async || {
            let log = self.log_with(thread, of_kind, |entry| kind(entry) == of_kind).await;
            let idle_at = self.get(&format!("/v1/threads/{thread}/idle")).await.body["seq"].as_u64()?;
            (log.len() as u64 == idle_at).then_some(log)
        };
        let log = until("the thread to rest", rested).await;
        assert_sound(&log);
        log
    }
}

fn field<'a>(values: impl IntoIterator<Item = &'a Value>, name: &str) -> Vec<&'a str> {
    values.into_iter().map(|value| value[name].as_str().unwrap_or_else(|| panic!("no {name} in {value}"))).collect()
}
