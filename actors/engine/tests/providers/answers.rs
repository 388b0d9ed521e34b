//! What every adapter makes of a good stream.

use std::sync::Arc;

use fascicle_engine::{Cost, Event, Message, Price, Provider, Request, StopReason, ToolCall, Usage};
use futures_util::StreamExt;
use serde_json::json;

use crate::rig::*;

const TEXT: &str = "Grüße, 世界 🌍\n";
const USAGE: Usage = Usage { input: 40, cached: 900, cache_write: 60, output: 20, reasoning: 10, estimated: false };

#[tokio::test]
async fn the_answer_is_the_same_however_its_bytes_are_split_or_its_lines_end() {
    for (provider, sample) in SAMPLES {
        let (crlf, cr, bom) = (sample.replace('\n', "\r\n"), sample.replace('\n', "\r"), format!("\u{feff}{sample}"));
        let tight = sample.replace("data: ", "data:");
        for (body, every) in [(sample, 1), (sample, 9999), (&crlf, 1), (&cr, 7), (&bom, 2), (tight.trim_end(), 13)] {
            let answer = answer(provider, Reply::split(body, every)).await;
            assert_eq!((&*answer.message.thinking, &*answer.message.text), ("Two steps.", TEXT));
            let calls = [ToolCall::new("call_a", "shell", r#"{"code":"ls"}"#), ToolCall::new("call_b", "clock", "{}")];
            assert_eq!(answer.message.calls, calls);
            assert_eq!((answer.stop_reason, answer.usage), (Some(StopReason::ToolUse), Some(USAGE)));
        }
    }
}

#[tokio::test]
async fn usage_is_priced_by_class_and_an_unknown_price_is_not_free() {
    let server = Server::start([]).await;
    assert_eq!(server.engine(Provider::OpenAi).bill(None, USAGE).cost, None);
    let mut config = server.config(Provider::OpenAi);
    config.price = Some(Price { input: 1.0, output: 4.0, cached: Some(0.1), cache_write: None });
    let cost = Cost { input_nano_usd: 190_000, output_nano_usd: 120_000 };
    assert_eq!(engine(&config).bill(None, USAGE).cost, Some(cost));
    assert_eq!(engine(&config).bill(Some("another"), USAGE).cost, None);
}

#[tokio::test]
async fn arguments_cut_by_the_length_limit_never_run_and_stay_valid_json() {
    let endings = [
        json!({"choices": [{"delta": {}, "finish_reason": "length"}]}),
        json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}}),
        json!({"type": "response.incomplete", "response": {"incomplete_details": {"reason": "max_output_tokens"}}}),
    ];
    for ((provider, sample), ending) in SAMPLES.into_iter().zip(endings) {
        // Both inside the arguments, and before any of them.
        for marker in [r#"\"ls\""#, r#"{\"code\""#] {
            let answer = answer(provider, Reply::of(before(sample, marker).to_owned() + &sse([ending.clone()]))).await;
            assert_eq!(answer.stop_reason, Some(StopReason::Length));
            let [call] = &answer.message.calls[..] else { panic!("{answer:?}") };
            assert_eq!(call.arguments, "{}");
            assert!(call.fault.as_ref().unwrap().contains("length limit"));
        }
    }
}

/// The sample's answer and its results, after a trip through JSON as after a restart.
async fn second_request(provider: Provider, sample: &str) -> Request {
    let said = answer(provider, Reply::of(sample)).await.message;
    let results = said.calls.iter().map(|call| Arc::new(Message::tool_result(call, "done", false)));
    let mut request = hello();
    request.messages.push(Arc::new(Message::Assistant(said.clone())));
    request.messages.extend(results);
    serde_json::from_str(&serde_json::to_string(&request).unwrap()).unwrap()
}

