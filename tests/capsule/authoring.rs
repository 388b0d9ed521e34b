//! Agents written in TypeScript: modules, pathways, middleware, scripts and hooks.

use serde_json::json;

use super::*;

const MATH: &str = "/** Sums. */

import { twice } from '../lib/twice.ts'

/** Adds. */
export function add(a: number, b: number): number { return a + b }
export function erase(): void {}
export function fail(): never {
  throw new Error('no ' + typeof globalThis.mine)
}
export const double = {
  description: 'Doubles a number.',
  parameters: { type: 'object', properties: { n: { type: 'number' } }, required: ['n'] },
  async execute({ n }, call) { await call.update('working'); return { content: `${twice(n)}`, details: { n } } },
}";

#[tokio::test]
async fn a_module_is_described_judged_traced_and_kept_apart_from_the_models_code() {
    let files = [("tools/math.ts", MATH), ("lib/twice.ts", "export const twice = (n: number) => 2 * n")];
    let desk = Desk::new("[policy]\ntools = { math = { allow = [\"*\"], deny = [\"erase\"] } }\n", &files).await;
    assert_eq!(desk.ts("globalThis.mine = 1; await math.add(41, 1)").await, "42");
    assert!(desk.ts("await math.fail()").await.contains("no undefined\n    at tools/math.ts:9: throw"));
    assert!(desk.ts("await math.erase()").await.contains("denied by policy"));
    assert!(desk.ts("await math.double({ n: 'x' })").await.contains("math.double/n"));
    let log = desk.ask(&desk.thread, json!(["double", {"n": 4}]).to_string()).await;
    assert_eq!((result(&log), &payloads(&log, "tool:update")[0]["content"]), ("8".to_owned(), &json!("working")));

    let [manifest] = payloads(&log, "capsule:manifest")[..] else { panic!("one manifest is enough") };
    let add = json!({"name": "add", "declaration": "function add(a: number, b: number): number", "jsdoc": "Adds."});
    assert_eq!((&manifest["description"], &manifest["exports"][0]), (&json!("Sums."), &add));
    let call = &payloads(&log, "capsule:calls")[0]["calls"][0];
    assert_eq!(
        [&call["module"], &call["fn"], &call["args"], &call["result"]],
        [&json!("math"), &json!("add"), &json!([41, 1]), &json!(42)]
    );
    assert_eq!(payloads(&log, "capsule:denied")[0]["fn"], "erase");
    let offered = desk.provider.requests()[0]["tools"].to_string();
    assert!(
        offered.contains("function add(a: number") && offered.contains("Doubles") && !offered.contains("erase"),
        "{offered}"
    );
}

#[tokio::test]
async fn a_package_is_installed_on_one_thread_and_removed_again() {
    let files = [
        ("node_modules/left-pad/index.js", "export const pad = (text, width) => text.padStart(width, '.')"),
        (
            "node_modules/left-pad/index.d.ts",
            "/** Pads. */\nexport declare function pad(text: string, width: number): string",
        ),
    ];
    let mut desk = Desk::new("[policy]\ntools = true\n", &files).await;
    let path = format!("/v1/threads/{}/modules", desk.thread);
    assert_eq!(desk.ts("typeof left_pad").await, "undefined");
    let manifest = desk.post(&path, json!({"npmPackage": "left-pad"})).await.ok();
    assert_eq!(manifest["exports"][0]["declaration"], "function pad(text: string, width: number): string");
    desk.post(&path, json!({"npmPackage": "absent"})).await.refused(400, "no such file or npm package");
    assert_eq!(desk.ts("await left_pad.pad('x', 3)").await, "..x");
    desk.node.restart().await;
    assert!(desk.ts("const { pad } = left_pad; await pad('x', 2)").await.ends_with("\n.x"));
    desk.delete(&format!("{path}/left_pad")).await.ok();
    assert!(
        desk.ts("console.log(typeof left_pad); await pad('x', 2)")
            .await
            .starts_with("undefined\nError: there is no module")
    );
    let log = desk.log().await;
    let module = json!({"module": "left_pad", "npmPackage": "left-pad"});
    assert_eq!(
        [payloads(&log, "capsule:module:installed"), payloads(&log, "capsule:module:removed")],
        [[&module], [&module]]
    );
}

