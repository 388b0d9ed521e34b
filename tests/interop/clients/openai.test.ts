import assert from "node:assert/strict";
import { test } from "node:test";
import OpenAI from "openai";
import { gate, HANG, Rig, runs, STOP, thinks, until } from "./rig.ts";

const connect = (rig: Rig, apiKey = rig.token) => new OpenAI({ baseURL: `${rig.url}/v1`, apiKey });
const user = (content: string) => ({ role: "user" as const, content });
const assistant = (content: string) => ({ role: "assistant" as const, content });
const hi = { model: "helper", messages: [user("hi")] };
const inThread = { headers: { "Fascicle-Thread": "kept" } };

test("agents are models", async (t) => {
  const openai = connect(await Rig.start(t));
  assert.deepEqual((await openai.models.list()).data.map((model) => model.id).sort(), ["demo", "helper"]);
  assert.equal((await openai.models.retrieve("helper")).object, "model");
  await assert.rejects(openai.models.retrieve("nobody"), { status: 404, code: "model_not_found" });
});

test("a run with a tool gives the same words and usage, streamed or not", async (t) => {
  const run = () => [
    [thinks("hm"), "Let me ", "look.", ...runs("echo seven")],
    ["It is ", '"7".', STOP],
  ];
  const rig = await Rig.start(t, ...run(), ...run());
  const completions = connect(rig).chat.completions;
  const whole = await completions.create(hi);
  const streamed = await completions.stream({ ...hi, stream_options: { include_usage: true } }).finalChatCompletion();
  for (const { choices, usage } of [whole, streamed]) {
    assert.equal(choices[0].message.content, 'Let me look.\n\nIt is "7".');
    assert.equal(choices[0].finish_reason, "stop");
    assert.equal(usage?.total_tokens, 220);
  }
  assert.match(rig.heard()[2], /^tool: .*seven/s);
});

test("history, instructions, images and sampling reach the model once", async (t) => {
  const rig = await Rig.start(t);
  const image = { type: "image_url" as const, image_url: { url: "data:image/png;base64,AAAA" } };
  const messages = [
    { role: "system" as const, content: "Be brief." },
    user("a"),
    assistant("1"),
    { role: "user" as const, content: [image] },
  ];
  await connect(rig).chat.completions.create({ model: "helper", messages, temperature: 0.5, max_tokens: 9, n: 1 });
  const [request] = rig.requests;
  assert.deepEqual(rig.heard(), ["user: a", "assistant: 1", `user: ${JSON.stringify([image])}`]);
  assert.match(String(request.messages[0].content), /Be brief\./);
  assert.deepEqual([request.temperature, request.max_tokens], [0.5, 9]);
});

test("a kept thread takes a whole history without duplicates", async (t) => {
  const rig = await Rig.start(t, ["1", STOP], ["2", STOP]);
  const { completions } = connect(rig).chat;
  for (const messages of [[user("a")], [user("a"), assistant("1"), user("b")], [user("c")]]) {
    await completions.create({ model: "helper", messages }, inThread);
  }
  assert.deepEqual(await rig.said("kept"), ["a", "b", "c"]);
  assert.deepEqual(rig.heard(), ["user: a", "assistant: 1", "user: b", "assistant: 2", "user: c"]);
});

test("an abort closes the provider's request, and a cancel is an error", async (t) => {
  const rig = await Rig.start(t, ["half", HANG], ["half", HANG]);
  const { completions } = connect(rig).chat;
  for await (const chunk of await completions.create({ ...hi, stream: true })) {
    if (chunk.choices[0].delta.content) break;
  }
  await until("the request to close", () => rig.open === 0);

  const refused = assert.rejects(completions.create(hi, inThread), { status: 409, code: "cancelled" });
  await until("the second request", () => rig.open === 1);
  await rig.call("/v1/threads/kept/cancel", {});
  await refused;
  assert.equal(rig.requests.length, 2);
});

test("a retry is unseen until text has been streamed, and then an error", async (t) => {
  const cut = gate();
  const rig = await Rig.start(t, ["lost"], ["whole", STOP], [503], ["fine", STOP], ["lost", cut]);
  const { completions } = connect(rig).chat;
  assert.equal((await completions.create(hi)).choices[0].message.content, "whole");
  assert.equal(await completions.stream(hi).finalContent(), "fine");
  await assert.rejects(
    completions
      .stream(hi)
      .on("content", (delta) => delta && cut.open())
      .finalContent(),
    /cut off/,
  );
});

test("with a key, the client's own retry goes on after a kill and runs nothing twice", async (t) => {
  const rig = await Rig.start(t, runs("echo once"), ["lost", HANG], ["whole", STOP]);
  const options = { headers: { "Idempotency-Key": "k" }, maxRetries: 10 };
  const { completions } = connect(rig).chat;
  const answer = completions.create(hi, options);
  await until("the second call", () => rig.requests.length === 2);
  await rig.restart();
  assert.equal((await answer).choices[0].message.content, "whole");
  assert.equal((await completions.create(hi, options)).id, (await answer).id);
  assert.equal(rig.requests.length, 3);
});

test("what cannot be honoured is an error in OpenAI's form", async (t) => {
  const rig = await Rig.start(t, [400]);
  const { completions } = connect(rig).chat;
  const tools = [{ type: "function" as const, function: { name: "mine" } }];
  await assert.rejects(completions.create({ ...hi, tools }), {
    status: 400,
    param: "tools",
    type: "invalid_request_error",
  });
  await assert.rejects(completions.create({ ...hi, n: 2 }), { status: 400, param: "n" });
  await assert.rejects(completions.create({ ...hi, model: "nobody" }), { status: 404, code: "model_not_found" });
  await assert.rejects(completions.create({ ...hi, messages: [assistant("x")] }), /last message must be the user's/);
  await assert.rejects(connect(rig, "wrong").chat.completions.create(hi), OpenAI.AuthenticationError);
  await assert.rejects(connect(rig, "wrong").models.list(), { status: 401, type: "authentication_error" });
  await assert.rejects(completions.create(hi), { status: 502, code: "engine:error" });
  assert.equal(rig.requests.length, 1);
});
