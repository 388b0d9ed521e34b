// Measures the node's processor time for each token of a stored answer, in plain SSE and in each protocol. It fails if a
// protocol costs more than twice as much:
//   FASCICLE_BINARY=$PWD/target/release/fascicle npx --prefix tests/interop tsx tests/interop/clients/cost.ts

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { Rig, STOP } from "./rig.ts";

const TOKENS = 50_000;
const ROUNDS = 3;
const ROUND_MS = 1000;
const NS_PER_TICK = 1e7;

const cleanups: (() => Promise<void>)[] = [];
const answer = [...Array(TOKENS).fill("word "), STOP];
const rig = await Rig.start({ after: (cleanup) => cleanups.push(cleanup) }, answer, answer);

function processorNs(): number {
  const fields = readFileSync(`/proc/${rig.pid}/stat`, "utf8").split(" ");
  return (Number(fields[13]) + Number(fields[14])) * NS_PER_TICK;
}

// A first request makes a run, with one entry for each token. Every later one replays it.
const headers = { ...rig.headers, "fascicle-thread": "openai", "idempotency-key": "cost" };
const messages = [{ id: "1", role: "user", content: "go" }];
const requests: [string, string, object?][] = [
  ["OpenAI", "/v1/chat/completions", { model: "helper", stream: true, messages }],
  ["AG-UI", "/v1/agents/helper/ag-ui", { threadId: "cost", runId: "1", messages }],
  ["AI SDK", "/v1/agents/helper/ai-sdk/cost/stream?ended=true"],
  ["plain SSE", "/v1/threads/cost/stream?follow=false"],
];

async function read(path: string, body?: object): Promise<number> {
  const response = await fetch(rig.url + path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) });
  const bytes = Buffer.from(await response.arrayBuffer());
  assert(response.ok && bytes.length > 30 * TOKENS, bytes.toString().slice(0, 500));
  return bytes.length;
}

try {
  for (const id of ["openai", "cost"]) await rig.call("/v1/threads", { id, agent: "helper", coalesceMs: 0 });
  const totals = [];
  for (const [protocol, path, body] of requests) {
    totals.push({ protocol, path, body, bytes: await read(path, body), ns: 0, tokens: 0 });
  }
  // In turns, so that a change in the machine's load falls on all alike.
  for (let round = 0; round < ROUNDS; round++) {
    for (const total of totals) {
      const before = processorNs();
      for (const end = Date.now() + ROUND_MS; Date.now() < end; total.tokens += TOKENS)
        await read(total.path, total.body);
      total.ns += processorNs() - before;
    }
  }
  const costs = totals.map(({ ns, tokens }) => ns / tokens);
  const results = totals.map(({ protocol, bytes }, index) => ({
    protocol,
    "ns per token": Math.round(costs[index]),
    "times plain SSE": Number((costs[index] / costs[costs.length - 1]).toFixed(2)),
    "bytes per token": Math.round(bytes / TOKENS),
  }));
  console.table(results);
  assert(
    results.every((result) => result["times plain SSE"] <= 2),
    "a protocol costs more than twice plain SSE",
  );
} finally {
  for (const cleanup of cleanups) await cleanup();
}
