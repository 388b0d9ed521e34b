//! Each way of using `process` that its reference shows.

use serde_json::json;

use super::*;

async fn expect(desk: &Desk, cases: &[(&str, &str)]) {
    for (code, wanted) in cases {
        assert_eq!(desk.ts(code).await, *wanted, "from {code}");
    }
}

#[tokio::test]
async fn run_returns_the_whole_result_and_never_throws() {
    let desk = Desk::new(ANY_COMMAND, &[]).await;
    let cases = [
        (
            "await process.run('echo out; echo bad >&2; exit 2')",
            "{\n  ok: false,\n  exitCode: 2,\n  stdout: \"out\\n\",\n  stderr: \"bad\\n\",\n  err: \"exited with code 2\"\n}",
        ),
        (
            "await process.run('mkdir sub', { cwd: workspace.root })",
            "{ ok: true, exitCode: 0, stdout: \"\", stderr: \"\" }",
        ),
        ("(await process.run('basename $PWD', { cwd: 'sub' })).stdout", "sub\n"),
        ("(await process.run('cut -d: -f2', { input: JSON.stringify({ name: 'axon' }) })).stdout.trim()", "\"axon\"}"),
        ("process.env.A = 'a'; (await process.run('echo $A$B ${HOME##*/}', { env: { B: 'b' } })).stdout", "ab home\n"),
        ("(await process.run('cat')).ok", "true"),
        ("(await process.run('cat', { input: 'x'.repeat(1e7) })).stdout.length", "10000000"),
        ("(await process.run('true', { cwd: 'missing' })).err.includes('does not exist')", "true"),
        ("(await process.run('sleep 600 & echo prompt')).stdout", "prompt\n"),
        ("[process.platform, typeof process.pid, process.argv.length]", "[ \"linux\", \"number\", 1 ]"),
        (
            "try { process.exit(0) } catch (error) { process.stdout.write(error.message.slice(0, 23)) }",
            "process.exit is blocked",
        ),
    ];
    expect(&desk, &cases).await;
    let log = desk.log().await;
    let call = &payloads(&log, "capsule:calls")[0]["calls"][0];
    assert_eq!(
        [&call["module"], &call["fn"], &call["result"]["exitCode"]],
        [&json!("process"), &json!("run"), &json!(2)]
    );
}

