//! MCP tools, from small servers of the tests' own. `interop/mcp` runs the reference server.

use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::{Json, routing};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::*;

const SECRET: &str = "token-1234567";
const ALLOWED: &str = "[policy]\ntools = { box = true }\n";

/// `more` goes on in the server's table.
async fn with_program(more: &str) -> Desk {
    let table = "[mcp.box]\ncommand = \"sh\"\nargs = [\"${agent}/lib/server.sh\"]\nenv = { TOKEN = \"${TOKEN}\" }\n";
    let dotenv = format!("TOKEN={SECRET}\nOTHER=another-secret\n");
    let files = [("lib/server.sh", include_str!("mcp-server.sh")), (".env", &dotenv)];
    Desk::on(Node::launch().env("HOST_ONLY", "host-value"), &format!("{table}{more}"), &files).await
}

impl Desk {
    async fn call(&self, tool: &str) -> String {
        self.finish(&self.begin(tool, "").await).await
    }

    fn offered(&self) -> Vec<String> {
        let request = self.provider.requests().pop().unwrap();
        let names = request["tools"].as_array().unwrap().iter().map(|tool| tool["function"]["name"].as_str().unwrap());
        names.filter_map(|name| name.strip_prefix("box__")).map(str::to_owned).collect()
    }

    async fn until_heard(&self, lines: &str) {
        until(lines, async || std::fs::read_to_string(self.workspace().join("heard")).ok().filter(|all| all == lines))
            .await;
    }

    async fn until_no_server_runs(&self) {
        until("the servers to end", async || processes_in(&self.data()).is_empty().then_some(())).await;
    }
}

