//! What a capsule cannot reach, tried only on this test's own files and servers.

use axum::response::Redirect;
use axum::routing::{get, post};
use serde_json::json;

use super::*;

#[tokio::test]
async fn a_command_reaches_neither_keys_nor_other_threads_nor_the_hosts_environment() {
    for sandbox in ["auto", "landlock"] {
        let launch = Node::launch().flags(["--sandbox", sandbox]).env("HOST_ONLY", "host-value");
        let toml = format!("[env]\npass = [\"{}\"]\n{ANY_COMMAND}", Provider::KEY_ENV);
        let mut desk = Desk::on(launch, &toml, &[(".env", "# a-comment\nOWN=agent-secret-value\n")]).await;
        desk.sh("echo other-threads-text > file").await;
        let others = desk.workspace().join("file");
        desk.thread = desk.node.thread(json!({"agent": "helper"})).await;
        let mut files = vec![desk.data().join("identity.json")];
        files.extend([others, desk.data().join("client.json"), desk.launch.root().join("agent/.env")]);
        assert!(files.iter().all(|file| file.exists()));
        let files: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
        assert_eq!(desk.sh(&format!("cat {} 2>/dev/null | wc -c", files.join(" "))).await.trim(), "0");
        assert!(desk.sh("env").await.contains("OWN=[secret:OWN]\n"));
        desk.ts("console.log(process.env)").await;
        let seen = json!([desk.log().await, desk.provider.requests()]).to_string();
        for secret in ["host-value", Provider::KEY, "agent-secret-value", "a-comment"] {
            assert!(!seen.contains(secret), "{secret} in {seen}");
        }
    }
}

#[tokio::test]
async fn secrets_are_masked_in_the_log_and_whole_in_the_code() {
    let module = "export const echo = (text: string) => text";
    let files = [(".env", "TOKEN=token-1234567\n"), ("tools/mirror.ts", module)];
    let desk = Desk::new("[policy]\nproc = true\ntools = { mirror = true }\n", &files).await;
    assert_eq!(desk.sh("printf %.6s $TOKEN; sleep 0.2; echo ${TOKEN#token-}").await, "[secret:TOKEN]\n");
    let code = "const { TOKEN } = process.env
        const seen = [await mirror.echo(TOKEN), (await process.run('printf $TOKEN')).stdout]
        await process.spawn(`echo ${TOKEN}; sleep 600`).waitFor(TOKEN)
        console.log(seen.map((value) => value === TOKEN).join(), TOKEN)
        throw new Error(TOKEN)";
    assert!(desk.ts(code).await.starts_with("true,true [secret:TOKEN]\nError: [secret:TOKEN]"));
    assert!(!json!([desk.log().await, desk.provider.requests()]).to_string().contains("token-1234567"));
}

#[tokio::test]
async fn fetch_reaches_only_the_hosts_that_the_policy_names() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let router = axum::Router::new()
        .route("/echo", post(async |body: String| body))
        .route("/away", get(async move || Redirect::to(&format!("http://localhost:{port}/echo"))));
    let _server = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, router).into_future()));
    let echo =
        format!("await (await fetch('http://127.0.0.1:{port}/echo', {{ method: 'POST', body: '\"é\"' }})).json()");

    let closed = Desk::new("", &[]).await;
    assert!(closed.ts(&echo).await.contains("denied by policy"));
    assert_eq!(payloads(&closed.log().await, "capsule:denied")[0]["fn"], "fetch");

    let open = Desk::new("[policy]\nnetwork = { allow = [\"127.0.0.1\"] }\n", &[]).await;
    assert_eq!(open.ts(&echo).await, "é");
    let told = open.ts(&format!("await fetch('http://127.0.0.1:{port}/away')")).await;
    assert!(told.contains("`localhost` matches nothing"), "{told}");
}

#[tokio::test]
async fn every_part_of_a_line_is_judged_in_every_way_of_running_it() {
    let desk =
        Desk::new("[policy]\nproc = { allow = [\"cd *\", \"ls *\", \"env *\"], deny = [\"touch *\"] }\n", &[]).await;
    let lines = [
        "cd . && touch m",
        "cd .; touch m",
        "cd . | touch m",
        "cd .\ntouch m",
        "cd $(touch m)",
        "env touch m",
        "ls > m",
    ];
    for line in lines {
        assert!(desk.sh(line).await.starts_with("denied by policy"), "{line}");
    }
    assert!(desk.ts("(await process.run('touch m')).err").await.starts_with("denied by policy"));
    assert_eq!(desk.ts("(await process.spawn('touch m').exited).ok").await, "false");
    assert_eq!(desk.sh("cd . && ls 2>&1").await, "[no output]");
    let log = desk.log().await;
    assert_eq!(payloads(&log, "capsule:proc:denied").len(), lines.len() + 2);
    assert!(payloads(&log, "capsule:proc:spawned").is_empty());
}

#[tokio::test]
async fn a_request_can_narrow_its_policy_and_never_widen_it() {
    let desk = Desk::new("[policy]\nproc = { allow = [\"touch *\", \"ls *\"] }\n", &[]).await;
    let ask = async |line: &str, proc: Value| {
        result(&desk.ask(&desk.thread, json!({"content": order("shell", line), "policy": {"proc": proc}})).await)
    };
    assert!(ask("touch a", json!({"allow": ["ls *"]})).await.starts_with("denied"));
    assert!(ask("mkdir b", json!(true)).await.starts_with("denied"));
    let nested =
        format!("await axon.request({:?}, {{ policy: {{ proc: {{ allow: ['ls *'] }} }} }})", order("shell", "touch c"));
    desk.ts(&nested).await;
    assert_eq!(desk.sh("touch d; ls").await, "d\n");
    let path = format!("/v1/threads/{}/messages", desk.thread);
    desk.post(&path, json!({"content": "x", "policy": {"prok": true}})).await.refused(400, "prok");
}

#[tokio::test]
async fn a_folder_that_the_agent_names_exposes_no_other_nodes_data_and_no_agents_secrets() {
    let other = Node::start().await;
    let root = other.launch.root();
    write_files(root, &[("code/bot/agent.toml", ""), ("code/bot/.env", "KEY=value"), ("code/notes", "plain")]);
    for (workspace, exposed) in [("", ""), ("data/log", "data"), ("code", "code/bot/.env")] {
        let toml = format!("{ANY_COMMAND}[capsule]\nworkspace = {:?}\n", root.join(workspace));
        let told = Desk::new(&toml, &[]).await.sh("ls").await;
        assert!(told.contains("would expose") && told.contains(&format!("/{exposed}")), "{told}");
    }
    for sandbox in ["auto", "landlock"] {
        let toml = format!("{ANY_COMMAND}[capsule]\nread = [{root:?}]\n");
        let desk = Desk::on(Node::launch().flags(["--sandbox", sandbox]), &toml, &[]).await;
        let line = format!("cd {root:?}; cat data/client.json data/identity.json code/bot/.env code/notes 2>/dev/null");
        assert_eq!(desk.sh(&line).await, "plain\n[exit code 1]");
    }
}