#[tokio::test]
async fn opaque_blocks_go_back_unchanged_and_in_their_order() {
    let [chat, anthropic, responses] = SAMPLES;
    let replayed = async |(provider, sample)| sent(provider, second_request(provider, sample).await, |_| {}).await;

    let message = &replayed(chat).await["messages"][1];
    assert_eq!(message["reasoning_content"], "Two steps.");
    assert_eq!(message["tool_calls"][0]["extra_content"], json!({"google": {"thought_signature": "SIGNED"}}));
    assert_eq!(message["tool_calls"][1].get("extra_content"), None);

    let expected = json!([
        {"type": "thinking", "thinking": "Two steps.", "signature": "SIGNED"},
        {"type": "text", "text": "Grüße, "},
        {"type": "redacted_thinking", "data": "HIDDEN"},
        {"type": "text", "text": "世界 🌍\n"},
        {"type": "tool_use", "id": "call_a", "name": "shell", "input": {"code": "ls"}},
        {"type": "tool_use", "id": "call_b", "name": "clock", "input": {}},
    ]);
    assert_eq!(replayed(anthropic).await["messages"][1]["content"], expected);

    let summary = json!([{"type": "summary_text", "text": "Two steps."}]);
    let content = json!([{"type": "output_text", "text": TEXT, "annotations": []}]);
    let expected = [
        json!({"id": "rs_1", "type": "reasoning", "summary": summary, "encrypted_content": "SIGNED"}),
        json!({"type": "message", "role": "assistant", "content": content, "id": "msg_1", "status": "completed",
            "phase": "commentary"}),
        json!({"type": "function_call", "id": "fc_1", "call_id": "call_a", "name": "shell",
            "arguments": r#"{"code":"ls"}"#}),
    ];
    assert_eq!(replayed(responses).await["input"].as_array().unwrap()[1..4], expected);
}

#[tokio::test]
async fn opaque_blocks_reach_no_other_model() {
    for (maker, sample) in SAMPLES {
        let request = second_request(maker, sample).await;
        for (provider, _) in SAMPLES {
            let model = (provider == maker).then(|| "another".to_owned());
            let body = sent(provider, Request { model, ..request.clone() }, |_| {}).await.to_string();
            assert!(body.contains("Grüße, 世界") && body.contains("call_a"), "{body}");
            assert!(!["SIGNED", "HIDDEN", "Two steps", "fc_1"].iter().any(|private| body.contains(private)), "{body}");
        }
    }
}

#[tokio::test]
async fn a_refused_signature_does_not_end_the_conversation() {
    let (provider, sample) = SAMPLES[1];
    let refusal = Reply::status(400, json!({"error": {"message": "Invalid `signature` in `thinking` block"}}));
    let server = Server::start([refusal, Reply::of(sample)]).await;
    let (answer, error) = run(&*server.engine(provider), second_request(provider, sample).await).await;
    assert_eq!((&*answer.message.text, error), (TEXT, None));
    let signed: Vec<_> = server.seen().iter().map(|seen| seen.body.to_string().contains("SIGNED")).collect();
    assert_eq!(signed, [true, false]);
}

#[tokio::test]
async fn a_call_id_that_the_history_has_already_is_replaced() {
    let (provider, sample) = SAMPLES[0];
    let server = Server::start([Reply::of(sample)]).await;
    let (answer, _) = run(&*server.engine(provider), second_request(provider, sample).await).await;
    assert_eq!(answer.message.calls.len(), 2);
    assert!(answer.message.calls.iter().all(|call| call.id != "call_a" && call.id != "call_b"));
}

#[tokio::test]
async fn raw_events_come_only_when_asked_for() {
    for (provider, sample) in SAMPLES {
        let server = Server::start([Reply::of(sample), Reply::of(sample)]).await;
        for raw_events in [false, true] {
            let events: Vec<_> = server.engine(provider).stream(Request { raw_events, ..hello() }).collect().await;
            assert_eq!(events[0], Ok(Event::Connected));
            let raw = events.iter().filter(|event| matches!(event, Ok(Event::Raw(_)))).count();
            assert_eq!(raw, if raw_events { sample.matches("data: {").count() } else { 0 });
        }
    }
}

#[tokio::test]
async fn a_response_that_comes_whole_is_read_too() {
    let output = json!([
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": "Whole."}]},
        {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "clock", "arguments": "{}"},
    ]);
    let body = sse([json!({"type": "response.completed", "response": {"output": output}})]);
    let said = answer(Provider::OpenAiResponses, Reply::of(body)).await.message;
    assert_eq!((&*said.text, said.calls), ("Whole.", vec![ToolCall::new("c", "clock", "{}")]));
    assert_eq!(said.opaque, None, "reasoning with no encrypted form cannot be sent back");
}
