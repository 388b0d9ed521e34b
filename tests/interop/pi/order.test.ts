import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { EventEmitter, once } from "node:events";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { Agent, type AgentEvent, type AgentMessage, type AgentTool } from "@earendil-works/pi-agent-core";
import { type AssistantMessage, createAssistantMessageEventStream, Type } from "@earendil-works/pi-ai";

interface Conversation {
  name: string;
  sequential?: boolean;
  all?: boolean;
  continues?: boolean;
  replies: Reply[];
}

interface Reply {
  thinks?: string;
  says?: string;
  calls?: [string, Record<string, unknown>][];
  fails?: boolean;
  hangs?: boolean;
}

const texts = Type.Optional(Type.Array(Type.String()));
const flag = Type.Optional(Type.Boolean());
const Work = Type.Object({
  name: Type.String(),
  after: Type.Optional(Type.String()),
  progress: flag,
  fail: flag,
  terminate: flag,
  steer: texts,
  followUp: texts,
});

const text = (text: string) => [{ type: "text" as const, text }];
const user = (said: string) => ({ role: "user" as const, content: text(said), timestamp: 0 });

function answer(reply: Reply, signal?: AbortSignal) {
  const tokens = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };
  const partial: AssistantMessage = {
    role: "assistant",
    content: [
      ...(reply.thinks ? [{ type: "thinking" as const, thinking: reply.thinks }] : []),
      ...(reply.says ? text(reply.says) : []),
      ...(reply.calls ?? []).map(([name, args], at) => ({
        type: "toolCall" as const,
        id: `c${at}`,
        name,
        arguments: args,
      })),
    ],
    api: "scripted",
    provider: "scripted",
    model: "scripted",
    usage: { ...tokens, totalTokens: 0, cost: { ...tokens, total: 0 } },
    stopReason: "stop",
    timestamp: 0,
  };
  const stream = createAssistantMessageEventStream();
  const fail = (reason: "error" | "aborted") =>
    stream.push({ type: "error", reason, error: { ...partial, stopReason: reason } });
  stream.push({ type: "start", partial });
  if (reply.says) stream.push({ type: "text_delta", contentIndex: 0, delta: reply.says, partial });
  const reason = reply.calls ? "toolUse" : "stop";
  if (reply.fails) fail("error");
  else if (reply.hangs) signal?.addEventListener("abort", () => fail("aborted"));
  else stream.push({ type: "done", reason, message: { ...partial, stopReason: reason } });
  return stream;
}

async function theirs(conversation: Conversation): Promise<AgentEvent[]> {
  const results = new EventEmitter();
  const tool = (name: string): AgentTool<typeof Work> => ({
    name,
    label: name,
    description: "Does as its arguments say.",
    parameters: Work,
    executionMode: name === "alone" ? "sequential" : undefined,
    execute: async (_id, work, _signal, update) => {
      for (const said of work.steer ?? []) agent.steer(user(said));
      for (const said of work.followUp ?? []) agent.followUp(user(said));
      if (work.after) await once(results, work.after);
      if (work.progress) update?.({ content: text("half"), details: {} });
      if (work.fail) throw new Error("it failed");
      return { content: text(work.name), details: {}, terminate: work.terminate };
    },
  });
  const replies = [...conversation.replies];
  const mode = conversation.all ? "all" : "one-at-a-time";
  const agent: Agent = new Agent({
    initialState: { tools: [tool("work"), tool("alone")] },
    toolExecution: conversation.sequential ? "sequential" : "parallel",
    steeringMode: mode,
    followUpMode: mode,
    beforeToolCall: async ({ toolCall }) => ({ block: toolCall.arguments.name === "blocked" }),
    streamFn: (_model, _context, options) => answer(replies.shift() ?? { fails: true }, options?.signal),
  });
  const events: AgentEvent[] = [];
  agent.subscribe((event) => {
    events.push(structuredClone(event));
    if (event.type === "tool_execution_end") results.emit(event.result.content[0].text);
    if (event.type === "message_update" && conversation.replies.some((reply) => reply.hangs)) agent.abort();
  });
  await agent.prompt("go");
  if (conversation.continues) {
    // pi keeps the failed answer in the context, and leaves its removal to the caller.
    agent.state.messages = agent.state.messages.slice(0, -1);
    await agent.continue();
  }
  return events;
}

function ours(conversation: Conversation): AgentEvent[] {
  const program = process.env.OURS ?? assert.fail("run this through tests/interop/run");
  const lines = execFileSync(program, [JSON.stringify(conversation)], { encoding: "utf8", timeout: 60_000 });
  return lines
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));
}

/** All of a message that both sides must agree on. Ids, times and the wording of errors are each side's own. */
function gist(message: AgentMessage): unknown {
  switch (message.role) {
    case "assistant":
      return [
        message.stopReason,
        message.content.map((part) => (part.type === "toolCall" ? [part.name, part.arguments] : part)),
      ];
    case "toolResult":
      return [message.toolName, message.isError || message.content];
    default:
      return [message.role, "content" in message && message.content];
  }
}

function outline(event: AgentEvent): unknown[] {
  switch (event.type) {
    case "message_start":
      return [event.type, event.message.role];
    case "message_end":
      return [event.type, gist(event.message)];
    case "turn_end":
      return [event.type, gist(event.message), event.toolResults.map(gist)];
    case "agent_end":
      return [event.type, event.messages.map(gist)];
    case "tool_execution_start":
      return [event.type, event.toolName, event.args];
    case "tool_execution_update":
      return [event.type, event.toolName, event.args, event.partialResult.content];
    case "tool_execution_end":
      return [event.type, event.toolName, event.isError || event.result.content];
    default:
      return [event.type];
  }
}

const story = (events: AgentEvent[]) => events.filter((event) => event.type !== "message_update").map(outline);
const conversations: Conversation[] = JSON.parse(readFileSync(new URL("conversations.json", import.meta.url), "utf8"));

for (const conversation of conversations) {
  test(conversation.name, async () => assert.deepEqual(story(ours(conversation)), story(await theirs(conversation))));
}
