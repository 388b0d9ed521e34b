// The globals of a Fascicle capsule.

declare namespace Fascicle {
  type Stream = "stdout" | "stderr";
  /** A string matches a line that contains it. */
  type Pattern = string | RegExp;

  interface SpawnOptions {
    /** Relative to `process.cwd()`. */
    cwd?: string;
    /** Laid over `process.env`. */
    env?: Record<string, string>;
  }

  interface RunResult {
    ok: boolean;
    exitCode: number;
    stdout: string;
    stderr: string;
    /** Why it failed, when `ok` is false. */
    err?: string;
  }

  interface Process {
    /** Runs a line of `sh` to its end. It never throws: check `ok`. */
    run(command: string, options?: SpawnOptions & { input?: string }): Promise<RunResult>;
    /** Starts a line of `sh` that goes on after this command. */
    spawn(command: string, options?: SpawnOptions): LiveProcHandle;
    cwd(): string;
    chdir(path: string): void;
    env: Record<string, string | undefined>;
    platform: "linux";
    arch: string;
    pid: number;
    argv: string[];
    stdout: { write(text: string): boolean };
    stderr: { write(text: string): boolean };
    exit: never;
  }

  interface LiveProcHandle {
    procId: string;
    command: string;
    pid: number | undefined;
    cwd: string | undefined;
    status: "running" | "exited";
    exitCode: number | undefined;
    startedAt: number;
    endedAt: number | undefined;
    readonly exited: Promise<{ exitCode: number; ok: boolean; stdout: string }>;
    /** SIGTERM to it and all that it started, then SIGKILL. */
    kill(): void;
    stdin(data: string): void;
    stdout(streams?: Stream | Stream[]): string;
    /** The last lines of both streams. */
    tail(lines?: number): string;
    /** Every match in stdout. */
    extract(regex: RegExp): string[];
    /** Also sees earlier output. Throws if the process exits first, or the time runs out. */
    waitFor(pattern: Pattern, options?: { timeoutMs?: number }): Promise<{ line: string; stdout: string }>;
    /** Every line from the start until the exit. */
    watch(pattern?: Pattern): AsyncGenerator<string>;
    /** Lines from now on. Returns a function that unsubscribes. */
    on(pattern: Pattern, callback: (line: string) => void): () => void;
    query(query?: Query): Snapshot;
  }

  interface Query {
    search?: string;
    regex?: RegExp;
    /** Lines on either side of a match. */
    context?: number;
    /** Only this many of the last lines are searched. */
    lines?: number;
    include?: Stream[];
    /** By default `search` ignores case, and `regex` follows its own flags. */
    caseSensitive?: boolean;
  }

  type Match = { text: string; line: number; before: string[]; after: string[] };
  type Snapshot = { lines: string[]; matches: Match[]; totalLines: number; matchedLines: number; raw: string };

  /** `read`, `write` and `list` work in the agent's own files, and not in the model's commands. */
  interface Workspace {
    root: string;
    read(path: string): Promise<string>;
    write(path: string, text: string): Promise<void>;
    /** Names in order, with a `/` after each folder. */
    list(path?: string): Promise<string[]>;
  }

  interface Entry {
    id: string;
    time: { ms: number; seq: number };
    threadId: string;
    invocationId?: string;
    type: string;
    payload: { content?: string; [field: string]: unknown };
  }

  type Rule = boolean | "escalate" | { allow?: string[]; escalate?: string[]; deny?: string[] };

  interface Policy {
    proc?: Rule;
    network?: Rule;
    tools?: boolean | "escalate" | Record<string, Rule>;
    subagents?: Rule;
    council?: Rule;
  }

  interface RequestOptions {
    /** Narrows the agent's policy for this request. */
    policy?: Policy;
  }

  interface Axon {
    /** Runs the agent's loop on this thread, as a nested invocation. */
    request(prompt: string, options?: RequestOptions): Promise<{ text: string; entries: Entry[] }>;
    stream(prompt: string, options?: RequestOptions): AsyncGenerator<Entry>;
    /** Runs `scripts/NAME.ts` and returns its result. */
    run(script: string, args?: Record<string, unknown>): Promise<unknown>;
  }

  /** One model call, with no tools and no history. */
  interface Engine {
    request(prompt: string, options?: { system?: string }): Promise<{ text: string }>;
    stream(prompt: string, options?: { system?: string }): AsyncGenerator<string>;
  }

  /** An export of this shape is offered to the model as a tool of its own. */
  interface Tool<Parameters> {
    description?: string;
    /** JSON Schema, TypeBox or zod. */
    parameters: object;
    executionMode?: "parallel" | "sequential";
    /** Whether it may run again after a crash left its outcome unknown. */
    idempotent?: boolean;
    execute(parameters: Parameters, call: { update(progress: unknown): Promise<void> }): unknown;
  }

  /** What a file in `middleware/` is given. It rejects the request by throwing. */
  interface Request {
    pathway: string;
    threadId: string;
    invocationId: string;
    content: string;
    input: unknown;
  }

  type Part =
    { type: "text"; text: string } | { type: "image" | "file"; mimeType?: string; data?: string; url?: string };

  type Message =
    | { role: "user"; content: Part[] }
    | { role: "assistant"; text: string; calls?: unknown[] }
    | { role: "toolResult"; tool: string; content: Part[] }
    | { role?: undefined; custom: { name: string; data: unknown } };

  type ToolCall = { tool: string; callId: string; args: Record<string, unknown> };
  type ToolResult = { content: string; details?: unknown; isError?: boolean; terminate?: boolean };
  /** Returning nothing changes nothing. */
  type Hook<Given, Change> = (given: Given) => Change | undefined | Promise<Change | undefined>;

  /** The functions that `hooks.ts` may export. */
  interface Hooks {
    transformContext: Hook<Message[], Message[]>;
    convertToLlm: Hook<Message[], Message[]>;
    getApiKey: Hook<string, string>;
    beforeToolCall: Hook<ToolCall, { block?: boolean; reason?: string; args?: unknown }>;
    afterToolCall: Hook<ToolCall & { result: ToolResult }, Partial<ToolResult>>;
  }
}

declare const process: Fascicle.Process;
declare const axon: Fascicle.Axon;
declare const workspace: Fascicle.Workspace;
/** The agent's default engine, or the one under `[engines.NAME]`. */
declare function $engine(name?: string): Fascicle.Engine;
