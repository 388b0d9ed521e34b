//! The client commands.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::rig::*;

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn spawn(node: &Node, words: &[&str]) -> Child {
    Command::from(node.command(words)).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap()
}

async fn only_thread(node: &Node) -> String {
    until("a thread", async || node.get("/v1/threads").await.ok()["threads"][0]["id"].as_str().map(str::to_owned)).await
}

#[tokio::test]
async fn ask_prints_each_answer_once_and_a_name_keeps_the_conversation() {
    let provider = Provider::start([says(["Hel", "lo"]), says(["Again\n"])]).await;
    let node = Node::with_agent(&provider).await;
    assert_eq!(node.cli(&["ask", "helper", "one", "two", "--name", "n"]).await.ok(), "Hello\n");
    write_files(node.launch.root(), &[("input", "from stdin")]);
    let mut piped = node.command(&["ask", "helper", "-", "--name", "n"]);
    piped.stdin(std::fs::File::open(node.launch.root().join("input")).unwrap());
    assert_eq!(run(piped).await.ok(), "Again\n");
    let messages = provider.requests()[1]["messages"].take();
    let contents: Vec<_> = messages.as_array().unwrap().iter().map(|message| &message["content"]).collect();
    assert_eq!(contents, ["one two", "Hello", "from stdin"]);
}

#[tokio::test]
async fn a_models_escape_sequences_never_reach_the_terminal() {
    let text = "a\u{1b}]0;title\u{7}\u{9b}2J\u{2028}b";
    let provider = Provider::start([says([text]), Reply::failure(400, "bad\n\u{1b}[31mnews")]).await;
    let node = Node::with_agent(&provider).await;
    let asked = node.cli(&["ask", "helper", "go"]).await.ok();
    let thread = only_thread(&node).await;
    let failed = node.cli(&["ask", "helper", "go", "--thread", &thread]).await;
    failed.failed("news");
    let plain = node.cli(&["tail", &thread, "--no-follow"]).await.ok();
    let as_json = node.cli(&["tail", &thread, "--no-follow", "--json"]).await.ok();
    for output in [&asked, &failed.stderr, &plain, &as_json] {
        assert!(!output.contains(|c: char| c.is_control() && c != '\n'), "{output:?}");
    }
    assert!(!as_json.contains('\u{2028}'));
    assert_eq!(answer(&json_lines(&as_json)), text);
}