#[tokio::test]
async fn a_pathway_answers_a_direct_call_behind_its_middleware() {
    let chat = "export default async ({ words }) => {
        let streamed = ''
        for await (const entry of axon.stream(words)) if (entry.type.endsWith('message:delta')) streamed += entry.payload.content
        for await (const piece of $engine().stream(words)) streamed += piece
        return [streamed, (await axon.request(words)).text, (await $engine().request(words, { system: 'Brief.' })).text]
    }";
    let files = [
        ("pathways/api/chat.ts", chat),
        ("pathways/broken.ts", "export default () => {\n  throw new Error('boom')\n}"),
        ("pathways/lost.ts", "export default () => $engine('absent').request('x').catch(() => 'caught')"),
        ("middleware/gate.ts", "export default (request) => { if (request.input?.shut) throw new Error('shut out') }"),
    ];
    let desk = Desk::new("", &files).await;
    let route = |route: &str| format!("/v1/agents/helper/pathways/{route}");
    let keyed = desk.with_key("once");
    let answer = keyed.post(&route("api/chat"), json!({"words": "hi"})).await;
    let log = desk.entries(answer.headers["fascicle-thread"].to_str().unwrap()).await;
    assert_eq!(answer.ok(), json!(["donedone", "done", "done"]));
    assert_eq!((&log[0]["payload"]["threadName"], kind(log.last().unwrap())), (&json!("__exec__"), "thread:end"));
    assert_eq!(payloads(&log, "pathway:complete").pop().unwrap()["billing"]["calls"], 4);
    assert_sound(&log);
    assert_eq!(keyed.post(&route("api/chat"), json!({"words": "hi"})).await.ok()[0], "donedone");
    let requests = desk.provider.requests();
    assert_eq!(
        (requests.len(), requests[3]["messages"].as_array().unwrap().len(), requests[3].get("tools")),
        (4, 2, None)
    );

    let failures = [
        ("api/chat", json!({"shut": true}), 403, "shut out", "middleware:rejected"),
        ("broken", json!({}), 500, "pathways/broken.ts:2", "pathway:error"),
        ("lost", json!({}), 500, "no engine", "engine:not-found"),
        ("absent", json!({}), 404, "api/chat", "pathway:not-found"),
    ];
    for (name, input, status, cause, error_kind) in failures {
        let answer = desk.post(&route(name), input).await;
        answer.refused(status, cause);
        assert_eq!(error_kinds(&desk.entries(answer.headers["fascicle-thread"].to_str().unwrap()).await), [error_kind]);
    }
    let streamed =
        desk.request("POST", &route("api/chat")).header("accept", "text/event-stream").json(&json!({"words": "hi"}));
    let events = Sse::open(streamed).await.rest().await;
    assert_eq!(events[events.len() - 2].data["payload"]["result"][1], "done");
}

#[tokio::test]
async fn a_script_takes_arguments_runs_others_and_needs_no_model() {
    let files = [
        ("scripts/greet.ts", "export default async (args) => { console.log('hello'); return axon.run('echo', args) }"),
        ("scripts/echo.ts", "export default (args) => args"),
        ("scripts/fail.ts", "\nthrow new Error('boom')"),
    ];
    let desk = Desk::new("", &files).await;
    let printed = desk.cli(&["run", "helper", "greet", "--name", "Zoë", "--n=-1", "--loud"]).await.ok();
    assert_eq!(printed, "hello\n{\"name\":\"Zoë\",\"n\":\"-1\",\"loud\":true}\n");
    assert!(desk.cli(&["threads"]).await.ok().contains("__script__:greet:") && desk.provider.requests().is_empty());
    desk.cli(&["run", "helper", "fail"]).await.failed("scripts/fail.ts:2");
    desk.cli(&["run", "helper", "absent"]).await.failed("script:greet");
    assert!(desk.ts("await axon.run('fail')").await.contains("boom"));
    assert_eq!(error_kinds(&desk.log().await), ["script:error"]);
}

#[tokio::test]
async fn hooks_change_what_the_model_and_the_tools_see() {
    let hooks = "
        export const transformContext = (messages) => [{ custom: { name: 'note', data: 'from a hook' } }, ...messages]
        export const convertToLlm = (messages) =>
            messages.map((m) => (m.custom ? { role: 'user', content: [{ type: 'text', text: m.custom.data }] } : m))
        export const getApiKey = (provider) => `key-for-${provider}`
        export function beforeToolCall({ args }) {
            if (args.code === 'forbidden') return { block: true, reason: 'not that' }
            return { args: { code: `${args.code} + 1` } }
        }
        export const afterToolCall = ({ result }) => ({ content: `<${result.content}>` })";
    let desk = Desk::new("", &[("hooks.ts", hooks)]).await;
    assert_eq!(desk.ts("1").await, "<2>");
    assert_eq!(desk.ts("forbidden").await, "not that");
    assert!(desk.provider.requests()[0]["messages"].to_string().contains("from a hook"));
    assert_eq!(desk.provider.keys()[0], "key-for-openai");
    assert_eq!(payloads(&desk.log().await, "capsule:stdin").len(), 1, "a silent hook leaves no entry");
}

