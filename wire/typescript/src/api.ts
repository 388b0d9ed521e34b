// The bodies of the HTTP routes that the client calls.

import type { Attachment, BillingTotal, Entry, Json, Mode } from "./entries.ts";

export interface CreateThread {
  agent?: string;
  id?: string;
  name?: string;
  group?: string;
  context?: { [key: string]: Json };
  coalesceMs?: number;
  idleTimeoutS?: number;
}

export interface ThreadInfo {
  id: string;
  agent: string | null;
  name: string | null;
  group: string | null;
  coalesceMs: number;
  /** The `seq` of the last entry. */
  seq: number;
  createdMs: number;
  updatedMs: number;
  closed: boolean;
  /** In a list, only if it was asked for with `holds`. */
  held?: true;
}

export interface ThreadList {
  threads: ThreadInfo[];
  nextCursor: string | null;
  hasMore: boolean;
}

export interface Message {
  content: string;
  attachments?: Attachment[];
  mode?: Mode;
  pathway?: string;
  input?: Json;
  maxCostUsd?: number;
}

export interface Accepted {
  invocationId: string;
  seq: number;
}

export interface Page {
  entries: Entry[];
  nextCursor: number;
  hasMore: boolean;
}

/** An invocation that has ended well. */
export interface Result {
  /** Its last answer, or "" if it gave none. */
  text: string;
  /** What its pathway's handler returned. */
  result?: Json;
  billing: BillingTotal | null;
  /** Without deltas. */
  entries: Entry[];
}

export interface Escalation {
  escalationId: string;
  threadId: string;
  agent: string;
  invocationId: string;
  commandId: string;
  module: string;
  fn: string;
  args: Json[];
  rule: string;
  createdMs: number;
  expiresMs: number;
}

export interface CallOptions {
  /** Stops waiting. It does not cancel what the node has accepted. */
  signal?: AbortSignal;
  /** The `Idempotency-Key` of a write. By default each call makes its own. */
  key?: string;
  /** How long to keep trying while no node answers. */
  patienceMs?: number;
}

export interface FollowOptions extends Omit<CallOptions, "key"> {
  /** The last `seq` that you have. */
  after?: number;
  deltas?: boolean;
  /** Told whenever the connection is made or lost. */
  onConnection?: (connected: boolean) => void;
}
