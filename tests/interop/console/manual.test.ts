import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { Rig } from "../clients/rig.ts";

const ROOT = fileURLToPath(new URL("../../..", import.meta.url));

test("the manual's example is typed, and runs in a project outside the checkout", async (t) => {
  const rig = await Rig.start(t);
  const cwd = join(rig.data, "../app");
  const env = { ...process.env, FASCICLE_DATA: rig.data, NODE_TEST_CONTEXT: undefined };
  const run = (program: string, ...words: string[]) => execFileSync(program, words, { cwd, env, encoding: "utf8" });
  const [, example] = readFileSync(join(ROOT, "docs/typescript-client.md"), "utf8").split(/```ts\n|```\n\nA page/);
  const mistake = "// @ts-expect-error\nexport const wrong = () => node.request(thread, 1);\n";
  mkdirSync(cwd);
  writeFileSync(join(cwd, "package.json"), '{"type": "module"}');
  writeFileSync(join(cwd, "app.ts"), example + mistake);
  run("npm", "install", "--offline", "--no-audit", join(ROOT, "wire/typescript"));
  const types = ["--types", "node", "--typeRoots", join(ROOT, "tests/interop/node_modules/@types"), "--skipLibCheck"];
  run("tsc", "--noEmit", "--strict", "--allowJs", "--module", "nodenext", ...types, "app.ts");
  assert.match(run("tsx", "app.ts"), /not a model.*2\n$/s);
});
