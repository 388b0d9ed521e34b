import assert from "node:assert/strict";
import { fork } from "node:child_process";
import { once } from "node:events";
import { realpathSync } from "node:fs";
import { join } from "node:path";
import { type TestContext, test } from "node:test";
import { Fascicle } from "../../../wire/typescript/src/client.js";
import { calls, Rig, runs, STOP, type Step, until } from "../clients/rig.ts";

const PACKAGES = realpathSync(join(import.meta.dirname, "../node_modules"));
const SERVER = join(PACKAGES, "@modelcontextprotocol/server-everything/dist/index.js");
const LONG = "all__trigger-long-running-operation";

/** Left alone, the server listens on every address, and does not tell which port it got. */
const ON_LOOPBACK = `
  import { Server } from "node:net";
  const { listen } = Server.prototype;
  Server.prototype.listen = function (port) {
    return listen.call(this, Number(port), "127.0.0.1", () => process.send(this.address().port));
  };`;

async function startService(t: TestContext, port = 0) {
  const execArgv = ["--import", `data:text/javascript,${encodeURIComponent(ON_LOOPBACK)}`];
  const server = fork(SERVER, ["streamableHttp"], { execArgv, env: { PORT: `${port}` }, stdio: "ignore" });
  const exited = once(server, "exit");
  const kill = async () => {
    server.kill("SIGKILL");
    await exited;
  };
  t.after(kill);
  return { port: (await once(server, "message"))[0] as number, kill };
}

const program = `command = ${JSON.stringify(process.execPath)}
args = ${JSON.stringify([SERVER, "stdio"])}
read = ${JSON.stringify([PACKAGES])}
env = { GREETING = "hello" }`;
const service = (port: number) => `url = "http://127.0.0.1:${port}/mcp"`;

async function start(t: TestContext, table: string, ...replies: Step[][]) {
  const rig = await Rig.start(t, ...replies);
  await rig.deploy(`[mcp.all]\n${table}\n[policy.tools.all]\nallow = ["*"]\ndeny = ["gzip-*"]\n`);
  const client = new Fascicle({ http: rig.url, token: rig.token });
  const thread = await client.createThread({ agent: "helper" });
  const ask = async () => {
    await client.request(thread, "go");
    return (await rig.entries(thread, "tool:result")).at(-1)?.payload ?? assert.fail("no tool ran");
  };
  return { rig, client, thread, ask };
}

const done = ["done", STOP];
const inTurn = (...replies: Step[][]) => replies.flatMap((reply) => [reply, done]);
const echo = () => calls("all__echo", { message: "é" });

for (const transport of ["stdio", "HTTP"]) {
  const table = async (t: TestContext) => (transport === "stdio" ? program : service((await startService(t)).port));

  test(`over ${transport}, text, images, structure, links, errors and progress reach the log`, async (t) => {
    const { rig, thread, ask } = await start(
      t,
      await table(t),
      ...inTurn(
        echo(),
        calls("all__get-tiny-image", {}),
        calls("all__get-structured-content", { location: "Chicago" }),
        calls("all__get-resource-links", { count: 1 }),
        calls("all__get-resource-reference", { resourceId: -1 }),
        calls(LONG, { duration: 3, steps: 3 }),
        runs('(await mcp.call("all", "get-sum", { a: 3, b: 4 })).content', "typescript"),
      ),
    );
    assert.equal((await ask()).content, "Echo: é");
    const tools = rig.requests[0].tools as { function: { name: string; parameters: { required?: string[] } } }[];
    assert.deepEqual(tools.find((tool) => tool.function.name === "all__get-sum")?.function.parameters.required, [
      "a",
      "b",
    ]);
    assert(tools.every((tool) => /^[\w-]{1,64}$/.test(tool.function.name) && !tool.function.name.includes("gzip")));

    assert.equal((await ask()).attachments?.[0].mimeType, "image/png");
    assert.match(JSON.stringify(rig.requests.at(-1)), /data:image\/png;base64,iVBOR/);
    const weather = await ask();
    assert.deepEqual(weather.details, JSON.parse(weather.content));
    assert.match((await ask()).content, /demo:\/\/resource/);
    assert.equal((await ask()).status, "failed");
    assert.match((await ask()).content, /completed/);
    assert.equal((await rig.entries(thread, "tool:update"))[0].payload.content, "1 of 3");
    assert.match((await ask()).content, /is 7/);
  });

  test(`over ${transport}, a cancel ends a call and the server goes on`, async (t) => {
    const long = calls(LONG, { duration: 600, steps: 6000 });
    const { rig, client, thread, ask } = await start(t, await table(t), long, ...inTurn(echo()));
    await client.send(thread, "go");
    await until("progress", async () => (await rig.entries(thread, "tool:update")).length);
    await client.cancel(thread);
    assert.equal((await rig.entries(thread, "tool:result"))[0].payload.status, "cancelled");
    assert.equal((await ask()).content, "Echo: é");
  });
}

test("a program has only the environment that its table gives it", async (t) => {
  const { ask } = await start(t, program, ...inTurn(calls("all__get-env", {})));
  const { PWD: _, SHLVL: __, ...env } = JSON.parse((await ask()).content);
  assert.deepEqual(Object.keys(env).sort(), ["GREETING", "HOME", "PATH", "TMPDIR"]);
});

test("a service that restarts is reconnected, and one that is down or dies fails the call", async (t) => {
  const first = await startService(t);
  const long = calls(LONG, { duration: 600, steps: 6000 });
  const { rig, thread, ask } = await start(t, service(first.port), ...inTurn(echo(), echo(), long, echo(), echo()));
  assert.equal((await ask()).status, "completed");
  await first.kill();
  const second = await startService(t, first.port);
  assert.equal((await ask()).status, "completed");
  const running = ask();
  await until("progress", async () => (await rig.entries(thread, "tool:update")).length);
  await second.kill();
  assert.match((await running).content, /may or may not have had its effect/);
  assert.match((await ask()).content, /the MCP server all is not available: .*refused/);
  await startService(t, first.port);
  assert.equal((await ask()).status, "completed");
});
