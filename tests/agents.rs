//! Deploying agents, and lending their engines.

use fascicle::engine::{self, Engine, Message, Proxy, Request};
use serde_json::{Value, json};

use crate::rig::*;

async fn deploy(node: &Node, files: &[(&str, &str)]) -> Ran {
    let dir = node.launch.root().join("agent");
    write_files(&dir, files);
    node.cli(&["deploy", dir.to_str().unwrap(), "--json"]).await
}

async fn version(node: &Node, files: &[(&str, &str)]) -> Value {
    serde_json::from_str::<Value>(&deploy(node, files).await.ok()).unwrap()["version"].take()
}

#[tokio::test]
async fn a_running_invocation_keeps_its_version_across_a_deployment_and_a_kill() {
    let provider = Provider::start([Reply::new().text("lost").hang()]).await;
    let mut node = Node::launch().env(Provider::KEY_ENV, Provider::KEY).start().await;
    let old = version(&node, &[("agent.toml", &provider.agent_toml("helper")), ("system.md", "old")]).await;
    assert_eq!(version(&node, &[]).await, old);
    let thread = node.thread(json!({"agent": "helper"})).await;
    let running = node.send(&thread, "first").await;
    node.wait_for(&thread, "axon:agent:message:delta").await;

    let new = version(&node, &[("system.md", "new")]).await;
    node.restart().await;
    node.ended(&thread, &running, "pathway:complete").await;
    let log = node.ask(&thread, "second").await;
    let versions: Vec<_> = payloads(&log, "pathway:start").iter().map(|start| &start["agentVersion"]).collect();
    assert!(old != new && versions == [&old, &new], "{versions:?}");
    let prompts: Vec<_> = provider.requests().iter().map(|request| request["messages"][0]["content"].clone()).collect();
    assert_eq!(prompts, ["old", "old", "new"]);
}

#[tokio::test]
async fn a_key_from_dotenv_reaches_the_provider_and_nothing_else() {
    let provider = Provider::start([Reply::failure(401, "the key first-secret-value is wrong")]).await;
    let node = Node::launch().flags(["--log", "fascicle=trace"]).start().await;
    let dotenv = |value| format!("{}={value}\r\n", Provider::KEY_ENV);
    let files = [("agent.toml", &*provider.agent_toml("helper")), (".env", &dotenv("first-secret-value"))];
    let first = version(&node, &files).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    node.ended(&thread, &node.send(&thread, "go").await, "pathway:error").await;

    assert_eq!(version(&node, &[(".env", &dotenv("second-secret-value"))]).await, first);
    let log = node.ask(&thread, "go").await;
    assert_eq!(provider.keys(), ["first-secret-value", "second-secret-value"]);
    let broken = deploy(&node, &[(".env", "A=1\nB=\"third-secret-value\n")]).await;
    broken.failed(".env, line 2");
    let shown = [json!(log).to_string(), node.cli(&["agents", "--json"]).await.ok(), node.output(), broken.stderr];
    assert!(!shown.concat().contains("secret-value"), "{shown:?}");
}

#[tokio::test]
async fn a_node_starts_without_the_keys_of_its_stored_agents() {
    let provider = Provider::start([Reply::failure(401, "no key")]).await;
    let mut node = Node::with_agent(&provider).await;
    node.launch.flags.clear();
    node.launch.env.clear();
    node.restart().await;
    node.cli(&["ask", "helper", "hello"]).await.failed(Provider::KEY_ENV);
}

#[tokio::test]
async fn a_faulty_agent_is_refused_and_the_last_version_stays() {
    let provider = Provider::start([]).await;
    let node = Node::with_agent(&provider).await;
    let before = node.get("/v1/agents").await.ok();
    deploy(&node, &[("agent.toml", &(provider.agent_toml("helper") + "modle = 1\n"))])
        .await
        .failed("agent.toml, line 8");
    deploy(&node, &[("agent.toml", &provider.agent_toml("demo"))]).await.failed("built in");
    node.cli(&["deploy", "/no/such/folder"]).await.failed("/no/such/folder");
    node.post("/v1/agents", json!({"files": {"../agent.toml": ""}})).await.refused(400, "relative");
    assert_eq!(node.get("/v1/agents").await.ok(), before);
}

