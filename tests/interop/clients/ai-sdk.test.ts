import assert from "node:assert/strict";
import { test } from "node:test";
import { AbstractChat, type ChatState, DefaultChatTransport, type UIMessage } from "ai";
import { gate, HANG, Rig, runs, STOP, thinks, until } from "./rig.ts";

/** What `useChat` wraps, without React. */
class Chat extends AbstractChat<UIMessage> {
  constructor(
    rig: Rig,
    messages: UIMessage[] = [],
    options: ConstructorParameters<typeof DefaultChatTransport>[0] = {},
    id = "chat",
  ) {
    const state: ChatState<UIMessage> = {
      status: "ready",
      error: undefined,
      messages: structuredClone(messages),
      pushMessage: (message) => void state.messages.push(structuredClone(message)),
      popMessage: () => void state.messages.pop(),
      replaceMessage: (index, message) => void state.messages.splice(index, 1, structuredClone(message)),
      snapshot: structuredClone,
    };
    const transport = new DefaultChatTransport({
      api: `${rig.url}/v1/agents/helper/ai-sdk`,
      headers: rig.headers,
      ...options,
    });
    super({ id, state, transport });
  }

  get shown(): string[] {
    return this.messages.map(({ role, parts }) => {
      const words = parts.flatMap((part) => {
        if (part.type === "dynamic-tool") return `${part.toolName}=${String(part.output).trim()}`;
        if (part.type === "reasoning") return `(${part.text})`;
        return part.type === "text" ? part.text.trim() : [];
      });
      return `${role}: ${words.join(" ")}`;
    });
  }

  shows(line: string) {
    return until(line, () => this.shown.includes(line));
  }
}

const withTool = () => [thinks("hm"), "Look.", ...runs("echo seven")];

test("reasoning, calls and results become parts, and the next message adds no duplicates", async (t) => {
  const rig = await Rig.start(t, withTool(), ["7", STOP]);
  const chat = new Chat(rig);
  await chat.sendMessage({ text: "a" });
  await chat.sendMessage({ text: "b" });
  assert.deepEqual(chat.shown, ["user: a", "assistant: (hm) Look. shell=seven 7", "user: b", "assistant: ok"]);
  assert.deepEqual(await rig.said("chat"), ["a", "b"]);
  const heard = ["user: a", "assistant: Look.", "tool: seven", "assistant: 7", "user: b"];
  assert.deepEqual(rig.heard(), heard);

  await new Chat(rig, chat.messages, {}, "other").sendMessage({ text: "c" });
  assert.deepEqual(rig.heard(), [...heard, "assistant: ok", "user: c"]);
});

for (const sendsAll of [true, false]) {
  test(`regenerating and editing cut the model's context, with ${sendsAll ? "the whole history" : "only the last message"}`, async (t) => {
    const rig = await Rig.start(t, ["1", STOP], ["2", STOP], ["3", STOP], ["again", STOP]);
    const chat = new Chat(rig, [], {
      prepareSendMessagesRequest: ({ id, messages, trigger, messageId }) => ({
        body: { id, trigger, messageId, ...(sendsAll ? { messages } : { message: messages.at(-1) }) },
      }),
    });
    for (const text of ["a", "b", "c"]) await chat.sendMessage({ text });
    await chat.regenerate();
    assert.equal(chat.shown.at(-1), "assistant: again");
    assert.deepEqual(rig.heard(), ["user: a", "assistant: 1", "user: b", "assistant: 2", "user: c"]);
    await chat.sendMessage({ text: "B", messageId: chat.messages[2].id });
    await rig.restart();
    await chat.sendMessage({ text: "d" });
    assert.deepEqual(rig.heard(), ["user: a", "assistant: 1", "user: B", "assistant: ok", "user: d"]);
    assert.deepEqual(await rig.said("chat"), ["a", "b", "c", "c", "B", "d"]);
  });
}

test("a page that reloads in mid-answer resumes with each word once", async (t) => {
  const more = gate();
  const rig = await Rig.start(t, withTool(), ["one ", more, "two", STOP]);
  const chat = new Chat(rig);
  await chat.resumeStream();
  const stopped = chat.sendMessage({ text: "a" });
  await chat.shows("assistant: (hm) Look. shell=seven one");
  await chat.stop();
  await stopped;

  const reloaded = new Chat(rig, chat.messages);
  const resumed = reloaded.resumeStream();
  await until("the stream", () => reloaded.status === "streaming");
  more.open();
  await resumed;
  const whole = ["user: a", "assistant: (hm) Look. shell=seven one two"];
  assert.deepEqual(reloaded.shown, whole);

  const idle = new Chat(rig);
  await idle.resumeStream();
  assert.deepEqual([idle.status, idle.shown], ["ready", []]);
  const late = new Chat(rig, chat.messages, {
    prepareReconnectToStreamRequest: ({ api, id }) => ({ api: `${api}/${id}/stream?ended=true` }),
  });
  await late.resumeStream();
  assert.deepEqual(late.shown, whole);
});

for (const cause of ["a cut stream", "a kill"]) {
  test(`after ${cause} the client has an error, and resumes without the lost text`, async (t) => {
    const [cut, more] = [gate(), gate()];
    const rig = await Rig.start(t, ["lost", cut], ["who", more, "le", STOP]);
    const chat = new Chat(rig);
    const broken = chat.sendMessage({ text: "a" });
    await chat.shows("assistant: lost");
    await (cause === "a kill" ? rig.restart() : cut.open());
    await broken;
    assert.equal(chat.status, "error");
    // A node that is slow to recover can send the lost text once more, with another error.
    const resumed = chat.resumeStream().then(() => chat.error && chat.resumeStream());
    await chat.shows("assistant: who");
    more.open();
    await resumed;
    assert.deepEqual([chat.status, chat.shown], ["ready", ["user: a", "assistant: whole"]]);
  });
}

test("a cancel ends the message, and so does the next message after a stop", async (t) => {
  const rig = await Rig.start(t, ["half", HANG], ["more", HANG]);
  const chat = new Chat(rig);
  const cancelled = chat.sendMessage({ text: "a" });
  await chat.shows("assistant: half");
  await rig.call("/v1/threads/chat/cancel", {});
  await cancelled;
  assert.equal(chat.status, "ready");

  const stopped = chat.sendMessage({ text: "b" });
  await chat.shows("assistant: more");
  await chat.stop();
  await stopped;
  await chat.sendMessage({ text: "c" });
  assert.deepEqual(rig.heard(), ["user: a", "assistant: half", "user: b", "assistant: more", "user: c"]);
  await until("the requests to close", () => rig.open === 0);
});

test("an end user's token sees only the words, and a failure is the chat's error", async (t) => {
  const rig = await Rig.start(t, withTool(), ["7", STOP], [400]);
  const wish = { scopes: ["read", "send"], threads: ["chat"], agents: ["helper"], conversationOnly: true };
  const headers = { authorization: `Bearer ${(await rig.call<{ token: string }>("/v1/tokens", wish)).token}` };
  const chat = new Chat(rig, [], { headers });
  await chat.sendMessage({ text: "a" });
  assert.deepEqual([chat.shown[1], chat.messages[1].metadata], ["assistant: Look. 7", undefined]);
  await chat.sendMessage({ text: "b" });
  assert.equal(chat.error?.message, "the agent failed");

  const other = new Chat(rig, [], { headers }, "other");
  await other.sendMessage({ text: "a" });
  assert.equal(other.error?.message, 'this token does not reach the thread "other"');
});
