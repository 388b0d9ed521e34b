use std::path::Path;

use fascicle_capsule::{Capsule, Job, Manifest, Role, Run, RunEvent, Sandbox, Worker};
use serde_json::{Value, json};

use crate::rig::{DEADLINE, Rig};

async fn start(role: Role, files: &[(&str, &str)]) -> (Rig, Capsule, Worker) {
    let mut rig = Rig::new(Sandbox::Auto);
    rig.config.code = rig.write("code/agent.toml", "").parent().map(Path::to_owned);
    rig.config.limits.heap_mib = 32;
    files.iter().for_each(|(name, text)| drop(rig.write(&format!("code/{name}"), text)));
    let capsule = rig.start();
    let worker = capsule.worker(role).await.unwrap();
    (rig, capsule, worker)
}

/// Answers each call with its own arguments, one item for each and then all of them.
async fn complete(mut run: Run) -> (String, Result<Value, String>) {
    let mut printed = String::new();
    loop {
        match tokio::time::timeout(DEADLINE, run.next()).await.expect("the job should end") {
            RunEvent::Output(_, text) => printed.push_str(&text),
            RunEvent::Done(result) => return (printed, result),
            RunEvent::Call(call) => {
                for argument in &call.args {
                    call.reply.item(argument.clone()).await;
                }
                call.reply.finish(if call.method == "axon.run" { Err("refused".into()) } else { Ok(call.args.into()) });
            }
        }
    }
}

async fn begin(worker: &Worker, code: &str) -> Run {
    let modules = [("math".to_owned(), vec!["add".to_owned()])].into();
    worker.run(Job::Command { code: code.to_owned(), modules }, Path::new("/")).await
}

/// What a command printed, then its value or its error.
async fn eval(worker: &Worker, code: &str) -> String {
    let (printed, result) = complete(begin(worker, code).await).await;
    printed + &result.map_or_else(|error| error, |value| value.as_str().unwrap_or_default().to_owned())
}

async fn expect(worker: &Worker, cases: &[(&str, &str)]) {
    for (code, wanted) in cases {
        assert_eq!(eval(worker, code).await, *wanted, "from {code}");
    }
}

#[tokio::test]
async fn declarations_last_and_can_be_made_again() {
    let (_rig, _capsule, worker) = start(Role::Model, &[]).await;
    let declare = "const n: number = await 41; let u; class A { x = n }; enum E { Q = 1 }; function f() { return E.Q }";
    let cases = [
        (declare, ""),
        ("u = 1; new A().x + f()", "42"),
        (declare, ""),
        (
            "console.log(u, { a: [1n, 'b'], m: new Map([[1, 2]]) }); return n",
            "undefined { a: [ 1n, \"b\" ], m: Map { 1 => 2 } }\n41",
        ),
        ("new Promise((done) => setTimeout(done, 5, 'later'))", "later"),
        ("const URL = 'mine'; URL", "mine"),
        ("console.log('\\ud83d', '\\\\ud83d')", "\u{fffd} \\ud83d\n"),
    ];
    expect(&worker, &cases).await;
}

#[tokio::test]
async fn errors_show_their_source_line() {
    let (_rig, _capsule, worker) = start(Role::Model, &[]).await;
    let cases = [
        ("1\nconst = 2", "SyntaxError: Unexpected token\n    at command-1:2: const = 2"),
        ("interface I {\n}\n\nthrow new Error('no')", "Error: no\n    at command-2:4: throw new Error('no')"),
        ("\nawait axon.run('x')", "Error: refused\n    at command-3:2: await axon.run('x')"),
        ("void Promise.reject(7)", "Unhandled rejection: Uncaught 7\n"),
    ];
    expect(&worker, &cases).await;
    assert!(eval(&worker, "const f = () => f(); f()").await.contains("stack"));
    assert!(eval(&worker, "process.exit(1)").await.contains("blocked"));
}

#[tokio::test]
async fn calls_and_streams_reach_the_node() {
    let (_rig, _capsule, worker) = start(Role::Model, &[]).await;
    let cases = [
        ("await math.add(1, 2)", "[ \"math\", \"add\", [ 1, 2 ] ]"),
        ("for await (const item of axon.stream('a')) console.log(item)", "a\n{}\n"),
        ("void math.add().then(() => console.log('waited for'))", "waited for\n"),
    ];
    expect(&worker, &cases).await;
}

#[tokio::test]
async fn an_aborted_command_keeps_the_scope() {
    let (_rig, _capsule, worker) = start(Role::Model, &[]).await;
    for endless in
        ["while (true) {}", "for (;;) await 0", "await 0; try { for (;;); } catch {}", "await new Promise(() => {})"]
    {
        // Output that follows a silence leaves at once.
        eval(&worker, "await new Promise((done) => setTimeout(done, 20))").await;
        let mut run = begin(&worker, &format!("var kept = {endless:?}; console.log('on')\n{endless}")).await;
        assert!(matches!(run.next().await, RunEvent::Output(..)));
        run.abort().await;
        assert_eq!(eval(&worker, "kept").await, endless);
    }
}

