//! What each adapter sends.

use std::sync::Arc;

use fascicle_engine::{
    Assistant, Media, Message, Part, Provider, Request, Source, ThinkingLevel, ToolCall, ToolResult, ToolSpec, build,
};
use serde_json::{Value, json};

use crate::rig::*;

const PNG: &str = "iVBORw0KGgoAAAA=";

fn inline(name: &str, mime: &str, base64: &str) -> Media {
    Media { name: Some(name.into()), mime_type: Some(mime.into()), source: Source::Data(base64.into()) }
}

/// Two calls, the first of which returned a picture; then a cancelled answer with no text, and a status block.
fn conversation() -> Request {
    let calls = vec![ToolCall::new("a", "look", r#"{"at":1}"#), ToolCall::new("b", "look", "{broken")];
    let content = vec![Part::text("seen"), Part::Image(inline("shot", "image/jpeg", PNG))];
    let request = Request::new([
        Message::user("Hello"),
        Message::Assistant(Assistant { calls: calls.clone(), ..Assistant::default() }),
        Message::ToolResult(ToolResult { call_id: "a".into(), tool: "look".into(), content, is_error: false }),
        Message::tool_result(&calls[1], "", true),
        Message::assistant(" "),
        Message::user("<processes/>"),
    ]);
    let look = ToolSpec { name: "look".into(), description: "Looks".into(), parameters: json!({"type": "object"}) };
    Request {
        system: "Be brief.".into(),
        tools: Arc::new([look]),
        volatile_messages: 1,
        thinking: ThinkingLevel::Low,
        max_tokens: Some(5000),
        ..request
    }
}

#[tokio::test]
async fn chat_puts_a_results_image_after_the_whole_batch() {
    let call =
        |id, arguments| json!({"type": "function", "id": id, "function": {"name": "look", "arguments": arguments}});
    let tool = json!({"name": "look", "description": "Looks", "parameters": {"type": "object"}});
    let expected = json!({
        "model": "m", "stream": true, "stream_options": {"include_usage": true},
        "max_tokens": 5000, "reasoning_effort": "low",
        "tools": [{"type": "function", "function": tool}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": [call("a", r#"{"at":1}"#), call("b", "{}")]},
            {"role": "tool", "tool_call_id": "a", "content": "seen\n[Attachments follow]"},
            {"role": "tool", "tool_call_id": "b", "content": "(empty)"},
            {"role": "user", "content": [
                {"type": "text", "text": "[Attachments from the call a]"},
                {"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{PNG}")}},
            ]},
            {"role": "user", "content": "<processes/>"},
        ],
    });
    assert_eq!(sent(Provider::OpenAi, conversation(), |_| {}).await, expected);
}

#[tokio::test]
async fn anthropic_marks_the_cache_before_what_will_change() {
    let mark = json!({"type": "ephemeral"});
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}});
    let text = |text| json!({"type": "text", "text": text});
    let expected = json!({
        "model": "m", "stream": true, "max_tokens": 5000, "thinking": {"type": "enabled", "budget_tokens": 2048},
        "tools": [{"name": "look", "description": "Looks", "input_schema": {"type": "object"}}],
        "system": [{"type": "text", "text": "Be brief.", "cache_control": mark}],
        "messages": [
            {"role": "user", "content": [text("Hello")]},
            {"role": "assistant", "content": [
                {"type": "tool_use", "id": "a", "name": "look", "input": {"at": 1}},
                {"type": "tool_use", "id": "b", "name": "look", "input": {}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [text("seen"), image], "is_error": false},
                {"type": "tool_result", "tool_use_id": "b", "content": [text("(empty)")], "is_error": true,
                    "cache_control": mark},
                text("<processes/>"),
            ]},
        ],
    });
    assert_eq!(sent(Provider::Anthropic, conversation(), |_| {}).await, expected);
}

#[tokio::test]
async fn responses_stores_nothing() {
    let user = |text| json!({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]});
    let image = json!({"type": "input_image", "image_url": format!("data:image/png;base64,{PNG}"), "detail": "auto"});
    let expected = json!({
        "model": "m", "stream": true, "store": false, "max_output_tokens": 5000, "instructions": "Be brief.",
        "reasoning": {"effort": "low", "summary": "auto"}, "include": ["reasoning.encrypted_content"],
        "tools": [{"type": "function", "name": "look", "description": "Looks", "parameters": {"type": "object"},
            "strict": false}],
        "input": [
            user("Hello"),
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": r#"{"at":1}"#},
            {"type": "function_call", "call_id": "b", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "seen"}, image]},
            {"type": "function_call_output", "call_id": "b", "output": "(empty)"},
            user("<processes/>"),
        ],
    });
    assert_eq!(sent(Provider::OpenAiResponses, conversation(), |_| {}).await, expected);
}

