use fascicle_engine::proxy::encode;
use fascicle_engine::{Engine, EngineError, ErrorKind, Event, Proxy, Request};
use futures_util::StreamExt;

use crate::rig::*;

type Items = Vec<Result<Event, EngineError>>;

async fn through_proxy(items: &[Result<Event, EngineError>]) -> (Items, Seen) {
    let node =
        Server::start([Reply { pieces: items.iter().map(|item| encode(item).into()).collect(), ..Reply::default() }])
            .await;
    let proxy = Proxy::new(&node.url, "my/agent", "node-token").unwrap();
    let items = proxy.stream(Request { api_key: Some(KEY.into()), ..hello() }).collect().await;
    (items, node.seen().remove(0))
}

async fn direct() -> Items {
    let (provider, sample) = SAMPLES[1];
    let server = Server::start([Reply::of(sample)]).await;
    server.engine(provider).stream(Request { raw_events: true, ..hello() }).collect().await
}

#[tokio::test]
async fn a_proxy_yields_what_the_nodes_engine_did() {
    let direct = direct().await;
    let (items, seen) = through_proxy(&direct).await;
    assert_eq!(items, direct);
    assert!(seen.head.starts_with("post /v1/agents/my%2fagent/engine ") && seen.head.contains("bearer node-token"));
    assert!(!format!("{}{}", seen.head, seen.body).contains(KEY));
    assert_eq!(serde_json::from_value::<Request>(seen.body).unwrap().messages, hello().messages);
}

#[tokio::test]
async fn an_error_crosses_the_proxy_whole() {
    let failed = [Err(EngineError { retry_after_ms: Some(70), ..EngineError::http(429, "slow down") })];
    assert_eq!(through_proxy(&failed).await.0, failed);
}

#[tokio::test]
async fn a_proxy_that_is_cut_before_the_finish_yields_no_call() {
    let direct = direct().await;
    let (items, _) = through_proxy(&direct[..direct.len() - 1]).await;
    assert!(!items.iter().any(|item| matches!(item, Ok(Event::ToolCall(_)))));
    assert_eq!(items.last().unwrap().as_ref().unwrap_err().kind, ErrorKind::Cut);
}
