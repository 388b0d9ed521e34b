import assert from "node:assert/strict";
import { test } from "node:test";
import { HttpAgent, type RunAgentParameters } from "@ag-ui/client";
import { gate, HANG, Rig, runs, STOP, thinks, until } from "./rig.ts";

const connect = (rig: Rig, query = "") =>
  new HttpAgent({ url: `${rig.url}/v1/agents/helper/ag-ui${query}`, headers: rig.headers, threadId: "chat" });

/** Resolves to the run's last event. */
async function run(agent: HttpAgent, parameters?: RunAgentParameters): Promise<Record<string, unknown>> {
  let last = {};
  await agent.runAgent(parameters, {
    onEvent: ({ event }) => {
      last = event;
    },
  });
  return last;
}

function say(agent: HttpAgent, content: string, parameters?: RunAgentParameters) {
  agent.addMessage({ id: `id-${content}`, role: "user", content });
  return run(agent, parameters);
}

function shown(agent: HttpAgent): string[] {
  return agent.messages.map((message) => {
    const calls = message.role === "assistant" ? (message.toolCalls ?? []) : [];
    const words = [
      String(message.content ?? "").trim(),
      ...calls.map((call) => call.function.name + call.function.arguments),
    ];
    return `${message.role}: ${words.join(" ").trim()}`;
  });
}

const shows = (agent: HttpAgent, line: string) => until(line, () => shown(agent).includes(line));
const withTool = ["user: a", "reasoning: hm", 'assistant: Look. shell{"code":"echo seven"}', "tool: seven"];

test("reasoning, calls and results become messages, and the next run adds no duplicates", async (t) => {
  const rig = await Rig.start(t, [thinks("hm"), "Look.", ...runs("echo seven")], ["7", STOP]);
  const agent = connect(rig);
  assert.equal((await say(agent, "a")).type, "RUN_FINISHED");
  await say(agent, "b", { context: [{ description: "Page", value: "/home" }] });
  assert.deepEqual(shown(agent), [...withTool, "assistant: 7", "user: b", "assistant: ok"]);
  assert.deepEqual(await rig.said("chat"), ["a", "b"]);
  assert.deepEqual(rig.heard(), ["user: a", "assistant: Look.", "tool: seven", "assistant: 7", "user: b"]);
  assert.match(String(rig.requests[2].messages[0].content), /Page:\n\/home/);

  const moved = new HttpAgent({
    url: agent.url,
    headers: rig.headers,
    threadId: "other",
    initialMessages: agent.messages,
  });
  await say(moved, "c");
  assert.deepEqual(rig.heard().slice(0, 5), ["user: a", "assistant: Look.", "tool: seven", "assistant: 7", "user: b"]);
});

test("a retry takes its text back", async (t) => {
  const cut = gate();
  const rig = await Rig.start(t, [thinks("hm"), "Look.", ...runs("echo seven")], ["lost", cut], ["whole", STOP]);
  const agent = connect(rig);
  const ended = say(agent, "a");
  await shows(agent, "assistant: lost");
  cut.open();
  await ended;
  assert.deepEqual(shown(agent), [...withTool, "assistant: whole"]);
});

test("a client that comes back in mid-answer, or after it, has each word once", async (t) => {
  const more = gate();
  const rig = await Rig.start(t, [thinks("hm"), "Look.", ...runs("echo seven")], ["one ", more, "two", STOP]);
  const agent = connect(rig);
  const dropped = say(agent, "a");
  await shows(agent, "assistant: one");
  agent.abortRun();
  await dropped;
  agent.subscribe({ onTextMessageContentEvent: ({ event }) => void (event.delta === "one " && more.open()) });
  for (const _ of ["while it runs", "after it"]) {
    await run(agent);
    assert.deepEqual(shown(agent), [...withTool, "assistant: one two"]);
  }
  assert.equal(rig.requests.length, 2);
});

test("running again from the last user message regenerates, unless the run's id is the same", async (t) => {
  const rig = await Rig.start(t, ["first", STOP], ["second", STOP]);
  const agent = connect(rig);
  await say(agent, "a", { runId: "1" });
  for (const [runId, answer] of [
    ["1", "first"],
    ["2", "second"],
  ]) {
    agent.setMessages(agent.messages.slice(0, 1));
    await run(agent, { runId });
    assert.deepEqual(shown(agent), ["user: a", `assistant: ${answer}`]);
  }
  assert.deepEqual(rig.heard(), ["user: a"]);
});

test("a cancel is an outcome, and an abort can be one", async (t) => {
  const rig = await Rig.start(t, ["half", HANG], ["more", HANG]);
  const agent = connect(rig, "?onDisconnect=cancel");
  const cancelled = say(agent, "a");
  await shows(agent, "assistant: half");
  await rig.call("/v1/threads/chat/cancel", {});
  assert.deepEqual((await cancelled).outcome, { type: "cancelled" });

  const aborted = say(agent, "b");
  await shows(agent, "assistant: more");
  agent.abortRun();
  await aborted;
  await until("the request to close", () => rig.open === 0);
  await say(agent, "c");
  assert.deepEqual(rig.heard(), ["user: a", "assistant: half", "user: b", "assistant: more", "user: c"]);
});

test("a failed run and a request that cannot be honoured are RUN_ERROR", async (t) => {
  const rig = await Rig.start(t, [400]);
  const agent = connect(rig);
  const refused = await say(agent, "a", { tools: [{ name: "mine", description: "", parameters: {} }] });
  assert.match(`${refused.type} ${refused.message}`, /^RUN_ERROR tools are not supported/);
  const failed = await run(agent);
  assert.deepEqual([failed.type, failed.code], ["RUN_ERROR", "engine:error"]);
});
