// Subagents and Council. The node knows which thread calls, so nothing here says who speaks.

import { call, stream } from "./host";

export const subagent: Fascicle.Subagent = {
  request: (prompt, options) => call("subagent.request", prompt, options ?? {}),
  stream: (prompt, options) => stream("subagent.stream", prompt, options ?? {}),
};

export const council: Fascicle.Council = {
  publish: (content, options) => call("council.publish", content, options ?? {}),
  publish_spawn: (content, options) => call("council.publish_spawn", content, options ?? {}),
  get: (entryId, options) => call("council.get", entryId, options ?? {}),
  members: (options) => call("council.members", options ?? {}),
  read: (options) => call("council.read", options ?? {}),
  threads: (options) => call("council.threads", options ?? {}),
  complaints: (options) => call("council.complaints", options ?? {}),
  annotate: (entryId, options) => call("council.annotate", entryId, options),
};

export const read_session = (sessionId: string, options?: Fascicle.PageOptions) =>
  call("council.read_session", sessionId, options ?? {});

export const doc = (topic: string) => call("doc", topic);
