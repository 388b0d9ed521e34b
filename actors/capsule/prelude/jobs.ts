// The event loop's JavaScript half: jobs, timers, `console`, and the list of globals.

import { call, calls, context, enter, flush, native, print, type Run, release, runs, send } from "./host";

type Command = { kind: "command"; code: string; modules: Record<string, string[]> };
export type AuthorJob =
  | { kind: "call"; source: string; export: string; args: unknown[] }
  | { kind: "script"; source: string; args: unknown }
  | { kind: "describe"; source: string }
  | { kind: "parse"; source: string };

/** The globals that each prelude file exports. A file is compiled when one of them is first read. */
const GLOBALS = {
  agent: ["axon", "$engine", "workspace", "mcp"],
  fetch: ["fetch", "Headers", "Response", "AbortController", "AbortSignal"],
  process: ["process"],
  team: ["subagent", "council", "read_session", "doc"],
  web: ["URL", "URLSearchParams", "TextEncoder", "TextDecoder", "crypto", "structuredClone"],
};

const scope = globalThis as Record<string, unknown>;
const { parse } = JSON;
const now = () => performance.now();

for (const [file, names] of Object.entries(GLOBALS)) {
  for (const name of names) {
    const set = (value: unknown) => void Object.defineProperty(scope, name, { value, writable: true });
    const get = () => {
      set(native.prelude(file)[name]);
      return scope[name];
    };
    Object.defineProperty(scope, name, { get, set, configurable: true });
  }
}

function format(values: unknown[]): string {
  const plain = values.every((value) => typeof value === "string" || typeof value === "number");
  if (plain && (values.length < 2 || !`${values[0]}`.includes("%"))) return values.join(" ");
  return native.prelude<typeof import("./inspect")>("inspect").format(values);
}

const log = (...values: unknown[]) => print("stdout", `${format(values)}\n`);
const warn = (...values: unknown[]) => print("stderr", `${format(values)}\n`);

const timers = new Map<number, { at: number; everyMs?: number; run?: Run; fire(): void }>();
let lastTimer = 0;

const timer =
  (repeats: boolean) =>
  (callback: (...args: unknown[]) => void, ms = 0, ...args: unknown[]) => {
    const delay = Math.max(Number(ms) || 0, Number(repeats));
    const everyMs = repeats ? delay : undefined;
    timers.set(++lastTimer, { at: now() + delay, everyMs, run: context.run, fire: () => callback(...args) });
    return lastTimer;
  };
const clear = (id: number) => void timers.delete(id);

Object.assign(scope, {
  console: { log, info: log, debug: log, dir: log, table: log, warn, error: warn, trace: warn },
  setTimeout: timer(false),
  setInterval: timer(true),
  clearTimeout: clear,
  clearInterval: clear,
  require() {
    throw new Error("require does not exist here: use `import` for npm packages, and `process.run` for files");
  },
});

function describe(error: unknown): string {
  flush();
  // With no memory left for an error, the engine throws null.
  if (error === null) native.outOfMemory("");
  if (!(error instanceof Error)) return `Uncaught ${format([error])}`;
  const place = native.locate(`${error.stack}`);
  if (error.message === "out of memory") native.outOfMemory(place);
  return `${error.name}: ${error.message}${place}`;
}

function fail(run: Run, error: string): void {
  if (!runs.delete(run.id)) return;
  for (const [id, { run: owner }] of timers) if (owner === run) timers.delete(id);
  for (const [id, pending] of calls) if (pending.run === run && !pending.outlivesRun) calls.delete(id);
  send({ failed: { run: run.id, error } });
}

let installed: Record<string, unknown> = {};

async function command(run: Run, { code, modules }: Command): Promise<unknown> {
  for (const name in installed) if (scope[name] === installed[name]) scope[name] = undefined;
  installed = {};
  for (const [name, functions] of Object.entries(modules)) {
    const bound = functions.map((fn) => [fn, (...args: unknown[]) => call("tool.call", name, fn, args)]);
    scope[name] = installed[name] = Object.fromEntries(bound);
  }
  const { completion, hasValue } = native.evaluate(run.id, code);
  const last = (await completion).value;
  const value = hasValue ? await last : undefined;
  return value === undefined ? null : format([value]);
}

function start({ run: id, cwd, job }: { run: number; cwd: string; job: Command | AuthorJob }): void {
  const run: Run = { id, cwd, open: 0 };
  runs.set(id, run);
  enter(run);
  print("stdout", context.unheard);
  context.unheard = "";
  const work =
    job.kind === "command" ? command(run, job) : native.prelude<typeof import("./author")>("author").perform(job, id);
  work.then(
    (value) => {
      run.result = { value: value ?? null };
    },
    (error) => fail(run, describe(error)),
  );
}

export function receive(line: string): void {
  const message = parse(line);
  const aborted = runs.get(message.abort);
  if (aborted) fail(aborted, "");
  if (message.run) start(message.run);
  const answer = message.item ?? message.return ?? message.throw;
  const pending = calls.get(answer?.call);
  if (!pending) return;
  enter(pending.run);
  if (!message.item || pending.outlivesRun) release(pending);
  if (!message.item) calls.delete(answer.call);
  if (message.item) pending.item?.(answer.value as never);
  else if (message.return) pending.resolve(answer.value as never);
  else pending.reject(answer.message);
}

function nextTimer() {
  let first: ReturnType<typeof timers.entries> extends Iterable<infer Entry> ? Entry | undefined : never;
  for (const entry of timers) if (!first || entry[1].at < first[1].at) first = entry;
  return first;
}

/** Fires the timer that is due first. */
export function tick(): void {
  const [id, due] = nextTimer() ?? [];
  if (!id || !due) return;
  if (due.everyMs) due.at = now() + due.everyMs;
  else timers.delete(id);
  enter(due.run);
  due.fire();
}

/** An error that nothing caught ends the run that it happened in. */
export function crashed(error: unknown): void {
  if (context.run) fail(context.run, describe(error));
  else print("stderr", `${describe(error)}\n`);
}

const unhandled = new Map<unknown, unknown>();
native.onRejection = (promise, reason, handled) =>
  void (handled ? unhandled.delete(promise) : unhandled.set(promise, reason));

/** Called when no code is left to run. Ends the runs that are done, and returns the time until the next timer. */
export function settle(): number | undefined {
  enter(context.run);
  for (const reason of unhandled.values()) print("stderr", `Unhandled rejection: ${describe(reason)}\n`);
  unhandled.clear();
  for (const run of runs.values()) {
    if (!run.result || run.open > 0) continue;
    try {
      send({ done: { run: run.id, value: typeof run.result.value === "function" ? null : run.result.value } });
      runs.delete(run.id);
    } catch (error) {
      fail(run, `the result cannot be turned into JSON: ${describe(error)}`);
    }
  }
  flush();
  const due = nextTimer();
  return due && Math.max(0, due[1].at - now());
}
