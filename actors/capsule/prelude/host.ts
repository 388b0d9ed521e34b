// Calls to the node, and the runs that they belong to.

type Started = { completion: Promise<{ value: unknown }>; hasValue: boolean };
export type Export = { name: string; declaration: string; jsdoc?: string; callable?: boolean; tool?: unknown };

/** Defined in `src/worker/natives.rs`. This file and `jobs.ts` load before `setup` and the connection are there. */
interface Native {
  setup: { role: "model" | "author"; root: string; env: Record<string, string>; pid: number };
  arch: string;
  prelude<Exports = Record<string, unknown>>(file: string): Exports;
  send(line: string): void;
  enter(run: number): void;
  outOfMemory(place: string): never;
  evaluate(run: number, code: string): Started;
  locate(stack: string): string;
  declarations(source: string): { description?: string; exports: Export[] };
  random(length: number): number[];
  url(input: string, base: string | null, part: string | null, value: string | null): string[] | undefined;
  encode(text: string): Uint8Array;
  decodeHex(hex: string): string;
  file<Result>(operation: "read" | "write" | "list", path: string, text: string | null): Result;
  onRejection(promise: unknown, reason: unknown, handled: boolean): void;
}

export const native = (globalThis as unknown as { native: Native }).native;

/** `open` counts the calls that the run waits for before it ends. */
export type Run = { id: number; cwd: string; open: number; result?: { value: unknown } };

type Pending = {
  run: Run;
  holdsRun: boolean;
  outlivesRun: boolean;
  item?: (value: never) => void;
  resolve(value: never): void;
  reject(message: string): void;
};

export const runs = new Map<number, Run>();
export const calls = new Map<number, Pending>();

/** All the code that an event sets off counts as part of that event's run. */
export const context: { run?: Run; cwd: string; unheard: string } = { cwd: "/", unheard: "" };

/** An event whose own run has ended, such as output from an earlier command's process, joins the newest run. */
export function enter(run?: Run): void {
  context.run = run && runs.has(run.id) ? run : [...runs.values()].pop();
  context.cwd = context.run?.cwd ?? context.cwd;
  native.enter(context.run?.id ?? 0);
}

const { stringify } = JSON;

export function send(message: object): void {
  flush();
  native.send(stringify(message, (_, value) => (typeof value === "bigint" ? `${value}` : value)));
}

/** A burst of output becomes few entries. What follows a silence leaves at once. */
const BURST_MS = 10;
const PIECE = 65536;
let held = { run: 0, stream: "", text: "" };
let flushedAt = -BURST_MS;

export function flush(): void {
  const { text } = held;
  held.text = "";
  for (let at = 0, end = 0; at < text.length; at = end) {
    end = at + PIECE + Number((text.codePointAt(at + PIECE - 1) ?? 0) > 0xffff);
    native.send(stringify({ print: { ...held, text: text.slice(at, end) } }));
    flushedAt = performance.now();
  }
}

/** What is printed between commands is kept, within a bound, for the next one. */
export function print(stream: "stdout" | "stderr", text: string): void {
  if (!context.run) {
    context.unheard = (context.unheard + text).slice(-PIECE);
    return;
  }
  if (held.run !== context.run.id || held.stream !== stream) flush();
  held = { run: context.run.id, stream, text: held.text + text };
  if (held.text.length >= PIECE || performance.now() - flushedAt >= BURST_MS) flush();
}

export function release(pending: Pending): void {
  if (pending.holdsRun) pending.run.open--;
  pending.holdsRun = false;
}

let lastCall = 0;

/** With `outlivesRun`, the run waits only for the first item, and later ones still arrive. */
export function open<Result>(method: string, args: unknown[], item?: (value: never) => void, outlivesRun = false) {
  const id = ++lastCall;
  // Made here, so that its stack shows the line that called.
  const error = new Error();
  const result = new Promise<Result>((resolve, fail) => {
    const { run } = context;
    if (!run) throw new Error(`${method} needs a running command`);
    send({ call: { run: run.id, call: id, method, args } });
    const reject = (message: string) => fail(Object.assign(error, { message }));
    calls.set(id, { run, holdsRun: true, outlivesRun, item, resolve, reject });
    run.open++;
  });
  const cancel = () => {
    const pending = calls.get(id);
    if (!pending) return;
    release(pending);
    calls.delete(id);
    send({ cancel: id });
  };
  return { result, cancel };
}

/** Asks the node for one result. */
export function call<Result = unknown>(method: string, ...args: unknown[]): Promise<Result> {
  return open<Result>(method, args).result;
}

/** Turns pushed items into a loop. `start` returns the promise of their end, and a way to stop them. */
export async function* iterate<Item>(
  start: (push: (item: Item) => void) => { result: Promise<unknown>; cancel(): void },
): AsyncGenerator<Item> {
  let items: Item[] = [];
  let ended = false;
  let wake = () => {};
  const { result, cancel } = start((item) => {
    items.push(item);
    wake();
  });
  const end = () => {
    ended = true;
    wake();
  };
  result.then(end, end);
  try {
    while (items.length > 0 || !ended) {
      const batch = items;
      items = [];
      if (batch.length > 0) yield* batch;
      else
        await new Promise<void>((resolve) => {
          wake = resolve;
        });
    }
    await result;
  } finally {
    cancel();
  }
}

/** Asks the node for a series of items, once the loop over them starts. Leaving the loop cancels the call. */
export function stream<Item = unknown>(method: string, ...args: unknown[]): AsyncGenerator<Item> {
  return iterate<Item>((push) => open(method, args, push));
}
