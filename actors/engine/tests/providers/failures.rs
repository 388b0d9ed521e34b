use std::time::Duration;

use fascicle_engine::{EngineConfig, ErrorKind, Event, Provider, Request, Usage, build};
use futures_util::StreamExt;
use serde_json::json;

use crate::rig::*;

#[tokio::test]
async fn a_stream_with_no_finish_is_cut_however_it_ends() {
    for (provider, sample) in SAMPLES {
        let start = before(sample, "call_b");
        for reply in [
            Reply::of(start),
            Reply::of(start).then(End::Break),
            Reply::of(format!("{start}data: [DONE]\n\n")),
            Reply::of(format!("{start}data: {{\"half\": \"an ev")),
        ] {
            let (answer, error) = failure(provider, reply).await;
            assert!(error.kind == ErrorKind::Cut && error.is_retryable(), "{provider:?} {error:?}");
            assert!(answer.message.text.starts_with("Grüße"));
        }
        assert_eq!(failure(provider, Reply::default()).await.1.kind, ErrorKind::Cut);
    }
}

#[tokio::test]
async fn an_error_inside_a_200_is_an_error() {
    let error = json!({"message": "Overloaded", "type": "overloaded_error"});
    let own = [
        json!({"choices": [{"delta": {}, "finish_reason": "error", "error": error}]}),
        json!({"type": "error", "error": error}),
        json!({"type": "response.failed", "response": {"error": error}}),
    ];
    for ((provider, sample), own) in SAMPLES.into_iter().zip(own) {
        let start = before(sample, "call_a").to_owned();
        for body in [
            start.clone() + &sse([own]),
            start.clone() + &sse([json!({"error": error})]),
            format!("{start}error: {error}\n\n"),
            format!("{:#}", json!({"error": error})),
        ] {
            let (_, error) = failure(provider, Reply::of(body)).await;
            assert!(error.is_retryable() && error.message.ends_with("Overloaded"), "{provider:?} {error:?}");
        }
    }
}

#[tokio::test]
async fn an_event_that_cannot_be_read_is_not_skipped() {
    for (provider, sample) in SAMPLES {
        for junk in [&b"data: {oops\n\n"[..], b"data: \"\xff\"\n\n"] {
            let (_, error) = failure(provider, Reply::of([junk, sample.as_bytes()].concat())).await;
            assert_eq!(error.kind, ErrorKind::Malformed);
        }
    }
}

#[tokio::test]
async fn a_web_page_points_at_base_url() {
    let (_, error) = failure(Provider::OpenAi, Reply::of("<!doctype html>\n<p>Welcome")).await;
    assert!(!error.is_retryable() && error.message.contains("base_url"), "{error:?}");
}

#[tokio::test]
async fn keep_alives_are_not_progress() {
    let idle = [
        json!({"choices": [{"delta": {"content": ""}}]}),
        json!({"type": "ping"}),
        json!({"type": "response.in_progress"}),
    ];
    for ((provider, sample), idle) in SAMPLES.into_iter().zip(idle) {
        let start = Reply::of(before(sample, "世界"));
        let replies = [End::Repeat(": waiting\n\n".into()), End::Repeat(sse([idle])), End::Mute];
        for end in replies {
            let server = Server::start([start.clone().then(end)]).await;
            let config = EngineConfig { stall_timeout_s: Some(0.2), ..server.config(provider) };
            let error = run(&*engine(&config), hello()).await.1.unwrap();
            assert!(error.kind == ErrorKind::Stall && error.is_retryable(), "{error:?}");
        }
    }
}

#[tokio::test]
async fn a_slow_answer_that_keeps_coming_is_no_stall() {
    // Arguments yield no event until the end, and here take longer than the deadline.
    let fragment = |text: &str| json!({"choices": [{"delta": {"tool_calls": [{"function": {"arguments": text}}]}}]});
    let finish = json!({"choices": [{"finish_reason": "tool_calls"}]});
    let pieces = std::iter::repeat_n(fragment(" "), 120).chain([finish]).map(|event| sse([event]).into_bytes());
    let reply = Reply { pieces: pieces.collect(), pause: Duration::from_millis(50), ..Reply::default() };
    let server = Server::start([reply]).await;
    let config = EngineConfig { stall_timeout_s: Some(5.0), ..server.config(Provider::OpenAi) };
    assert_eq!(run(&*engine(&config), hello()).await.1, None);
}

