import assert from "node:assert/strict";
import { once } from "node:events";
import { type AddressInfo, connect, createServer } from "node:net";
import { type TestContext, test } from "node:test";
import { Fascicle } from "../../../wire/typescript/src/client.js";
import type { NewEntry } from "../../../wire/typescript/src/entries.ts";
import { events } from "../../../wire/typescript/src/sse.js";
import { HANG, Rig, runs, STOP, type Step, until } from "../clients/rig.ts";

async function start(t: TestContext, ...replies: Step[][]) {
  const rig = await Rig.start(t, ...replies);
  const client = new Fascicle({ http: rig.url, token: rig.token });
  return { rig, client, thread: await client.createThread({ agent: "helper", id: "a/b é?" }) };
}

const note = (data: number): NewEntry => ({ type: "custom", payload: { name: "note", data } });

test("request gives the answer and its bill, and throws if there is none", async (t) => {
  const { rig, client, thread } = await start(t, ["Hel", "lo", STOP], [400], ["wait", HANG]);
  const { text, billing, entries } = await client.request(thread, "hi");
  assert.deepEqual([text, billing?.tokens.total, entries[0].type], ["Hello", 110, "input:queued"]);
  await assert.rejects(client.request(thread, "again"), { code: "failed", message: /scripted refusal/ });
  const cancelled = assert.rejects(client.request(thread, "once more"), { code: "cancelled" });
  await until("the third model call", () => rig.requests.length === 3);
  await client.cancel(thread);
  await cancelled;
  await assert.rejects(client.request("nowhere", "hi"), { code: "not_found" });
});

test("stream gives each entry of its invocation once, through a crash", async (t) => {
  const { rig, client, thread } = await start(t, ["lost", HANG], ["kept", STOP]);
  const seen = [];
  for await (const entry of client.stream(thread, "hi")) {
    seen.push(entry);
    if (entry.type === "axon:agent:message:delta" && entry.payload.content === "lost") await rig.restart();
  }
  assert.equal(seen.at(-1)?.type, "pathway:complete");
  assert.deepEqual(seen, (await client.entries(thread, { invocationId: seen[0].invocationId })).entries);
});

test("an append whose answer is lost is stored once, through the next address", async (t) => {
  const { rig, client } = await start(t);
  let lost = 0;
  const lossy = createServer((near) => {
    const far = near.pipe(connect(Number(new URL(rig.url).port), "127.0.0.1"));
    far.once("data", () => {
      lost++;
      near.destroy();
      far.destroy();
    });
  }).listen(0, "127.0.0.1");
  t.after(() => lossy.close());
  await once(lossy, "listening");
  const http = [`http://127.0.0.1:${(lossy.address() as AddressInfo).port}`, rig.url];
  const thread = await client.createThread();
  assert.equal(await new Fascicle({ http, token: rig.token }).append(thread, [note(1), note(2)]), 3);
  assert.deepEqual([lost, (await client.thread(thread)).seq], [1, 3]);
  const stranded = new Fascicle({ http: http[0], token: rig.token, patienceMs: 200 });
  await assert.rejects(stranded.threads(), { code: "unreachable" });
});

test("follow ends with its thread, its signal or its token", async (t) => {
  const { rig, client } = await start(t);
  const thread = await client.createThread();
  await client.append(thread, [note(1)]);

  const stop = new AbortController();
  const stopped = client.follow(thread, { after: 2, signal: stop.signal, onConnection: () => stop.abort() });
  await assert.rejects(stopped.next(), { name: "AbortError" });

  const { id, token } = await rig.call<{ id: string; token: string }>("/v1/tokens", { scopes: ["read"] });
  const revoked = new Fascicle({ http: rig.url, token }).follow(thread, { after: 1 });
  assert.equal((await revoked.next()).value?.type, "custom");
  await client.call("DELETE", `/v1/tokens/${id}`);
  await assert.rejects(revoked.next(), { code: "unauthorized" });

  for await (const _ of client.follow(thread)) break;
  await until("the streams to close", async () => /sse_streams 0/.test(await client.call("GET", "/metrics")));

  await client.call("POST", `/v1/threads/${thread}/close`);
  const types = [];
  for await (const entry of client.follow(thread)) types.push(entry.type);
  assert.deepEqual(types, ["thread:start", "custom", "thread:end"]);
  assert((await client.follow(thread, { after: 3 }).next()).done);
});

test("an approved command runs, and a denied one does not", async (t) => {
  const { rig, client, thread } = await start(t, runs("echo yes"), runs("echo no"));
  await rig.deploy('[policy]\nproc = "escalate"\n');
  const results = [];
  for await (const { type, payload } of client.stream(thread, "go")) {
    if (type === "tool:result") results.push(payload.status);
    if (type !== "capsule:escalating") continue;
    const [{ escalationId }] = await client.escalations();
    assert.equal(escalationId, payload.escalationId);
    await (results.length ? client.deny(escalationId, "not that") : client.approve(escalationId));
  }
  assert.deepEqual(results, ["completed", "failed"]);
});

test("events are the same wherever their text is cut", async () => {
  const text =
    'retry: 1000\n\nid: 1\ndata: {"a": "\u2028"}\n\n: keep-alive\n\nevent: fault\ndata: {}\n\nid: 2\ndata: 1\n';
  for (let cut = 0; cut <= text.length; cut++) {
    const [pieces, seen] = [[text.slice(0, cut), text.slice(cut)], [] as string[]];
    for await (const { id, event, data } of events(async () => pieces.shift())) seen.push(`${id ?? event} ${data}`);
    assert.deepEqual(seen, ['1 {"a": "\u2028"}', "fault {}"]);
  }
});
