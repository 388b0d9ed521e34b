//! `examples/team`, as its README runs it.

use std::path::Path;

use super::*;

/// Plays all four members. `security` needs an answer from `performance` before it can give its own.
fn play(request: &Value) -> Reply {
    let messages = request["messages"].as_array().unwrap();
    let heard: Vec<_> = messages.iter().filter_map(|message| message["content"].as_str()).flat_map(pings).collect();
    let publish = |content: &str, options: Value| format!("await council.publish({}, {options});", json!(content));
    let ask =
        |content: &str, to| publish(content, json!({"kind": "coordination", "ping": [to], "reply_required": true}));
    let answer =
        |content: &str, to: &Value| publish(content, json!({"kind": "informational", "reply_to": to["entry_id"]}));
    let answers = heard.iter().filter(|ping| ping["reply_to"].is_u64()).count();
    let is_lead = messages[0]["content"].as_str().unwrap().starts_with("You lead");
    let news = last_words(request).map(pings).unwrap_or_default();
    let step = |ping: &Value| match (is_lead, ping["content"].as_str().unwrap()) {
        (true, _) if answers == 0 => {
            ["security", "performance", "usability"].map(|id| ask(&format!("You are {id}"), id)).concat()
        }
        (true, _) if answers == 3 && Some(ping) == news.last() => answer("The report", &heard[0]),
        (true, _) => String::new(),
        (_, "You are security") => ask("Is the check cached?", "performance"),
        (_, "Is the check cached?") => answer("It is not", ping),
        (_, "It is not") => answer("A finding", &heard[0]),
        _ => answer("A finding", ping),
    };
    let code: String = news.iter().map(step).collect();
    if code.is_empty() { says(["Nothing more for now."]) } else { typescript(&code) }
}

#[tokio::test]
async fn a_lead_hands_work_to_three_peers_one_asks_another_and_the_lead_reports() {
    let (provider, mut launch) =
        (Provider::answering(play).await, Node::launch().env(Provider::KEY_ENV, Provider::KEY));
    for name in ["lead", "reviewer"] {
        let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/team").join(name);
        let [toml, system] =
            ["agent.toml", "system.md"].map(|file| std::fs::read_to_string(example.join(file)).unwrap());
        let (toml, folder) =
            (provider.agent_toml(name) + &toml[toml.find("[policy]").unwrap()..], launch.root().join(name));
        write_files(&folder, &[("agent.toml", &toml), ("system.md", &system)]);
        launch = launch.flags([Path::new("--agent"), &folder]);
    }
    let node = launch.start().await;
    for (agent, id) in
        [("lead", "lead"), ("reviewer", "security"), ("reviewer", "performance"), ("reviewer", "usability")]
    {
        node.cli(&["council", "join", "review", agent, "--id", id]).await.ok();
    }
    node.cli(&["council", "publish", "review", "--ping", "lead", "--reply-required", "Review this design"]).await.ok();

    node.council("review", 10).await;
    let lead = node.at_rest("lead", "pathway:complete").await;
    let entries = node.council("review", 10).await;
    let report = entries.last().unwrap();
    assert_eq!(
        (entries.len(), &report["content"], &report["reply_to"]),
        (10, &json!("The report"), &entries[0]["entry_id"])
    );
    let replies = entries.iter().filter_map(|entry| entry["replies"].as_array()).flatten();
    assert_eq!(field(replies, "state"), ["replied"; 5]);
    assert!(!json!(lead).to_string().contains("council:reminder"));
}