#[tokio::test]
async fn dropping_the_stream_closes_the_request_and_leaves_an_estimate() {
    for (provider, sample) in SAMPLES {
        let server = Server::start([Reply::of(before(sample, "世界")).then(End::Repeat(":\n".into()))]).await;
        let (mut events, mut answer) = (server.engine(provider).stream(hello()), fascicle_engine::Answer::default());
        while answer.message.text.is_empty() {
            answer.push(&events.next().await.unwrap().unwrap());
        }
        drop(events);
        server.client_left().await;
        let usage = Usage::settle(&hello(), &answer);
        assert!(usage.estimated && usage.total_in() > 0 && usage.output > 0, "{usage:?}");
    }
}

#[tokio::test]
async fn an_endless_line_or_answer_is_refused() {
    let mebibyte = "x".repeat(1 << 20);
    let text = sse([json!({"choices": [{"delta": {"content": mebibyte}}]})]);
    let empty_calls =
        sse([json!({"choices": [{"delta": {"tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}}]})]);
    for endless in [mebibyte.clone(), format!("data: {mebibyte}\n"), text, empty_calls.repeat(500)] {
        let (_, error) = failure(Provider::OpenAi, Reply::default().then(End::Repeat(endless))).await;
        assert_eq!(error.kind, ErrorKind::TooLarge);
    }
}

#[tokio::test]
async fn a_refusal_keeps_its_status_code_and_retry_after() {
    let body = json!({"error": {"message": "Slow\ndown", "code": "rate_limit_exceeded"}});
    let reply = Reply { headers: "Retry-After: 3\r\n".into(), ..Reply::status(429, body) };
    let (_, error) = failure(Provider::OpenAi, reply).await;
    assert_eq!((error.kind, error.status), (ErrorKind::RateLimit, Some(429)));
    assert_eq!((error.code.as_deref(), error.retry_after_ms), (Some("rate_limit_exceeded"), Some(3000)));
    assert_eq!(error.message, "the provider answered 429: Slow down");
}

#[tokio::test]
async fn a_server_that_is_down_is_retryable() {
    // Bound but not listening, so the port stays ours and refuses connections.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let base_url = Some(format!("http://{}/v1?key={KEY}x", socket.local_addr().unwrap()));
    let engine = build(&EngineConfig { base_url, ..EngineConfig::new(Provider::OpenAi, "m") }, None).unwrap();
    let error = run(&*engine, hello()).await.1.unwrap();
    assert!(error.kind == ErrorKind::Connection && error.is_retryable(), "{error:?}");
    assert!(error.message.contains("127.0.0.1") && !error.message.contains(KEY), "{error:?}");
}

#[tokio::test]
async fn a_key_that_the_provider_echoes_is_masked() {
    let echo = json!({"error": {"message": format!("{} {KEY}", "x".repeat(960)), "code": KEY}});
    for reply in [Reply::status(401, &echo), Reply::of(sse([echo.clone()]))] {
        let server = Server::start([reply]).await;
        let request = Request { raw_events: true, api_key: Some(KEY.into()), ..hello() };
        let events: Vec<Result<Event, _>> = server.engine(Provider::OpenAi).stream(request.clone()).collect().await;
        let shown = format!("{events:?} {request:?} {}", json!(request));
        assert!(events.last().unwrap().is_err() && !shown.contains(&KEY[..6]), "{shown}");
    }
}

#[tokio::test]
async fn a_missing_key_is_named() {
    let server = Server::start([Reply::status(401, "no")]).await;
    let config = EngineConfig { api_key_env: Some("MY_KEY".into()), ..server.config(Provider::OpenAi) };
    let error = run(&*build(&config, Some("".into())).unwrap(), hello()).await.1.unwrap();
    assert!(error.kind == ErrorKind::Auth && error.message.starts_with("MY_KEY is not set"), "{error:?}");
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let elsewhere = Server::start([Reply::default()]).await;
    let reply = Reply { headers: format!("Location: {}\r\n", elsewhere.url), ..Reply::status(307, "") };
    let (_, error) = failure(Provider::Anthropic, reply).await;
    assert!(!error.is_retryable() && error.message.contains("base_url"), "{error:?}");
    assert!(elsewhere.seen().is_empty());
}
