// The `process` global. A handle's output is buffered here, so that its methods are synchronous and take real RegExps.

import { call, context, iterate, native, open, print } from "./host";

type Stream = Fascicle.Stream;
type Pattern = Fascicle.Pattern;
type Chunk = { stream: Stream; text: string };
type Event = Chunk | { pid: number };

/** Past this, a handle forgets its oldest output. */
const MAX_BUFFERED = 4 << 20;
const MAX_LINE = 1 << 20;
const BOTH: Stream[] = ["stdout", "stderr"];

// `search` ignores the position that a global RegExp remembers between uses.
const fits = (line: string, pattern: Pattern = "") =>
  typeof pattern === "string" ? line.includes(pattern) : line.search(pattern) >= 0;
const bare = (line: string) => (line.endsWith("\r") ? line.slice(0, -1) : line);

/** Whole lines from each stream, in the order in which they were completed. */
class Lines {
  partial = { stdout: "", stderr: "" };

  push({ stream, text }: Chunk): string[] {
    const lines = text.split("\n");
    lines[0] = this.partial[stream] + lines[0];
    this.partial[stream] = (lines.at(-1) as string).length > MAX_LINE ? "" : (lines.pop() as string);
    return lines.map(bare);
  }

  rest(): string[] {
    return BOTH.map((stream) => this.partial[stream]).filter(Boolean);
  }
}

class LiveProcHandle implements Fascicle.LiveProcHandle {
  procId = `proc_${native
    .random(6)
    .map((byte) => byte.toString(16).padStart(2, "0"))
    .join("")}`;
  command: string;
  pid: number | undefined;
  cwd: string;
  status: "running" | "exited" = "running";
  exitCode: number | undefined;
  startedAt = Date.now();
  endedAt: number | undefined;
  #exited: Fascicle.LiveProcHandle["exited"];
  #chunks: Chunk[] = [];
  #buffered = 0;
  #cut = false;
  #splitter = new Lines();
  #listeners = new Set<(line: string) => void>();
  #waiters = new Set<(line: string) => void>();

