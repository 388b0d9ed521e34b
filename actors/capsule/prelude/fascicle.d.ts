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

  interface ChildOptions extends RequestOptions {
    /** By default, this one. It may do no more than its parent may. */
    agent?: string;
  }

  interface Subagent {
    /** Runs an agent in a thread of its own, on an empty history, and returns its final text. */
    request(prompt: string, options?: ChildOptions): Promise<string>;
    /** Leaving the loop cancels the child. */
    stream(prompt: string, options?: ChildOptions): AsyncGenerator<Entry>;
  }

  type CouncilKind = "coordination" | "informational" | "complain";

  interface CouncilRoot {
    thread_id: number;
    kind: CouncilKind;
    title: string;
    author: string;
    author_kind: "member" | "person" | "runtime";
    created_at: number;
  }

  interface CouncilEntry extends CouncilRoot {
    entry_id: number;
    group_id: string;
    content: string;
    ping: string[];
    reply_required: boolean;
    reply_to?: number;
    source_ref?: unknown;
    replies?: {
      session_id: string;
      state: "pending" | "delivered" | "replied" | "unavailable" | "interrupted";
      entry_id?: number;
      reason?: string;
    }[];
  }

  interface Complaint {
    entry_id: number;
    thread_id: number;
    title: string;
    author: string;
    automatic: boolean;
    status: "open" | "closed";
    annotations: number;
    created_at: number;
    updated_at: number;
  }

  interface PublishOptions {
    kind: CouncilKind;
    /** Ignored with `thread_id` or `reply_to`. */
    title?: string;
    thread_id?: number;
    reply_to?: number;
    ping?: string[] | "all";
    reply_required?: boolean;
    reply_within_s?: number;
    idempotency_key?: string;
    group_id?: string;
  }

  interface SpawnOptions extends ChildOptions {
    title?: string;
    /** The model turns that the member has for its whole life. The default is 50. */
    iteration_budget?: number;
    reply_within_s?: number;
  }

  interface PageOptions {
    group_id?: string;
    after?: number;
    /** From 1 to 50. */
    limit?: number;
  }

  interface Page<Item> {
    entries: Item[];
    after: number;
    has_more: boolean;
  }

  /** `doc("council")` has the protocol. */
  interface Council {
    publish(content: string, options: PublishOptions): Promise<CouncilEntry>;
    publish_spawn(task: string, options?: SpawnOptions): Promise<CouncilEntry & { session_id: string }>;
    get(entryId: number, options?: { group_id?: string }): Promise<CouncilEntry>;
    members(options?: {
      group_id?: string;
      idle?: boolean;
    }): Promise<{ session_id: string; title: string; state: "running" | "queued" | "held" | "idle" }[]>;
    read(options?: PageOptions & { thread_id?: number }): Promise<Page<CouncilEntry>>;
    threads(options?: PageOptions): Promise<Page<CouncilRoot>>;
    complaints(options?: PageOptions & { status?: Complaint["status"] }): Promise<Page<Complaint>>;
    annotate(entryId: number, options: { content?: string; status?: Complaint["status"] }): Promise<CouncilEntry>;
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

  interface Mcp {
    /** Calls a tool of the server under `[mcp.SERVER]`. A result that is an error is thrown. */
    call<Structured = unknown>(
      server: string,
      tool: string,
      args?: Record<string, unknown>,
    ): Promise<{ content: string; structured?: Structured; images?: { mimeType: string; data: string }[] }>;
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
declare const mcp: Fascicle.Mcp;
declare const subagent: Fascicle.Subagent;
declare const council: Fascicle.Council;
/** A page of the log of a thread in this one's group, without deltas. */
declare function read_session(
  sessionId: string,
  options?: Fascicle.PageOptions,
): Promise<Fascicle.Page<Fascicle.Entry> & { session_id: string; agent: string | null }>;
declare function doc(topic: "council" | "subagent"): Promise<string>;
