//! The ways in which compatible servers differ from OpenAI.

use fascicle_engine::{Answer, Message, Provider, Request, StopReason, Usage};
use serde_json::{Value, json};

use crate::rig::*;

async fn from_deltas(deltas: impl IntoIterator<Item = Value>) -> Answer {
    let chunks = deltas.into_iter().map(|delta| json!({"choices": [{"delta": delta, "finish_reason": ""}]}));
    let body = sse(chunks.chain([json!({"choices": [{"finish_reason": "stop"}]})]));
    answer(Provider::OpenAi, Reply::of(body)).await
}

/// Each fragment is `index|id|name|arguments`, where an empty index is left out.
async fn from_fragments(fragments: &[&str]) -> Answer {
    from_deltas(fragments.iter().map(|fragment| {
        let [index, id, name, arguments] = fragment.splitn(4, '|').collect::<Vec<_>>()[..] else { panic!() };
        let function = json!({"name": name, "arguments": arguments});
        json!({"tool_calls": [{"index": index.parse::<i64>().ok(), "id": id, "function": function}]})
    }))
    .await
}

#[tokio::test]
async fn fragments_become_the_calls_that_the_model_meant() {
    let two = [r#"f {"a":1}"#, r#"g {"b":2}"#];
    let twice = [r#"f {"a":1}"#, r#"f {"b":2}"#];
    let one = [r#"f {"a":1}"#];
    let cases: &[(&str, &[&str], &[&str])] = &[
        ("all index 0", &[r#"0|x|f|{"a":"#, "0|||1}", r#"0|y|g|{"b""#, "0|||:2}"], &two),
        ("no index", &[r#"|x|f|{"a":"#, "|||1}", "|y|g|", r#"|||{"b":2}"#], &two),
        ("no index and no id", &[r#"||f|{"a":1}"#, r#"||g|{"b":2}"#], &two),
        ("one tool twice, with no id", &[r#"0||f|{"a":1}"#, "0||f|", r#"0|||{"b":2}"#], &twice),
        ("the same call twice", &[r#"0||f|{"a":1}"#, r#"0||f|{"a":1}"#], &[one[0], one[0]]),
        ("one id for all", &[r#"0|x|f|{"a":1}"#, r#"1|x|g|{"b":2}"#], &two),
        ("one id and one index for all", &[r#"0|x|f|{"a":1}"#, r#"0|x|f|{"b":2}"#], &twice),
        ("interleaved by index", &["1|y|g|", "0|x|f|", r#"1|||{"b":"#, r#"0|||{"a":1}"#, "1|||2}"], &two),
        ("interleaved by id", &[r#"0|x|f|{"a":"#, r#"0|y|g|{"b":"#, "0|x||1}", "0|y||2}"], &two),
        ("indexes with a gap", &[r#"3|x|f|{"a":1}"#, r#"7|y|g|{"b":2}"#], &two),
        ("the name comes last", &[r#"0|||{"a":"#, "0|||1}", "0|x|f|"], &one),
        ("the name and id repeat", &["0|x|f|", r#"0|x|f|{"a":"#, "0|x|f|1}", "0|x|f|"], &one),
        ("a new id for each fragment", &["0|x|f|", r#"0|y||{"a":"#, "0|z|f|1}"], &one),
        ("a new index for each fragment", &[r#"0|x|f|{"a":"#, "1|||1}"], &one),
        ("the whole is repeated", &[r#"0|x|f|{"a":"#, "0|||1}", r#"0|x|f|{"a":1}"#], &one),
        ("a first {} is a placeholder", &["0|x|f|{}", r#"0|||{"a":"#, "0|||1}"], &one),
        ("empty fragments", &["0|||", r#"0|x|f|{"a":1}"#, "1|||"], &one),
        ("a name in pieces", &["0|x|get_|", "0||time|", "0|||{}"], &["get_time {}"]),
        ("no arguments", &["0|x|f|", "0|y|g|"], &["f {}", "g {}"]),
        ("braces in a string", &[r#"0|x|f|{"a":"\"}"#, r#"0|||{"}"#], &[r#"f {"a":"\"}{"}"#]),
    ];
    for (case, fragments, meant) in cases {
        let answer = from_fragments(fragments).await;
        let calls = answer.message.calls;
        let got: Vec<_> = calls.iter().map(|call| format!("{} {}", call.name, call.arguments)).collect();
        assert_eq!(got, *meant, "{case}");
        assert!(calls.iter().all(|call| call.fault.is_none() && !call.id.is_empty()), "{case}");
        assert!(calls.len() == 1 || calls[0].id != calls[1].id, "{case}");
        assert_eq!(answer.stop_reason, Some(StopReason::ToolUse), "{case}");
    }
}

#[tokio::test]
async fn a_call_that_cannot_run_says_why_and_is_safe_to_send_back() {
    for (fragment, name, why) in [
        (r#"0|x|f|{"a":}"#, "f", "not valid JSON"),
        ("0|x|f|[1]", "f", "must be a JSON object"),
        ("0|x||{}", "unknown", "names no tool"),
        ("0|x|run this!|{}", "unknown", "no tool named \"run this!\""),
    ] {
        let call = from_fragments(&[fragment]).await.message.calls.remove(0);
        assert_eq!((&*call.name, &*call.arguments), (name, "{}"));
        assert!(call.fault.as_ref().unwrap().contains(why), "{call:?}");
    }
}

#[tokio::test]
async fn arguments_may_be_an_object_and_content_a_list() {
    let thinking = json!({"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]});
    let said = from_deltas([
        json!({"content": [thinking, {"type": "text", "text": "So."}]}),
        json!({"tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}),
    ])
    .await
    .message;
    assert_eq!((&*said.thinking, &*said.text, &*said.calls[0].arguments), ("Hm.", "So.", r#"{"a":1}"#));
}

#[tokio::test]
async fn reasoning_details_go_back_as_whole_blocks() {
    let piece = |text: &str, signature: &str| {
        let detail = json!({"type": "reasoning.text", "index": 0, "text": text, "signature": signature});
        json!({"reasoning": text, "reasoning_details": [detail]})
    };
    let encrypted = json!({"type": "reasoning.encrypted", "index": 0, "data": "HIDDEN"});
    let last = json!({"reasoning_details": [encrypted, encrypted], "content": "So."});
    let said = from_deltas([piece("Two ", ""), piece("steps.", ""), piece("", "SIGNED"), last]).await.message;
    assert_eq!(said.thinking, "Two steps.");
    let body = sent(Provider::OpenAi, Request::new([Message::Assistant(said)]), |_| {}).await;
    let whole = json!({"type": "reasoning.text", "index": 0, "text": "Two steps.", "signature": "SIGNED"});
    let expected = json!({"role": "assistant", "content": "So.", "reasoning_details": [whole, encrypted, encrypted]});
    assert_eq!(body["messages"][0], expected);
}

#[tokio::test]
async fn usage_is_counted_once_wherever_it_comes() {
    let all = json!({"prompt_tokens": 100, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 90}});
    let stop = json!({"choices": [{"delta": {"content": "x"}, "finish_reason": "stop"}]});
    let zeros = json!({"prompt_tokens": 0, "completion_tokens": 0});
    let running = |out: u64| json!({"prompt_tokens": 100, "completion_tokens": out, "prompt_cache_hit_tokens": 90});
    for chunks in [
        vec![json!({"usage": all}), stop.clone()],
        vec![stop.clone(), json!({"choices": null, "usage": all}), json!({"usage": all})],
        vec![json!({"choices": [{"finish_reason": "stop", "usage": all}]}), json!({"usage": zeros})],
        vec![json!({"usage": running(1)}), json!({"usage": running(5)}), stop.clone()],
        vec![stop.clone(), json!({"x_groq": {"usage": all}})],
    ] {
        let usage = answer(Provider::OpenAi, Reply::of(sse(chunks))).await.usage;
        assert_eq!(usage, Some(Usage { input: 10, cached: 90, output: 5, ..Usage::default() }));
    }
    let only_in_total = json!({"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 40}});
    let usage = answer(Provider::OpenAi, Reply::of(sse([stop, only_in_total]))).await.usage;
    assert_eq!(usage, Some(Usage { input: 10, output: 5, reasoning: 25, ..Usage::default() }));
}

#[tokio::test]
async fn an_answer_that_has_finished_survives_a_broken_connection() {
    let (provider, sample) = SAMPLES[0];
    let answer = answer(provider, Reply::of(before(sample, "prompt_tokens")).then(End::Break)).await;
    assert_eq!(answer.message.calls.len(), 2);
    assert!(Usage::settle(&hello(), &answer).estimated);
}
