//! Offers a model one tool, answers its call, and streams its reply.
//!
//! ```sh
//! cargo run -p fascicle-engine --example tool_call -- openai http://127.0.0.1:8080/v1 some-model
//! ```
//!
//! The reply goes to stdout as it comes, and a line of JSON about each model call to stderr. A key is read from
//! `API_KEY`.

use std::error::Error;
use std::io::Write;
use std::sync::Arc;

use fascicle_engine::{Answer, Engine, EngineConfig, Event, Message, Request, Secret, ToolSpec, Usage, build};
use futures_util::StreamExt;
use serde_json::json;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [provider, base_url, model] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: tool_call PROVIDER BASE_URL MODEL".into());
    };
    let config: EngineConfig = serde_json::from_value(json!({
        "provider": provider, "base_url": base_url, "model": model, "max_tokens": 64, "body": {"temperature": 0},
    }))?;
    let engine = build(&config, std::env::var("API_KEY").ok().map(Secret::new))?;

    let shell = ToolSpec {
        name: "shell".into(),
        description: "Runs a shell command".into(),
        parameters: json!({"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}),
    };
    let mut request = Request::new([Message::user("Run the shell command: echo hello")]);
    request.tools = Arc::new([shell]);

    let said = call(&*engine, &request).await?.message;
    let results: Vec<_> = said.calls.iter().map(|call| Message::tool_result(call, "hello", false)).collect();
    if !results.is_empty() {
        request.messages.extend([Message::Assistant(said)].into_iter().chain(results).map(Arc::new));
        call(&*engine, &request).await?;
    }
    println!();
    Ok(())
}

async fn call(engine: &dyn Engine, request: &Request) -> Result<Answer, Box<dyn Error>> {
    let (mut events, mut answer, mut deltas) = (engine.stream(request.clone()), Answer::default(), 0);
    while let Some(event) = events.next().await.transpose()? {
        if let Event::Text(delta) = &event {
            print!("{delta}");
            std::io::stdout().flush()?;
            deltas += 1;
        }
        answer.push(&event);
    }
    let bill = engine.bill(None, Usage::settle(request, &answer));
    eprintln!("{}", json!({"stop": answer.stop_reason, "deltas": deltas, "message": answer.message, "bill": bill}));
    Ok(answer)
}