#[tokio::test]
async fn claude_gets_a_level_or_a_budget_by_its_version() {
    let adaptive = json!({"type": "adaptive", "display": "summarized"});
    let budget = |tokens: u32| json!({"type": "enabled", "budget_tokens": tokens});
    for (model, max_tokens, thinking, effort) in [
        ("claude-sonnet-4-20250514", None, budget(16384), Value::Null),
        ("claude-haiku-4-5", Some(4096), budget(3072), Value::Null),
        ("claude-haiku-4-5", Some(1000), Value::Null, Value::Null),
        ("claude-opus-4-6", None, adaptive.clone(), json!("high")),
        ("anthropic/claude-opus-5", None, adaptive, json!("xhigh")),
    ] {
        let request = Request { model: Some(model.into()), thinking: ThinkingLevel::XHigh, max_tokens, ..hello() };
        let body = sent(Provider::Anthropic, request, |_| {}).await;
        assert_eq!((&body["thinking"], &body["output_config"]["effort"]), (&thinking, &effort), "{model}");
    }
}

#[tokio::test]
async fn another_models_call_ids_are_made_acceptable_and_stay_paired() {
    let call = ToolCall::new("functions.look:0", "look", "{}");
    let said = Message::Assistant(Assistant { calls: vec![call.clone()], ..Assistant::default() });
    let body = sent(Provider::Anthropic, Request::new([said, Message::tool_result(&call, "x", false)]), |_| {}).await;
    let id = body["messages"][0]["content"][0]["id"].as_str().unwrap();
    assert!(id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'), "{id}");
    assert_eq!(body["messages"][1]["content"][0]["tool_use_id"], id);
}

#[tokio::test]
async fn a_file_is_sent_as_what_it_is() {
    let content = vec![
        Part::File(inline("notes.md", "application/octet-stream", "IyBIaQ==")),
        Part::File(inline("a.zip", "application/zip", "UEsDBP//")),
        Part::File(inline("a.pdf", "", "JVBERi0x")),
    ];
    let body = sent(Provider::OpenAi, Request::new([Message::User { content }]), |_| {}).await;
    let parts = &body["messages"][0]["content"];
    assert_eq!(parts[0]["text"], "[Attached file \"notes.md\"]\n# Hi");
    assert!(parts[1]["text"].as_str().unwrap().contains("cannot be shown"));
    assert_eq!(parts[2]["file"], json!({"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERi0x"}));
}

#[tokio::test]
async fn the_config_adds_replaces_and_omits_fields() {
    let body = sent(Provider::OpenAi, Request { max_tokens: Some(9), ..hello() }, |config| {
        config.body.extend([("temperature".into(), json!(0)), ("max_tokens".into(), json!(5))]);
        config.omit.push("stream_options".into());
    })
    .await;
    let messages = json!([{"role": "user", "content": "Hello"}]);
    assert_eq!(body, json!({"model": "m", "stream": true, "messages": messages, "temperature": 0, "max_tokens": 5}));
}

#[tokio::test]
async fn the_key_goes_in_its_header_and_a_request_may_replace_it() {
    let server = Server::start(vec![Reply::default(); 4]).await;
    let mut custom = server.config(Provider::OpenAiResponses);
    custom.api_key_header = Some("api-key".into());
    custom.headers.insert("X-Title".into(), "mine".into());
    run(&*server.engine(Provider::OpenAi), Request { api_key: Some(" fresh\n".into()), ..hello() }).await;
    run(&*server.engine(Provider::Anthropic), hello()).await;
    run(&*engine(&custom), hello()).await;
    run(&*build(&server.config(Provider::OpenAi), None).unwrap(), hello()).await;
    let heads: Vec<_> = server.seen().into_iter().map(|seen| seen.head).collect();
    let has = |at: usize, lines: &[&str]| lines.iter().all(|line| heads[at].contains(line));
    assert!(has(0, &["post /v1/chat/completions ", "authorization: bearer fresh\r"]), "{heads:?}");
    assert!(has(1, &["post /v1/messages ", &format!("x-api-key: {KEY}"), "anthropic-version: 2023-06-01"]));
    assert!(has(2, &["post /v1/responses ", &format!("api-key: {KEY}"), "x-title: mine"]));
    assert!(heads[1..].iter().all(|head| !head.contains("authorization")));
}