#[tokio::test]
async fn a_handle_shows_its_state_and_takes_input_across_commands() {
    let desk = Desk::new(ANY_COMMAND, &[]).await;
    let cases = [
        (
            "const proc = process.spawn('echo ready on port 80; cat'); (await proc.waitFor('ready on port')).line",
            "ready on port 80",
        ),
        (
            "[proc.command, proc.status, proc.pid > 0, proc.cwd === workspace.root, proc.exitCode, proc.endedAt].join()",
            "echo ready on port 80; cat,running,true,true,,",
        ),
        (
            "proc.stdin('pi'); proc.stdin('ng\\n'); (await proc.waitFor(/^p.ng$/, { timeoutMs: 60_000 })).stdout",
            "ready on port 80\nping\n",
        ),
        (
            "await proc.waitFor('never', { timeoutMs: 10 }).catch((error) => error.message.includes('ran for 10 ms'))",
            "true",
        ),
        (
            "proc.kill(); const { exitCode, ok } = await proc.exited; [exitCode, ok, proc.status, proc.endedAt >= proc.startedAt].join()",
            "143,false,exited,true",
        ),
        ("await proc.waitFor('never').catch((error) => error.message.includes('exited with code 143'))", "true"),
    ];
    expect(&desk, &cases).await;
    let log = desk.log().await;
    let id = payloads(&log, "capsule:proc:spawned")[0]["procId"].as_str().unwrap().to_owned();
    assert_eq!(desk.ts("proc.procId").await, id);
    assert_eq!(data(&log, "capsule:proc:stdout"), "ready on port 80\nping\n");
    assert_eq!(payloads(&log, "capsule:proc:exit")[0]["exitCode"], 143);
    let last_blocks: Vec<_> = (desk.provider.requests().iter())
        .map(|request| request["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap().to_owned())
        .collect();
    let running =
        format!("<processes>\n{id} (running): echo ready on port 80; cat\n  | ready on port 80\n</processes>");
    assert!(
        last_blocks[1].ends_with(&running) && !last_blocks.last().unwrap().contains("<processes>"),
        "{last_blocks:?}"
    );
}

#[tokio::test]
async fn output_can_be_read_streamed_and_queried() {
    let desk = Desk::new(ANY_COMMAND, &[]).await;
    let start = "const proc = process.spawn('read _; echo ok 1; echo FAIL 22; read _; echo error >&2; read _; printf \"fail 3\"; exit 1')
        const heard = []
        const off = proc.on(/fail|error/gi, (line) => heard.push(line))
        proc.stdin('\\n')
        for await (const line of proc.watch(/FAIL/)) { console.log(line); break }
        proc.stdin('\\n')
        await proc.waitFor('error')
        off()
        proc.stdin('\\n')
        for await (const line of proc.watch()) console.log('>', line)
        heard.join()";
    let cases = [
        (start, "FAIL 22\n> ok 1\n> FAIL 22\n> error\n> fail 3\nFAIL 22,error"),
        ("[proc.stdout(), proc.stdout('stderr'), proc.stdout(['stdout', 'stderr'])].join('|')", "ok 1\nFAIL 22\nfail 3|error\n|ok 1\nFAIL 22\nerror\nfail 3"),
        ("proc.tail(2)", "error\nfail 3"),
        ("proc.extract(/(?<=\\w )\\d+/).join()", "1,22,3"),
        (
            "const { ok } = await proc.exited
            const failures = proc.query({ search: 'FAIL', context: 1 })
            for (const match of failures.matches) console.log(match.before.join(), '/', match.text, '/', match.after.join())
            ;[ok, failures.totalLines, failures.matchedLines, failures.lines.length, failures.raw.length].join()",
            "ok 1 / FAIL 22 / error\nerror / fail 3 / \nfalse,4,2,4,25",
        ),
        (
            "[{ search: 'FAIL', caseSensitive: true }, { regex: /FAIL\\s+\\d+/ }, { regex: /FAIL/, caseSensitive: false },
              { search: 'fail', lines: 1 }, { include: ['stderr'] }].map((query) => proc.query(query).matchedLines).join()",
            "1,1,2,1,1",
        ),
    ];
    expect(&desk, &cases).await;
    assert_eq!(data(&desk.log().await, "capsule:proc:stderr"), "error\n");
}

#[tokio::test]
async fn a_script_starts_a_server_lets_the_agent_use_it_and_kills_it() {
    let script = r#"
        const server = process.spawn("mkfifo health; echo Listening on health; while :; do echo fine > health; done")
        await server.waitFor("Listening on", { timeoutMs: 60_000 })
        const { entries } = await axon.request(JSON.stringify(["shell", { code: "head -n 1 health" }]))
        server.kill()
        await server.exited
        console.log(entries.find((entry) => entry.type === "capsule:stdout").payload.data.trim())"#;
    let desk = Desk::new(ANY_COMMAND, &[("scripts/check.ts", script)]).await;
    assert_eq!(desk.cli(&["run", "helper", "check"]).await.ok(), "fine\n");
}

#[tokio::test]
async fn the_environment_comes_from_three_sources_in_order() {
    let toml =
        "[env]\nneeds = [\"A\", \"MISSING\"]\npass = [\"A\", \"B\"]\nset = { A = \"set\", B = \"set\", C = \"sét\" }\n";
    let dotenv = "\u{feff}A=x#y\r\n\r\nD=p$q\r\nE=a=b==\r\nF=v # note\r\n";
    let launch = Node::launch().env("A", "host").env("B", "host").env("C", "host");
    let desk = Desk::on(launch, &(toml.to_owned() + ANY_COMMAND).replace('\n', "\r\n"), &[(".env", dotenv)]).await;
    assert_eq!(desk.sh("echo $A $B $C $D $E $F").await, "x#y host sét p$q a=b== v\n");
    assert_eq!(desk.ts("[...'ABCDEF'].map((name) => process.env[name]).join(' ')").await, "x#y host sét p$q a=b== v");
    assert!(desk.output().contains("MISSING"), "{}", desk.output());
}
