// The agent's own abilities. Each is a call to the node, which has a handler for it.

import { call, native, stream } from "./host";

export const axon: Fascicle.Axon = {
  request: (prompt, options) => call("axon.request", prompt, options ?? {}),
  stream: (prompt, options) => stream("axon.stream", prompt, options ?? {}),
  run: (script, args) => call("axon.run", script, args ?? {}),
};

export const $engine = (name?: string): Fascicle.Engine => ({
  request: (prompt, options) => call("engine.request", name, prompt, options ?? {}),
  stream: (prompt, options) => stream("engine.stream", name, prompt, options ?? {}),
});

async function file<Result>(operation: "read" | "write" | "list", path: string, text?: string): Promise<Result> {
  // For the model's code it would be a way around the policy.
  if (native.setup.role === "model")
    throw new Error(`workspace.${operation} is for the agent's own files: use process.run`);
  return native.file(operation, path, text?.toWellFormed() ?? null);
}

export const workspace: Fascicle.Workspace = {
  root: native.setup.root,
  read: (path) => file("read", path),
  write: (path, text) => file("write", path, text),
  list: (path = ".") => file("list", path),
};

export const mcp: Fascicle.Mcp = {
  call: (server, tool, args) => call("mcp.call", server, tool, args ?? {}),
};
