import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { until } from "../clients/rig.ts";

const SERVE = 'echo "pid $$"; exec "$FASCICLE_BINARY" serve --data . --listen 127.0.0.1:0 2>&1';

for (const [output, program, ...words] of [
  ["a terminal", "script", "-qc", SERVE, "/dev/null"],
  ["a pipe", "sh", "-c", SERVE],
]) {
  test(`serve prints its token only to a terminal: ${output}`, async (t) => {
    const cwd = mkdtempSync(join(tmpdir(), "fascicle-"));
    const child = spawn(program, words, { cwd, env: { ...process.env, SHELL: "/bin/sh" } });
    const exited = once(child, "exit");
    let text = "";
    child.stdout.on("data", (piece) => {
      text += piece;
    });
    const [, pid] = await until("the node's pid", () => /pid (\d+)\s/.exec(text));
    t.after(async () => {
      process.kill(Number(pid), "SIGKILL");
      await exited;
      rmSync(cwd, { recursive: true });
    });
    await until("the greeting", () => text.includes("ask demo hello"));
    const { http, token } = JSON.parse(readFileSync(join(cwd, "client.json"), "utf8"));
    assert(program === "script" ? text.includes(`${http}/#token=${token}`) : !text.includes(token), text);
  });
}