#[tokio::test]
async fn each_kind_of_result_reaches_the_model_and_typescript() {
    let desk = with_program(ALLOWED).await;
    assert_eq!(desk.call("box__count").await, "1");
    let offered = desk.offered();
    assert_eq!(offered.len(), 9, "all but the tool whose schema is invalid: {offered:?}");
    assert_eq!(
        desk.call(&format!("box__{}", offered.iter().find(|name| name.starts_with("dotted_name_")).unwrap())).await,
        "2"
    );
    assert_eq!(desk.call("box__rich").await, r#"{"n":1}"#);
    assert!(desk.provider.requests().pop().unwrap().to_string().contains("data:image/png;base64,AAAA"));
    assert_eq!(desk.call("box__fail").await, "no luck");
    assert_eq!(desk.call("box__refuse").await, "the MCP server box refused the call: not like that");
    assert!(result(&desk.ask(&desk.thread, json!(["box__run", {}]).to_string()).await).contains("schema of box__run"));
    let log = desk.log().await;
    let results = payloads(&log, "tool:result");
    let statuses: Vec<_> = results.iter().map(|result| &result["status"]).collect();
    assert_eq!(statuses, ["completed", "completed", "completed", "failed", "failed", "failed"]);
    assert_eq!(results[2]["details"], json!({"n": 1}));

    assert_eq!(desk.ts("(await mcp.call('box', 'count')).content").await, "3");
    assert_eq!(
        desk.ts("const rich = await mcp.call('box', 'rich'); rich.structured.n + rich.images[0].data").await,
        "1AAAA"
    );
    assert!(desk.ts("await mcp.call('box', 'fail')").await.starts_with("Error: no luck"));
    assert!(desk.ts("await mcp.call('box', 'COUNT')").await.contains("has no tool \"COUNT\""));
    assert_sound(&desk.log().await);
}

#[tokio::test]
async fn a_server_that_has_only_the_newest_protocol_works_too() {
    let desk = with_program(&format!("{ALLOWED}[env.set]\nNEWEST = \"only\"\n")).await;
    assert_eq!(desk.call("box__count").await, "1");
}

#[tokio::test]
async fn the_policy_judges_each_tool_and_an_approval_outlives_a_kill() {
    let unnamed = with_program("").await;
    assert!(unnamed.call("box__count").await.starts_with("There is no tool"));
    assert!(unnamed.ts("await mcp.call('box', 'count')").await.contains("denied by policy"));

    let mut desk =
        with_program("[policy.tools.box]\nallow = [\"r*\"]\nescalate = [\"count\"]\ndeny = [\"run\"]\n").await;
    let invocation = desk.begin("box__count", "").await;
    let id = desk.escalation().await;
    assert_eq!(desk.offered(), ["count", "refuse", "rich"]);
    assert_eq!(json!([desk.pending().await[0]["module"], desk.pending().await[0]["fn"]]), json!(["box", "count"]));
    desk.node.restart().await;
    desk.cli(&["approve", &id]).await.ok();
    assert_eq!(desk.finish(&invocation).await, "1");
    let invocation = desk.begin("typescript", "await mcp.call('box', 'count')").await;
    desk.cli(&["deny", &desk.escalation().await, "--reason", "not twice"]).await.ok();
    assert!(desk.finish(&invocation).await.contains("not twice"));
    assert!(desk.ts("await mcp.call('box', 'run', { code: 'true' })").await.contains("policy.tools.box.deny"));
    let narrowed = json!({"content": order("box__rich", ""), "policy": {"tools": false}});
    assert!(result(&desk.ask(&desk.thread, narrowed).await).starts_with("There is no tool"));
}

#[tokio::test]
async fn a_program_gets_only_its_own_secrets_and_commands_do_not_get_those() {
    let desk = with_program(&format!("{ALLOWED}proc = true\n")).await;
    let run = async |line: &str| desk.finish(&desk.begin("box__run", line).await).await;
    assert_eq!(desk.sh("echo a-file > file; echo $TOKEN/$OTHER").await, "/[secret:OTHER]\n");
    assert_eq!(run(&format!("echo $TOKEN/$OTHER/$HOST_ONLY/${}", Provider::KEY_ENV)).await, "[secret:TOKEN]/// ");
    let files = [desk.data().join("client.json"), desk.launch.root().join("agent/.env"), desk.workspace().join("file")];
    for file in files {
        assert!(file.exists());
        assert_eq!(run(&format!("cat {} || echo hidden", file.display())).await, "hidden ");
    }
    assert!(!(json!([desk.log().await, desk.provider.requests()]).to_string() + &desk.output()).contains(SECRET));
}

#[tokio::test]
async fn threads_share_a_servers_state_only_if_it_is_shared() {
    for (more, second) in [("", "1"), ("shared = true\n", "2")] {
        let mut desk = with_program(&format!("{more}{ALLOWED}")).await;
        assert_eq!(desk.call("box__count").await, "1");
        desk.call("box__grow").await;
        until("the new tool", async || {
            desk.ask(&desk.thread, "hello").await;
            desk.offered().contains(&"grown".to_owned()).then_some(())
        })
        .await;
        desk.thread = desk.node.thread(json!({"agent": "helper"})).await;
        assert_eq!(desk.call("box__count").await, second);
        assert_eq!(desk.offered().contains(&"grown".to_owned()), second == "2");
    }
}

#[tokio::test]
async fn progress_is_logged_and_a_cancel_reaches_the_server() {
    let desk = with_program(&format!("workspace = true\n{ALLOWED}")).await;
    let invocation = desk.begin("box__hang", "").await;
    let log = desk.wait_for(&desk.thread, "tool:update").await;
    let update = payloads(&log, "tool:update")[0];
    assert_eq!(json!([update["content"], update["details"]["total"]]), json!(["half of [secret:TOKEN]", 2.0]));
    desk.control(&desk.thread, "cancel").await.ok();
    let log = desk.ended(&desk.thread, &invocation, "pathway:abort").await;
    assert_eq!(payloads(&log, "tool:result")[0]["status"], "cancelled");
    desk.until_heard("hang\ncancel\n").await;
    desk.control(&desk.thread, "close").await.ok();
    desk.until_no_server_runs().await;
}

#[tokio::test]
async fn a_time_limit_reaches_the_server() {
    let desk = with_program(&format!("workspace = true\ntime_s = 1\n{ALLOWED}")).await;
    assert!(desk.call("box__hang").await.contains("time limit of 1s"));
    desk.until_heard("hang\ncancel\n").await;
}

#[tokio::test]
async fn a_kill_of_the_node_ends_its_servers_and_leaves_a_started_call_unknown() {
    let mut desk = with_program(&format!("workspace = true\n{ALLOWED}")).await;
    desk.finish(&desk.begin("box__run", "setsid sleep 600 >/dev/null &").await).await;
    let invocation = desk.begin("box__hang", "").await;
    desk.until_heard("hang\n").await;
    desk.until_running(2).await;
    desk.node.kill();
    desk.until_no_server_runs().await;
    desk.node.restart().await;
    let log = desk.ended(&desk.thread, &invocation, "pathway:complete").await;
    assert_eq!(payloads(&log, "tool:result")[1]["status"], "unknown");
    desk.until_heard("hang\n").await;
}

#[tokio::test]
async fn a_server_that_died_or_was_idle_is_started_again() {
    let desk = with_program(ALLOWED).await;
    assert_eq!(desk.call("box__count").await, "1");
    let told = desk.call("box__die").await;
    assert!(told.ends_with("it exited with code 3, and wrote: last words"), "{told}");
    assert_eq!(desk.call("box__count").await, "1");
    for more in ["", "shared = true\n"] {
        let desk = with_program(&format!("{more}{ALLOWED}[capsule]\nidle_s = 0.3\n")).await;
        for _ in 0..2 {
            assert_eq!(desk.call("box__count").await, "1");
            desk.until_no_server_runs().await;
        }
    }
}

#[tokio::test]
async fn a_missing_server_fails_the_invocation_unless_it_is_optional() {
    let silent = "command = \"sleep\"\nargs = [\"600\"]\nstart_s = 0.5";
    for (table, cause) in [("command = \"no-such-program\"", "no-such-program"), (silent, "start_s of 500ms")] {
        let desk = Desk::new(&format!("[mcp.box]\n{table}\n{ALLOWED}"), &[]).await;
        let ran = desk.cli(&["ask", "helper", "hi"]).await;
        ran.failed("the MCP server box");
        ran.failed(cause);
        desk.until_no_server_runs().await;
    }
    let desk = Desk::new(&format!("[mcp.box]\ncommand = \"no-such-program\"\noptional = true\n{ALLOWED}"), &[]).await;
    assert_eq!(error_kinds(&desk.ask(&desk.thread, "hi").await), ["capsule:error"]);
}

#[tokio::test]
async fn a_misspelt_denial_fails_the_invocation() {
    let desk = with_program("[policy]\ntools = { box = { allow = [\"*\"], deny = [\"Rnu\"] } }\n").await;
    desk.cli(&["ask", "helper", "hi"]).await.failed("it has \"run\"");
}

#[tokio::test]
async fn a_wrong_table_is_refused_with_its_line() {
    let provider = Provider::start([]).await;
    for (table, cause) in [
        ("[mcp.box]\n", "line 8: mcp.box.command or `url` is needed"),
        ("[mcp.a__b]\ncommand = \"x\"\n", "line 8: mcp.a__b starts its tools' names"),
        ("[mcp.box]\ncommand = \"npx -y x\"\n", "line 9: mcp.box.command is one program"),
        ("[mcp.box]\ncomand = \"x\"\n", "the nearest is `command`"),
        ("[mcp.box]\nurl = \"localhost:1/mcp\"\n", "line 9: mcp.box.url must be an address"),
        ("[mcp.box]\ncommand = \"x\"\nenv = { A = \"${NONE}\" }\n", "line 10: mcp.box.env names ${NONE}"),
        ("[mcp.box]\ncommand = \"x\"\nshared = true\nworkspace = true\n", "needs `capsule.workspace`"),
    ] {
        run(Node::launch().agent(&provider, table, &[]).command()).await.failed(cause);
    }
}

#[tokio::test]
async fn a_service_gets_its_headers_and_a_lost_session_is_replaced() {
    let sessions = Arc::new(Mutex::new(Vec::<String>::new()));
    let known = sessions.clone();
    let serve = async move |headers: HeaderMap, Json(request): Json<Value>| {
        let header = |name| headers.get(name).map_or("", |value| value.to_str().unwrap()).to_owned();
        let mut session = header("mcp-session-id");
        let result = match request["method"].as_str().unwrap() {
            _ if header("authorization") != format!("Bearer {SECRET}") => {
                return StatusCode::UNAUTHORIZED.into_response();
            }
            "initialize" => {
                session = fastrand::u64(..).to_string();
                known.lock().push(session.clone());
                json!({"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "m", "version": "1"}})
            }
            _ if !known.lock().contains(&session) => return StatusCode::BAD_REQUEST.into_response(),
            _ if request["id"].is_null() => return StatusCode::ACCEPTED.into_response(),
            "tools/list" => json!({"tools": [{"name": "who", "inputSchema": {"type": "object"}}]}),
            "tools/call" => {
                json!({"content": [{"type": "text", "text": format!("{} {session}", header("authorization"))}]})
            }
            _ => json!({}),
        };
        ([("mcp-session-id", session)], Json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})))
            .into_response()
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/mcp", listener.local_addr().unwrap());
    let router = axum::Router::new().route("/mcp", routing::post(serve));
    let _server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, router).into_future()));
    let toml = format!("[mcp.box]\nurl = {url:?}\nheaders = {{ Authorization = \"Bearer ${{TOKEN}}\" }}\n{ALLOWED}");

    let desk = Desk::new(&toml, &[(".env", &format!("TOKEN={SECRET}"))]).await;
    let first = desk.call("box__who").await;
    assert!(first.starts_with("Bearer [secret:TOKEN] "), "{first}");
    assert_eq!(desk.call("box__who").await, first);
    sessions.lock().clear();
    let second = desk.call("box__who").await;
    assert!(second != first && second.starts_with("Bearer"), "{second}");

    let refused = Desk::new(&toml, &[(".env", "TOKEN=wrong")]).await.cli(&["ask", "helper", "hi"]).await;
    refused.failed("the MCP server box is not available");
    refused.failed("401");
}