#[tokio::test]
async fn ctrl_c_and_cancel_each_end_an_answer() {
    let provider = Provider::answering(|_| Reply::new().text("partial").hang()).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    for by_signal in [true, false] {
        let mut ask = spawn(&node, &["ask", "helper", "go", "--thread", &thread]);
        within("the text", ask.stdout.as_mut().unwrap().read_exact(&mut [0; 7])).await.unwrap();
        if by_signal {
            kill_process(Pid::from_raw(ask.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
        } else {
            node.cli(&["cancel", &thread]).await.ok();
        }
        let output = within("ask to exit", ask.wait_with_output()).await.unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("cancelled"));
        assert_eq!(kind(node.entries(&thread).await.last().unwrap()), "pathway:abort");
    }
}

#[tokio::test]
async fn tail_follows_and_leaves_quietly_when_its_pipe_closes() {
    let node = Node::start().await;
    let thread = node.thread(json!({})).await;
    let mut tail = spawn(&node, &["tail", &thread, "--after", "1", "--json"]);
    node.append(&thread, "live").await;
    let line = within("a line", BufReader::new(tail.stdout.take().unwrap()).lines().next_line()).await;
    assert_eq!(json_lines(&line.unwrap().unwrap()), node.entries(&thread).await[1..]);

    // Another test's child may hold the pipe for a moment, between its fork and its exec.
    until("tail to exit", async || {
        node.append(&thread, "unread").await;
        tail.try_wait().unwrap()
    })
    .await;
    let output = tail.wait_with_output().await.unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[tokio::test]
async fn an_address_and_a_token_are_enough_to_reach_a_node() {
    let node = Node::start().await;
    let thread = node.thread(json!({"name": "first"})).await;
    let token = node.cli(&["token", "create", "--scope", "READ", "--expires-in", "1h"]).await.ok();
    let remote = |words: &[&str]| {
        let mut command = fascicle();
        command.args(words).args(["--node", &node.url]).env("FASCICLE_TOKEN", &token);
        run(command)
    };
    assert_eq!(json_lines(&remote(&["threads", "--json"]).await.ok())[0]["id"], thread);
    assert!(remote(&["threads"]).await.ok().lines().nth(1).unwrap().contains("first"));
    remote(&["cancel", &thread]).await.failed("lacks the scope \"send\"");

    let listed = json_lines(&node.cli(&["token", "list", "--json"]).await.ok());
    node.cli(&["token", "revoke", listed[1]["id"].as_str().unwrap()]).await.ok();
    remote(&["threads"]).await.failed("revoked");
    node.cli(&["token", "revoke", "root"]).await.ok();
}

#[tokio::test]
async fn each_failure_is_one_line_with_its_cause() {
    let node = Node::start().await;
    node.cli(&["ask", "nobody", "hi"]).await.failed("use one of: demo");
    node.cli(&["tail", "missing"]).await.failed("missing");
    node.cli(&["tail", "t", "--view", "all"]).await.failed("events");
    node.cli(&["ask", "demo"]).await.failed("<TEXT>");
    node.cli(&["tial"]).await.failed("tail");
    node.cli(&["token", "create", "--scope", "send", "--max-spend-usd", "nan"]).await.failed("number");
    let mistyped = node.cli(&["token", "create", "--scope", "send", "--agent", "demo", "--agent", "dmeo"]).await;
    assert!(mistyped.stderr.contains("no agent named \"dmeo\"") && !mistyped.stderr.contains("demo"), "{mistyped:?}");
    let alone = |words: &[&str]| {
        let mut command = fascicle();
        command.args(words).env("XDG_DATA_HOME", node.launch.root());
        run(command)
    };
    alone(&["threads"]).await.failed("start a node with `fascicle serve`");
    alone(&["threads", "--node", &node.url]).await.failed("FASCICLE_TOKEN");
    assert!(alone(&["completions", "bash"]).await.ok().contains("--no-follow"));
}

#[tokio::test]
async fn a_held_thread_says_so_and_answers_when_it_is_released() {
    let provider = Provider::start([]).await;
    let mut node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    node.cli(&["hold", &thread]).await.ok();
    node.restart().await;
    assert!(node.cli(&["threads"]).await.ok().trim_end().ends_with("held"));
    let mut ask = spawn(&node, &["ask", "helper", "go", "--thread", &thread]);
    let mut notes = BufReader::new(ask.stderr.take().unwrap()).lines();
    let note = within("a note", notes.next_line()).await.unwrap().unwrap();
    assert!(note.contains(&format!("fascicle release {thread}")), "{note}");
    node.cli(&["release", &thread]).await.ok();
    assert_eq!(within("ask to exit", ask.wait_with_output()).await.unwrap().stdout, b"ok\n");
    assert!(node.cli(&["threads"]).await.ok().trim_end().ends_with("open"));
}

#[tokio::test]
async fn deleting_a_closed_thread_frees_its_name() {
    let provider = Provider::start([]).await;
    let node = Node::with_agent(&provider).await;
    let ask = ["ask", "helper", "hi", "--name", "notes"];
    node.cli(&ask).await.ok();
    let first = only_thread(&node).await;
    node.cli(&["close", &first]).await.ok();
    node.cli(&ask).await.failed(&format!("`fascicle delete {first}` frees the name"));
    node.cli(&["delete", &first]).await.ok();
    assert_eq!(node.cli(&ask).await.ok(), "ok\n");
    assert_ne!(only_thread(&node).await, first);
}

#[tokio::test]
async fn threads_can_be_listed_by_their_last_activity() {
    let node = Node::start().await;
    for id in ["a", "b", "c"] {
        node.thread(json!({ "id": id })).await;
    }
    let updated = async |id| node.get(&format!("/v1/threads/{id}")).await.ok()["updatedMs"].as_u64();
    until("a later millisecond", async || {
        node.append("b", "later").await;
        (updated("b").await > updated("c").await).then_some(())
    })
    .await;
    let recent = node.get("/v1/threads?order=recent&limit=1").await.ok();
    assert_eq!(json!([recent["threads"][0]["id"], recent["threads"][1], recent["hasMore"]]), json!(["b", null, true]));
    node.get("/v1/threads?order=recent&after=a").await.refused(400, "one page");
    assert!(node.cli(&["threads"]).await.ok().lines().last().unwrap().starts_with("b "));
}

#[tokio::test]
async fn the_status_counts_shards_and_names_the_metadata_apart() {
    let mut cluster = Cluster::start(3).await;
    cluster.nodes[2].kill();
    cluster.status("the loss", |status| status.summary.contains("for 3 of 3 shards and the metadata.")).await;
}