  constructor(command: string, options: Fascicle.SpawnOptions) {
    this.command = command;
    const request = resolve(options);
    this.cwd = request.cwd;
    const hear = (event: Event) => ("pid" in event ? Object.assign(this, event) : this.#append(event));
    this.#exited = open<{ exitCode: number; err?: string }>(
      "process.spawn",
      [this.procId, command, request],
      hear,
      true,
    )
      .result.catch((error) => ({ exitCode: 126, err: error.message }))
      .then(({ exitCode, err }) => {
        for (const line of this.#splitter.rest()) this.#emit(line, this.#listeners);
        if (err) this.#append({ stream: "stderr", text: `${this.#splitter.partial.stderr && "\n"}${err}\n` });
        Object.assign(this, { status: "exited", exitCode, endedAt: Date.now() });
        return { exitCode, ok: exitCode === 0, stdout: this.stdout() };
      });
  }

  get exited() {
    return this.#exited;
  }

  #append(chunk: Chunk): void {
    this.#chunks.push(chunk);
    // Each chunk also costs its bookkeeping.
    this.#buffered += chunk.text.length + 32;
    if (this.#buffered > MAX_BUFFERED) {
      let count = 0;
      while (this.#buffered > MAX_BUFFERED * 0.9) this.#buffered -= this.#chunks[count++].text.length + 32;
      this.#chunks.splice(0, count);
      this.#cut = true;
    }
    for (const line of this.#splitter.push(chunk)) this.#emit(line, [...this.#waiters, ...this.#listeners]);
    // A prompt has no newline after it.
    for (const line of this.#splitter.rest()) this.#emit(line, this.#waiters);
  }

  #emit(line: string, listeners: Iterable<(line: string) => void>): void {
    for (const listener of listeners) {
      try {
        listener(line);
      } catch (error) {
        Promise.reject(error);
      }
    }
  }

  #select(streams: Stream | Stream[]): Chunk[] {
    const mark: Chunk[] = this.#cut ? [{ stream: "stdout", text: "[earlier output cut]\n" }] : [];
    return [...mark, ...this.#chunks.filter(({ stream }) => streams.includes(stream))];
  }

  #lines(streams = BOTH, unfinished = true): string[] {
    const splitter = new Lines();
    const lines = this.#select(streams).flatMap((chunk) => splitter.push(chunk));
    return unfinished ? lines.concat(splitter.rest()) : lines;
  }

  kill(): void {
    if (this.status === "running") call("process.kill", this.procId);
  }

  stdin(data: string): void {
    if (this.status === "running") call("process.stdin", this.procId, `${data}`);
  }

  stdout(streams: Stream | Stream[] = "stdout"): string {
    return this.#select(streams)
      .map(({ text }) => text)
      .join("");
  }

  tail(lines = 10): string {
    return lines > 0 ? this.#lines().slice(-lines).join("\n") : "";
  }

  extract(regex: RegExp): string[] {
    return this.stdout().match(new RegExp(regex, `${regex.flags.replace("g", "")}g`)) ?? [];
  }

  waitFor(pattern: Pattern, { timeoutMs }: { timeoutMs?: number } = {}): Promise<{ line: string; stdout: string }> {
    // Made here, so that its stack shows the line that waits.
    const error = new Error();
    return new Promise((resolve, reject) => {
      const seen = this.#lines().find((line) => fits(line, pattern));
      if (seen !== undefined) return resolve({ line: seen, stdout: this.stdout() });
      const stop = () => {
        clearTimeout(timer);
        return this.#waiters.delete(waiter);
      };
      const waiter = (line: string) => fits(line, pattern) && stop() && resolve({ line, stdout: this.stdout() });
      const fail = (why: string) => {
        error.message = `"${this.command}" ${why} before it printed ${pattern}. Its last lines:\n${this.tail(5)}`;
        if (stop()) reject(error);
      };
      const timer = timeoutMs === undefined ? undefined : setTimeout(() => fail(`ran for ${timeoutMs} ms`), timeoutMs);
      this.#waiters.add(waiter);
      this.#exited.then(({ exitCode }) => fail(`exited with code ${exitCode}`));
    });
  }

  watch(pattern?: Pattern): AsyncGenerator<string> {
    return iterate<string>((push) => {
      for (const line of this.#lines(BOTH, this.status === "exited")) if (fits(line, pattern)) push(line);
      return { result: this.#exited, cancel: this.on(pattern ?? "", push) };
    });
  }

  on(pattern: Pattern, callback: (line: string) => void): () => void {
    const listener = (line: string) => fits(line, pattern) && callback(line);
    this.#listeners.add(listener);
    return () => void this.#listeners.delete(listener);
  }

  query(query: Fascicle.Query = {}): Fascicle.Snapshot {
    const { search, regex, context: around = 0, include = BOTH, caseSensitive } = query;
    if (search !== undefined && regex) throw new TypeError("query takes `search` or `regex`, not both");
    const lines = this.#lines(include);
    const fold = (text: string) => (caseSensitive ? text : text.toLowerCase());
    const pattern = regex && caseSensitive === false ? new RegExp(regex, `${regex.flags.replace("i", "")}i`) : regex;
    const matches: Fascicle.Match[] = [];
    for (let index = Math.max(0, lines.length - (query.lines ?? lines.length)); index < lines.length; index++) {
      const text = lines[index];
      if (!(pattern ? fits(text, pattern) : fits(fold(text), fold(search ?? "")))) continue;
      const [before, after] = [
        lines.slice(Math.max(0, index - around), index),
        lines.slice(index + 1, index + 1 + around),
      ];
      matches.push({ text, line: index + 1, before, after });
    }
    return { lines, matches, totalLines: lines.length, matchedLines: matches.length, raw: this.stdout(include) };
  }
}

function absolute(path: string): string {
  const parts: string[] = [];
  for (const part of (path.startsWith("/") ? path : `${context.cwd}/${path}`).split("/")) {
    if (part === "..") parts.pop();
    else if (part && part !== ".") parts.push(part);
  }
  return `/${parts.join("/")}`;
}

function resolve(options: Fascicle.SpawnOptions) {
  const defined = Object.entries({ ...process.env, ...options.env }).filter(([, value]) => value !== undefined);
  return {
    cwd: absolute(options.cwd ?? "."),
    env: Object.fromEntries(defined.map(([key, value]) => [key, `${value}`])),
  };
}

const writer = (stream: Stream) => ({
  write(text: string) {
    print(stream, `${text}`);
    return true;
  },
});

export const process: Fascicle.Process = {
  env: { ...native.setup.env },
  platform: "linux",
  arch: native.arch,
  pid: native.setup.pid,
  argv: ["fascicle"],
  stdout: writer("stdout"),
  stderr: writer("stderr"),
  cwd: () => context.cwd,
  chdir(path) {
    context.cwd = absolute(path);
    if (context.run) context.run.cwd = context.cwd;
    call("process.chdir", context.cwd);
  },
  async run(command, options) {
    try {
      return await call("process.run", command, { ...resolve(options ?? {}), input: options?.input });
    } catch (error) {
      return { ok: false, exitCode: 126, stdout: "", stderr: "", err: (error as Error).message };
    }
  },
  spawn: (command, options) => new LiveProcHandle(command, options ?? {}),
  exit: (() => {
    throw new Error("process.exit is blocked: the capsule manages its own life. Throw an error to stop.");
  }) as never,
};
