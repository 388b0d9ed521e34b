//! Commands: their output, their limits, and what becomes of their processes.

use serde_json::json;

use super::*;

#[tokio::test]
async fn a_shell_command_is_logged_and_its_state_lasts() {
    let desk = Desk::new(ANY_COMMAND, &[]).await;
    assert_eq!(
        desk.sh("mkdir sub; cd sub; A=é; echo out; sleep 0.1; echo err >&2; exit 3").await,
        "out\nerr\n[exit code 3]"
    );
    assert_eq!(desk.sh("printf %s $A; cat").await, "é");
    assert_eq!(desk.ts("process.cwd() === workspace.root + '/sub'").await, "true");
    let log = desk.log().await;
    assert_eq!((data(&log, "capsule:stdout"), data(&log, "capsule:stderr")), ("out\né".into(), "err\n".into()));
    let first = payloads(&log, "capsule:stdin")[0];
    assert_eq!((&first["lang"], &first["cwd"]), (&json!("shell"), &json!(desk.workspace())));
    assert_eq!(first["commandId"], payloads(&log, "capsule:stderr")[0]["commandId"]);
    assert_sound(&log);
}

#[tokio::test]
async fn a_timeout_returns_the_partial_output_and_leaves_no_survivor() {
    let desk = Desk::new("[capsule]\ntime_s = 3\n[policy]\nproc = true\n", &[]).await;
    let told = desk.sh("echo partial; (setsid sleep 600 &); sleep 600 | sleep 600").await;
    assert_eq!(told, "partial\n[the command passed its time limit of 3s and was stopped]");
    desk.until_none_runs().await;
    let told = desk.ts("const kept = 7\nwhile (true) { Math.abs(kept) }").await;
    assert!(told.contains("time limit") && told.contains("just after:\n    at command-1:"), "{told}");
    assert_eq!(desk.ts("kept").await, "7");
    assert_eq!(error_kinds(&desk.log().await), ["capsule:error"; 2]);
}

#[tokio::test]
async fn a_cancel_stops_the_command_and_keeps_its_output() {
    let desk = Desk::new(ANY_COMMAND, &[]).await;
    for (tool, code) in
        [("shell", "echo on; sleep 600"), ("typescript", "console.log('on'); await process.run('sleep 600')")]
    {
        let invocation = desk.begin(tool, code).await;
        desk.until_running(2).await;
        desk.control(&desk.thread, "cancel").await.ok();
        let log = desk.ended(&desk.thread, &invocation, "pathway:abort").await;
        assert!(result(&log).starts_with("on\n") && result(&log).contains("cancelled"), "{}", result(&log));
        desk.until_none_runs().await;
    }
    assert_eq!(desk.sh("echo next").await, "next\n");
    assert_sound(&desk.log().await);
}

#[tokio::test]
async fn a_killed_node_leaves_no_process_and_the_log_says_what_became_of_them() {
    let mut desk = Desk::new(ANY_COMMAND, &[]).await;
    desk.ts("const kept = process.spawn('sleep 600')").await;
    let invocation = desk.begin("shell", "echo once >> lines; setsid sleep 600 & sleep 600").await;
    desk.until_running(5).await;
    desk.node.kill();
    desk.until_none_runs().await;
    desk.node.restart().await;
    let log = desk.ended(&desk.thread, &invocation, "pathway:complete").await;
    assert_eq!(payloads(&log, "tool:result")[1]["status"], "unknown");
    let exits = payloads(&log, "capsule:proc:exit");
    assert!(matches!(exits[..], [exit] if exit["command"] == "sleep 600" && exit["ok"] == false), "{exits:?}");
    let told = desk.sh("cat lines").await;
    assert!(told.starts_with("[The capsule was stopped") && told.ends_with("]\nonce\n"), "{told}");
}

#[tokio::test]
async fn an_idle_capsule_stops_and_the_model_is_told() {
    let desk = Desk::new("[capsule]\nidle_s = 0.2\n[policy]\nproc = true\n", &[]).await;
    assert_eq!(desk.sh("sleep 600 & echo left").await, "left\n");
    desk.until_none_runs().await;
    assert!(desk.ts("1").await.starts_with("[The capsule was stopped"));
}

#[tokio::test]
async fn a_flood_of_output_is_cut_and_marked_in_bounded_memory() {
    let desk = Desk::new("[capsule]\noutput_bytes = 100000\n[policy]\nproc = true\n", &[]).await;
    let told = desk
        .sh("printf 'a\\377'; yes € | tr -d '\\n' | head -c 300000; head -c 1000000000 /dev/zero; printf €end")
        .await;
    assert!(
        told.starts_with("a\u{fffd}€") && told.contains(" bytes cut]") && told.ends_with("€end") && told.len() < 40_000
    );
    let logged = data(&desk.log().await, "capsule:stdout");
    assert!(logged.ends_with("€\n[output cut after 100000 bytes]\n") && logged.matches('\u{fffd}').count() == 1);
    let status = std::fs::read_to_string(format!("/proc/{}/status", desk.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    assert!(peak.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().unwrap() < 500_000, "{peak}");
}

#[tokio::test]
async fn bad_code_ends_only_its_own_command() {
    let desk = Desk::new("[capsule]\nheap_mib = 16\n", &[]).await;
    let cases = [
        ("let a = 1\nlet = = 2", ":2: let = = 2"),
        ("const o: any = {}\n\no.a.b", ":3: o.a.b"),
        ("const all = []; for (;;) all.push('x'.repeat(1e5))", "limit of 16 MiB"),
        (&"(".repeat(500_000), "crashed"),
    ];
    for (code, wanted) in cases {
        let told = desk.ts(code).await;
        assert!(told.contains(wanted), "{told}");
        assert_eq!(desk.ts("6 * 7").await, "42");
    }
    let log = desk.log().await;
    assert_eq!(payloads(&log, "tool:result").iter().filter(|result| result["status"] == "failed").count(), 4);
    assert_eq!(error_kinds(&log), ["capsule:error"; 2]);
    assert_eq!(desk.provider.requests()[0]["tools"].as_array().unwrap().len(), 1, "no shell without policy.proc");
}

#[tokio::test]
async fn closing_ends_subprocesses_and_deleting_removes_the_workspace() {
    let desk = Desk::new(ANY_COMMAND, &[]).await;
    desk.ts("await process.spawn('touch kept; echo on; sleep 600').waitFor('on')").await;
    desk.control(&desk.thread, "close").await.ok();
    assert!(kinds(&desk.log().await).ends_with(&["capsule:proc:exit", "thread:end"]));
    assert!(processes_in(&desk.workspace()).is_empty() && desk.workspace().join("kept").exists());
    desk.delete(&format!("/v1/threads/{}", desk.thread)).await.ok();
    assert!(!desk.workspace().exists());
}

#[tokio::test]
async fn a_lost_workspace_is_reported_before_any_command_runs() {
    let mut desk = Desk::new(ANY_COMMAND, &[]).await;
    desk.sh("touch file").await;
    desk.node.kill();
    std::fs::remove_dir_all(desk.data().join("workspaces")).unwrap();
    desk.node.restart().await;
    assert!(desk.sh("touch too-early").await.starts_with("This command was not run"));
    assert_eq!(desk.sh("ls").await, "[no output]");
    assert!(payloads(&desk.log().await, "workspace:moved")[1]["error"].is_string());
}
