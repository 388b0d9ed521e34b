// With SCREENSHOTS=DIR, a picture of each page is saved there.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { after, type TestContext, test } from "node:test";
import { chromium, type Page } from "playwright-core";
import { gate, HANG, Rig, runs, STOP, thinks } from "../clients/rig.ts";

const MARKUP = "<img src=x onerror=alert(1)><b>bold</b>";
const POLICY = `price = { in = 3.0, out = 15.0 }
[policy]
proc = { allow = ["printf *"], escalate = ["echo *", "git push *"] }
subagents = true
council = true
`;

const browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
after(() => browser.close());

/** Opens the link that `fascicle console` prints. An uncaught error or a breach of the policy fails the test. */
async function signIn(t: TestContext, rig: Rig, token = rig.token) {
  const page = await browser.newPage({ viewport: { width: 1280, height: 820 } });
  page.setDefaultTimeout(90_000);
  const faults: string[] = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
  t.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  const command = ["console", "--data", rig.data, `--token=${token}`];
  await page.goto(execFileSync(process.env.FASCICLE_BINARY ?? "", command, { encoding: "utf8" }).trim());
  await page.getByRole("navigation").waitFor();
  assert(!page.url().includes(token));
  return page;
}

const sees = (page: Page, text: string | RegExp) => page.getByRole("main").getByText(text).first().waitFor();
const press = (page: Page, name: string) => page.getByRole("button", { name, exact: true }).click();
const visit = (page: Page, name: string) => page.getByRole("link", { name }).first().click();

async function say(page: Page, label: string, text: string) {
  await page.getByLabel(label, { exact: true }).fill(text);
  await page.keyboard.press("Enter");
}

async function shoot(page: Page, name: string) {
  if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png` });
}

test("a thread with commands, a subagent and approvals; Council; the cluster", async (t) => {
  const rig = await Rig.start(
    t,
    [thinks("The test report comes first."), ...runs("printf '%s\\n' 'unit: 412 passed' 'e2e: 96 passed'")],
    runs('await subagent.request("Does the changelog cover everything in 2.4?")', "typescript"),
    ["Yes. All 14 changes are listed, and the one breaking change has a migration note.", STOP],
    [
      "The tests pass and the changelog is complete. Pushing the tag needs your approval.",
      ...runs("git push origin v2.4"),
    ],
    runs("echo held back \u202e"),
    ["The tag stays local.", STOP],
  );
  await rig.deploy(POLICY);
  for (const name of ["Triage new issues", "Weekly cost report", "Review the schema change"]) {
    const { id } = await rig.call<{ id: string }>("/v1/threads", { agent: "demo", name, group: "release" });
    await rig.call(`/v1/threads/${id}/messages`, { content: name });
  }
  const page = await signIn(t, rig);
  await page.getByLabel("Name").fill("Release 2.4");
  await page.getByLabel("Council group").fill("release");
  await shoot(page, "start");
  await say(page, "Message", "Check that 2.4 is ready, then push its tag.");
  await page.locator(".output", { hasText: "e2e: 96 passed" }).waitFor();
  await page.locator(".subagent", { hasText: "All 14 changes" }).waitFor();
  // Three calls of its own and one of its child's, each with 100 tokens in and 10 out.
  await page.locator(".stats", { hasText: "Model calls4Tokens in400Tokens out40Cost$0.0018" }).waitFor();
  await page.getByRole("link", { name: "Approvals 1" }).waitFor();
  await shoot(page, "console");

  await press(page, "Deny");
  await sees(page, /^denied by/);
  await visit(page, "Approvals");
  const pending = page.locator(".approval", { hasText: "echo held back \\u{202e}" });
  await pending.getByLabel("Reason").fill("harmless");
  await shoot(page, "approvals");
  await pending.getByRole("button", { name: "Approve" }).click();
  await page.goBack();
  await sees(page, /^approved by .*: harmless/);
  await sees(page, "The tag stays local.");
  await visit(page, "subagent");
  await sees(page, /^Closed$/);

  await visit(page, "Council");
  await visit(page, "release 4 members");
  await page.getByLabel("Whom to ping").selectOption({ index: 1 });
  await say(page, "Publish", MARKUP);
  await page
    .locator(".publication", { hasText: MARKUP })
    .getByText(/^pings/)
    .waitFor();
  await shoot(page, "council");

  await visit(page, "Cluster");
  await sees(page, "1 (this one)");
  await sees(page, /^p99 [\d.]+ m?s$/);
  await page.locator('.line[d*="L"]').first().waitFor({ state: "attached" });
  await shoot(page, "cluster");
});

test("an answer streams as text, survives a crash, and can be cancelled", async (t) => {
  const rest = gate();
  const rig = await Rig.start(t, [MARKUP, rest, " and more", STOP], ["lost", HANG], ["again", HANG]);
  const page = await signIn(t, rig);
  await page.getByLabel("Name").fill(MARKUP);
  await say(page, "Message", MARKUP);
  await page.locator(".message.agent", { hasText: MARKUP }).waitFor();
  rest.open();
  await sees(page, /^Done in/);
  await say(page, "Message", "next");
  await sees(page, "lost");
  await rig.restart();
  await sees(page, "again");
  await press(page, "Cancel");
  await sees(page, /^Cancelled/);
  assert.deepEqual(await page.locator(".message").allTextContents(), [MARKUP, `${MARKUP} and more`, "next", "again"]);
  assert.equal(await page.locator("main img, aside img").count(), 0);

  const unwatched = await browser.newPage();
  await unwatched.goto(rig.url);
  await assert.rejects(unwatched.evaluate("document.body.innerHTML = '<b>'"), /TrustedHTML/);
});

test("a streamed subagent shows its own entries, and is billed once", async (t) => {
  const code = 'for await (const entry of subagent.stream("Write a poem")) {}';
  const rest = gate();
  const rig = await Rig.start(t, runs(code, "typescript"), ["Roses", rest, " are red", STOP]);
  await rig.deploy(POLICY);
  const page = await signIn(t, rig);
  await say(page, "Message", "go");
  await page.locator(".subagent .message.agent", { hasText: "Roses" }).waitFor();
  rest.open();
  await page.locator(".stats", { hasText: "idleModel calls3Tokens in300" }).waitFor();
});

test("a reader can open a long log, cannot send, and is signed out when the token ends", async (t) => {
  const rig = await Rig.start(t);
  await rig.call("/v1/threads", { id: "a/long log" });
  const notes = Array.from({ length: 5010 }, (_, n) => ({ type: "user:message", payload: { content: `note ${n}` } }));
  await rig.call("/v1/threads/a%2Flong%20log/entries", notes);
  const { id, token } = await rig.call<{ id: string; token: string }>("/v1/tokens", { scopes: ["read"] });
  const page = await signIn(t, rig, token);
  await sees(page, "This token cannot start one.");
  await visit(page, "a/long log");
  await sees(page, "note 5009");
  assert.equal(await page.locator(".message").count(), 5000);
  await page.getByText("Show 11 earlier entries").click();
  await sees(page, /^note 0$/);

  await fetch(`${rig.url}/v1/tokens/${id}`, { method: "DELETE", headers: rig.headers });
  await say(page, "Token", "wrong");
  await page.getByRole("alert").waitFor();
  await say(page, "Token", ` ${rig.token} `);
  await press(page, "Sign out");
  await page.getByLabel("Token").waitFor();
  await shoot(page, "sign-in");
});
