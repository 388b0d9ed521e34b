/** Reads and changes files. Paths are relative to the workspace. */

type Edit = { path: string; before: string; after: string };

const text = { type: "string" };

export const read: Fascicle.Tool<{ path: string }> = {
  description: "Returns a text file. Its path is relative to the workspace.",
  parameters: { type: "object", properties: { path: text }, required: ["path"] },
  idempotent: true,
  execute: ({ path }) => workspace.read(path),
};

export const edit: Fascicle.Tool<Edit> = {
  description: "Replaces the one place in a file that holds `before` with `after`.",
  parameters: {
    type: "object",
    properties: { path: text, before: { ...text, minLength: 1 }, after: text },
    required: ["path", "before", "after"],
  },
  executionMode: "sequential",
  async execute({ path, before, after }) {
    const parts = (await workspace.read(path)).split(before);
    if (parts.length !== 2) throw new Error(`${path} holds that text ${parts.length - 1} times, and must hold it once`);
    await workspace.write(path, parts.join(after));
    return `Changed ${path}.`;
  },
};