#[tokio::test]
async fn removing_an_agent_closes_its_threads() {
    let provider = Provider::start([Reply::new().text("partial").hang()]).await;
    let node = Node::with_agent(&provider).await;
    let (thread, other) = (node.thread(json!({"agent": "helper"})).await, node.thread(json!({"agent": "demo"})).await);
    node.send(&thread, "go").await;
    node.wait_for(&thread, "axon:agent:message:delta").await;

    node.cli(&["undeploy", "helper"]).await.ok();
    let log = node.entries(&thread).await;
    assert_sound(&log);
    assert_eq!(log.last().unwrap()["payload"]["reason"], "axon:agent:shutdown");
    node.post("/v1/threads", json!({"agent": "helper"})).await.refused(404, "no agent");
    node.delete("/v1/agents/demo").await.refused(409, "built in");
    node.ask(&other, "still here").await;
}

#[tokio::test]
async fn the_engine_route_streams_with_the_nodes_key_and_counts_against_a_limit() {
    let provider = Provider::start([says(["he", "llo"])]).await;
    let node = Node::with_agent(&provider).await;
    let (_, holder) = node.issue(json!({"scopes": ["send"], "agents": ["helper"], "maxSpendUsd": 0.0001})).await;
    let path = "/v1/agents/helper/engine";
    holder.post(path, json!({"model": "larger"})).await.refused(403, "another model");
    holder.post(&format!("{path}?engine=other"), json!({})).await.refused(404, "other");

    let proxy = Proxy::new(&node.url, "helper", holder.token.clone()).unwrap();
    let answer = engine::Answer::collect(proxy.stream(Request::new([Message::user("hi")]))).await.unwrap();
    assert_eq!((answer.message.text.as_str(), provider.keys()), ("hello", vec![Provider::KEY.to_owned()]));
    let again = json!(Request::new([Message::user("again")]));
    until("the charge", async || (holder.post(path, again.clone()).await.status == 402).then_some(())).await;
}

#[tokio::test]
async fn an_agent_of_20_mib_is_deployed_and_a_larger_one_is_not() {
    let provider = Provider::start([]).await;
    let node = Node::start().await;
    let config = provider.agent_toml("helper");
    let filler = "x".repeat((20 << 20) - config.len());
    version(&node, &[("agent.toml", &config), ("lib/data.json", &filler)]).await;
    node.ask(&node.thread(json!({"agent": "helper"})).await, "go").await;
    deploy(&node, &[("system.md", "x")]).await.failed("20 MiB");
}

#[tokio::test]
async fn deploy_warns_of_what_is_probably_a_mistake_and_refuses_a_policy_for_no_module() {
    let (provider, node) = (Provider::start([]).await, Node::start().await);
    let with = async |toml: &str| {
        let toml = provider.agent_toml("helper") + toml;
        deploy(&node, &[("agent.toml", &toml), ("tools/bank.ts", "export const pay = () => 1")]).await
    };
    with("[policy]\ntools = { bnak = true }\n").await.failed("line 9: policy.tools.bnak is neither a module");
    with("[mcp.bank]\ncommand = \"x\"\n").await.failed("mcp.bank has the name of a module");
    assert_eq!(with("[policy]\ntools = { bank = true }\n").await.stderr, "");
    let toml = "[env]\nneeds = [\"TOKEN\"]\n[mcp.idle]\ncommand = \"x\"\n\
                [policy]\ntools = { bank = { allow = [\"*\"], deny = [\"pya\"] } }\n\
                council = { allow = [\"*\"], deny = [\"publsh\"] }\n";
    let ran = with(toml).await;
    for warning in ["TOKEN is in env.needs", "mcp.idle is never used", "names \"pya\"", "names \"publsh\""] {
        assert!(ran.status.success() && ran.stderr.contains(warning), "{ran:?}");
    }
}
