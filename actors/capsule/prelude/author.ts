// The jobs that run the files of the agent's author.

import { call, type Export, native } from "./host";
import type { AuthorJob } from "./jobs";

type Callable = (...args: unknown[]) => unknown;

function isTool(value: unknown): value is Fascicle.Tool<unknown> {
  return typeof (value as Fascicle.Tool<unknown> | undefined)?.execute === "function";
}

export async function perform(job: AuthorJob, run: number): Promise<unknown> {
  if (job.kind === "parse") return native.declarations(job.source);
  // A module runs once under each name, and a script must run each time.
  const module = await import(job.kind === "script" ? `${job.source}?${run}` : job.source);
  if (job.kind === "describe") return manifest(job.source, module);
  if (job.kind === "script") return typeof module.default === "function" ? module.default(job.args) : null;
  const target = module[job.export];
  if (isTool(target)) return target.execute(job.args[0], { update: (progress) => call("tool.update", progress) });
  if (typeof target !== "function") throw new Error(`${job.source} does not export a function as "${job.export}"`);
  return (target as Callable)(...job.args);
}

function manifest(source: string, module: Record<string, unknown>) {
  const { description, exports: declared } = native.declarations(source);
  const exports = declared.filter(({ declaration }) => !/^(function|const) /.test(declaration));
  for (const [name, value] of Object.entries(module)) {
    const written = declared.find((found) => found.name === name && !exports.includes(found));
    if (isTool(value)) exports.push(tool(name, value, written?.jsdoc));
    if (typeof value !== "function") continue;
    const typed = written && written.declaration !== `const ${name}`;
    const declaration = typed ? written.declaration : `function ${name}(...args: unknown[]): unknown`;
    exports.push({ name, declaration, jsdoc: written?.jsdoc, callable: true });
  }
  return { description, exports };
}

function tool(name: string, value: Fascicle.Tool<unknown>, jsdoc?: string): Export {
  // A zod schema can give its JSON Schema. A TypeBox schema is one already.
  const schema = value.parameters as { toJSONSchema?(): object } | undefined;
  const parameters = schema?.toJSONSchema?.() ?? schema ?? { type: "object" };
  const description = value.description ?? jsdoc ?? "";
  const declaration = `function ${name}(parameters: object): unknown`;
  return { name, declaration, jsdoc: description, callable: true, tool: { ...value, description, parameters } };
}