#[tokio::test]
async fn an_edit_is_picked_up_and_a_bad_one_keeps_the_last_good_version() {
    let desk = Desk::new("", &[("pathways/v.ts", "export default () => 1")]).await;
    let version = async || desk.post("/v1/agents/helper/pathways/v", json!({})).await.ok();
    let edit = |text| write_files(&desk.launch.root().join("agent"), &[("pathways/v.ts", text)]);
    edit("export default () => 2");
    until("the new version", async || (version().await == 2).then_some(())).await;
    edit("\nexport default ( => 3");
    until("a warning", async || desk.output().contains("pathways/v.ts:2").then_some(())).await;
    assert_eq!(version().await, 2);
    edit("export default () => 4");
    until("the mended version", async || (version().await == 4).then_some(())).await;
}

#[tokio::test]
async fn a_folder_with_bad_code_is_refused_with_its_file_and_cause() {
    let (node, provider) = (Node::start().await, obedient_model().await);
    let cases = [
        ("tools/my-tools.ts", "export function f() {}", "tools/my-tools.ts: \"my-tools\" cannot be the name"),
        ("tools/a.ts", "import 'node:fs'", "Node's modules"),
        ("pathways/a.ts", "export const a = 1", "export default"),
        ("hooks.ts", "export function beforeTool() {}", "`beforeTool` is not a hook"),
        ("scripts/a.ts", "const = 1", "scripts/a.ts:1"),
    ];
    for (file, text, cause) in cases {
        let folder = tempfile::tempdir().unwrap();
        write_files(folder.path(), &[("agent.toml", &provider.agent_toml("bad")), (file, text)]);
        node.cli(&["deploy", folder.path().to_str().unwrap()]).await.failed(cause);
    }
}

#[tokio::test]
async fn init_makes_an_agent_that_works() {
    let launch = Node::launch();
    let folder = launch.root().join("My Agent");
    let init = async || {
        let mut command = fascicle();
        command.arg("init").arg(&folder);
        run(command).await
    };
    init().await.ok();
    init().await.failed("already holds an agent");
    assert!(folder.join("fascicle.d.ts").exists());
    let node = launch.flags(["--agent".as_ref(), folder.as_os_str()]).start().await;
    assert_eq!(node.cli(&["run", "My-Agent", "hello", "--name", "Ada"]).await.ok(), "Hello, Ada!\n");
    assert!(!node.cli(&["ask", "My-Agent", "hello"]).await.ok().is_empty());
    assert!(
        node.post("/v1/agents/My-Agent/pathways/summarize", json!({"text": "x"})).await.ok()["summary"].is_string()
    );
}

#[tokio::test]
async fn the_example_coder_fixes_its_repository_and_asks_before_it_pushes() {
    if !["/usr/bin/git", "/usr/local/bin/git"].iter().any(|git| std::path::Path::new(git).exists()) {
        return eprintln!("the example needs git, which this machine does not have");
    }
    let shell = |code: &str| calls([("shell", json!({ "code": code }))]);
    let provider = Provider::start([
        calls([("read", json!({"path": "repo/sum.sh"}))]),
        calls([("edit", json!({"path": "repo/sum.sh", "before": " - ", "after": " + "}))]),
        shell("cd repo && sh test.sh && git commit -qam 'Fix the sum'"),
        shell("git push -q origin main"),
        says(["Fixed."]),
    ])
    .await;
    let example = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/coder");
    let read = |name| (name, std::fs::read_to_string(example.join(name)).unwrap());
    let files = ["system.md", "tools/files.ts", "scripts/fix.ts"].map(read);
    let settings = read("agent.toml").1;
    let files = files.each_ref().map(|(name, text)| (*name, text.as_str()));
    let node = Node::launch().agent(&provider, &settings[settings.find("[env.set]").unwrap()..], &files).start().await;
    let desk = Desk { node, provider, thread: String::new() };
    let approve = async { desk.cli(&["approve", &desk.escalation().await]).await.ok() };
    let (ran, _) = tokio::join!(desk.cli(&["run", "helper", "fix"]), approve);
    assert_eq!(ran.ok(), "Fixed.\nThe remote has:\nFix the sum\nAdd a sum\n");
}
