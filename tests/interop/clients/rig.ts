// A real node whose agent `helper` talks to a scripted provider, all on loopback.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import type { Entry, EntryType } from "../../../wire/typescript/src/entries.ts";

const PATIENCE_MS = 90_000;

/** One step of a provider's answer: text, another delta, a wait, the end, or a refusal with that status. */
export type Step = string | { delta: object } | Promise<unknown> | { finish: string } | number;

export const STOP = { finish: "stop" };
export const HANG = new Promise(() => {});
export const thinks = (text: string) => ({ delta: { reasoning_content: text } });

export const runs = (code: string, name = "shell") => calls(name, { code });

export function calls(name: string, args: object): Step[] {
  const call = { index: 0, id: randomUUID(), function: { name, arguments: JSON.stringify(args) } };
  return [{ delta: { tool_calls: [call] } }, { finish: "tool_calls" }];
}

/** A wait that the test ends. */
export function gate(): Promise<void> & { open: () => void } {
  let open = () => {};
  const opened = new Promise<void>((resolve) => {
    open = resolve;
  });
  return Object.assign(opened, { open });
}

export async function until<T>(what: string, probe: () => T | Promise<T>): Promise<NonNullable<T>> {
  for (const deadline = Date.now() + PATIENCE_MS; Date.now() < deadline; await setTimeout(10)) {
    const value = await probe();
    if (value) return value;
  }
  assert.fail(`waited too long for ${what}`);
}

interface ModelRequest {
  messages: { role: string; content: unknown }[];
  [setting: string]: unknown;
}

export class Rig {
  url = "";
  token = "";
  pid?: number;
  readonly requests: ModelRequest[] = [];
  /** The provider's answers that are neither finished nor closed by the node. */
  open = 0;
  readonly #replies: Step[][];
  readonly #root = mkdtempSync(join(tmpdir(), "fascicle-"));
  #kill = async () => {};

  private constructor(replies: Step[][]) {
    this.#replies = replies;
  }

  /** The provider gives these replies in turn, and then always "ok". */
  static async start(t: { after(cleanup: () => Promise<void>): void }, ...replies: Step[][]): Promise<Rig> {
    const rig = new Rig(replies);
    const provider = createServer((request, response) => rig.#answer(request, response)).listen(0, "127.0.0.1");
    t.after(async () => {
      await rig.#kill();
      provider.close().closeAllConnections();
      rmSync(rig.#root, { recursive: true, force: true });
    });
    await once(provider, "listening");
    const engine = `provider = "openai"\nmodel = "m"\nbase_url = "http://127.0.0.1:${(provider.address() as AddressInfo).port}/v1"`;
    mkdirSync(join(rig.#root, "agent"));
    writeFileSync(join(rig.#root, "agent/agent.toml"), `name = "helper"\n[engine]\n${engine}\n[policy]\nproc = true\n`);
    await rig.restart();
    return rig;
  }

  get data() {
    return join(this.#root, "data");
  }

  get headers() {
    return { authorization: `Bearer ${this.token}` };
  }

  /** Kills the node if it runs, and starts it on the same folder and port. */
  async restart() {
    await this.#kill();
    const binary = process.env.FASCICLE_BINARY ?? assert.fail("run this through tests/interop/run");
    const access = join(this.#root, "data/client.json");
    rmSync(access, { force: true });
    const flags = ["--data", "data", "--agent", "agent", "--listen", "127.0.0.1:0"];
    const node = spawn(binary, ["serve", ...flags], { cwd: this.#root, stdio: "ignore" });
    this.pid = node.pid;
    const exited = once(node, "exit");
    this.#kill = async () => {
      node.kill("SIGKILL");
      await exited;
    };
    await until("the node to start", () => existsSync(access));
    ({ http: this.url, token: this.token } = JSON.parse(readFileSync(access, "utf8")));
  }

  /** Deploys `helper` anew, with these lines after its `[engine]` table in place of its policy. */
  async deploy(lines: string) {
    const [engine] = readFileSync(join(this.#root, "agent/agent.toml"), "utf8").split("[policy]");
    writeFileSync(join(this.#root, "agent/agent.toml"), engine + lines);
    await this.call("/v1/agents", { files: { "agent.toml": btoa(engine + lines) } });
  }

  async call<T>(path: string, body?: object): Promise<T> {
    const request = { method: body ? "POST" : "GET", headers: this.headers, body: JSON.stringify(body) };
    const response = await fetch(this.url + path, request);
    assert(response.ok, `${path}: ${await response.clone().text()}`);
    return (await response.json()) as T;
  }

  async entries<T extends EntryType>(thread: string, type: T): Promise<Entry<T>[]> {
    const { entries } = await this.call<{ entries: Entry<T>[] }>(`/v1/threads/${thread}/entries?limit=1000`);
    return entries.filter((entry) => entry.type === type);
  }

  /** The user messages in the thread's log. */
  async said(thread: string): Promise<string[]> {
    return (await this.entries(thread, "user:message")).map((entry) => entry.payload.content);
  }

  /** What the model was last sent, without the system prompt. */
  heard(): string[] {
    const messages = this.requests.at(-1)?.messages.filter((message) => message.role !== "system") ?? [];
    return messages.map(
      ({ role, content }) => `${role}: ${typeof content === "string" ? content.trim() : JSON.stringify(content)}`,
    );
  }

  async #answer(request: IncomingMessage, response: ServerResponse) {
    this.requests.push((await json(request)) as ModelRequest);
    this.open++;
    response.on("close", () => this.open--);
    response.setHeader("content-type", "text/event-stream");
    const send = (chunk: object) => response.write(`data: ${JSON.stringify(chunk)}\n\n`);
    for (const step of this.#replies.shift() ?? ["ok", STOP]) {
      if (typeof step === "number") response.writeHead(step).write('{"error":{"message":"scripted refusal"}}');
      else if (typeof step === "string") send({ choices: [{ index: 0, delta: { content: step } }] });
      else if (step instanceof Promise) await step;
      else if ("delta" in step) send({ choices: [{ index: 0, delta: step.delta }] });
      else {
        const usage = { prompt_tokens: 100, completion_tokens: 10, total_tokens: 110 };
        send({ choices: [{ index: 0, delta: {}, finish_reason: step.finish }], usage });
        response.write("data: [DONE]\n\n");
      }
    }
    response.end();
  }
}