#[tokio::test]
async fn a_memory_hog_or_a_crash_ends_only_the_worker() {
    let (_rig, capsule, _) = start(Role::Model, &[]).await;
    let deep = "[".repeat(1_000_000);
    let hogs = ["const all = []; for (;;) all.push('x'.repeat(1e5))", "let o; for (;;) o = { o }"];
    for (code, wanted) in [(hogs[0], "32 MiB"), (hogs[1], "32 MiB"), (&deep, "crashed")] {
        let worker = capsule.worker(Role::Model).await.unwrap();
        let error = eval(&worker, code).await;
        assert!(error.contains(wanted) && !worker.is_alive(), "{error}");
    }
    assert_eq!(eval(&capsule.worker(Role::Model).await.unwrap(), "1 + 1").await, "2");
}

#[tokio::test]
async fn web_globals_work() {
    let (_rig, _capsule, worker) = start(Role::Model, &[]).await;
    let split = "const [b, d] = [new TextEncoder().encode('é😀'), new TextDecoder()]
        d.decode(b.slice(0, 4), { stream: true }) + '|' + d.decode(b.slice(4))";
    let cases = [
        (
            "const u = new URL('../b?q=1', 'http://h/a/c/'); u.searchParams.set('r', 'é &'); u.port = 81; u.href",
            "http://h:81/a/b?q=1&r=%C3%A9+%26",
        ),
        ("u.searchParams.get('r')", "é &"),
        (split, "é|😀"),
        ("/^[0-9a-f]{8}-.{4}-4.{3}-[89ab].{3}-.{12}$/.test(crypto.randomUUID())", "true"),
        (
            "const o = { s: new Set([1]) }; o.o = o; const c = structuredClone(o); [c.o === c, c.s !== o.s, c.s]",
            "[ true, true, Set [ 1 ] ]",
        ),
        ("await new Response('{\"a\":1}', { headers: { A: 'b' } }).json()", "{ a: 1 }"),
    ];
    expect(&worker, &cases).await;
}

#[tokio::test]
async fn commands_import_es_packages_and_nothing_else() {
    let files = [
        ("node_modules/es/package.json", r#"{"exports": {".": {"import": "./main.js"}}}"#),
        ("node_modules/es/main.js", "export { two } from './two.js'; export default 1"),
        ("node_modules/es/two.js", "export const two = 2"),
        ("node_modules/old/index.js", "module.exports = 1"),
        ("tools/own.ts", "export const x = 1"),
    ];
    let (_rig, _capsule, worker) = start(Role::Model, &files).await;
    assert_eq!(eval(&worker, "import one, {\n two as b } from 'es'\none + b").await, "3");
    let refusals =
        [("old", "CommonJS"), ("node:fs", "Node's modules"), ("./tools/own.ts", "npm packages"), ("no", "no such")];
    for (source, wanted) in refusals {
        let error = eval(&worker, &format!("import x from '{source}'")).await;
        assert!(error.contains(wanted), "{error}");
    }
    assert!(eval(&worker, "await workspace.write('a', '')").await.contains("process.run"));
}

#[tokio::test]
async fn an_authors_module_is_described_and_called() {
    let module = "\u{feff}/** Notes. */\r\n\r\nexport type Text = string\r\n/**\r\n * Saves.\r\n */\r
export async function save(path: string, text: Text): Promise<string> {\r
  await workspace.write(path, text)\r\n  return workspace.read(path)\r\n}\r
export const shout = { description: 'Loud.', parameters: { type: 'object' }, execute: ({ t }) => t + '!' }";
    let (_rig, _capsule, worker) = start(Role::Author, &[("tools/notes.ts", module)]).await;
    let source = || "./tools/notes.ts".to_owned();
    let perform = async |job| complete(worker.run(job, Path::new("/")).await).await.1;
    let manifest: Manifest =
        serde_json::from_value(perform(Job::Describe { source: source() }).await.unwrap()).unwrap();
    assert_eq!(manifest.description.as_deref(), Some("Notes."));
    let [text, save, shout] = &manifest.exports[..] else { panic!("{manifest:?}") };
    assert_eq!((text.declaration.as_str(), text.callable), ("type Text = string", false));
    assert_eq!(save.declaration, "function save(path: string, text: Text): Promise<string>");
    assert_eq!(save.jsdoc.as_deref(), Some("Saves."));
    assert_eq!(shout.tool, Some(json!({ "description": "Loud.", "parameters": { "type": "object" } })));
    let call = |export: &str, args: &[Value]| {
        perform(Job::Call { source: source(), export: export.into(), args: args.into() })
    };
    assert_eq!(call("save", &[json!("a/b"), json!("é")]).await, Ok(json!("é")));
    assert_eq!(call("shout", &[json!({ "t": "hi" })]).await, Ok(json!("hi!")));
    let error = call("save", &[json!("../escaped"), json!("")]).await.unwrap_err();
    assert!(error.contains("outside the workspace") && error.contains("tools/notes.ts:8"), "{error}");
}

#[tokio::test]
async fn workers_share_no_variables_random_numbers_or_clock() {
    let mut drawn = Vec::new();
    for _ in 0..2 {
        let started = std::time::Instant::now();
        let (_rig, _capsule, worker) = start(Role::Model, &[]).await;
        let age_ms: f64 = eval(&worker, "performance.now()").await.parse().unwrap();
        assert!(age_ms <= started.elapsed().as_secs_f64() * 1000.0);
        assert_eq!(eval(&worker, "const before = typeof Math.left; Math.left = 1; before").await, "undefined");
        drawn.push(eval(&worker, "Math.random()").await.parse::<f64>().unwrap());
    }
    assert!(drawn[0] != drawn[1] && drawn.iter().all(|number| (0.0..1.0).contains(number)), "{drawn:?}");
}
