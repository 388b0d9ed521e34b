// Turns a thread's entries into rows.

/** @import { Billing, BillingTotal, Entry } from "../../../wire/typescript/src/entries.ts" */
/** @import { Session } from "./session.js" */
import { ENDINGS } from "../../../wire/typescript/src/client.js";
import { verdict } from "./approvals.js";
import { address, badge, h } from "./dom.js";
import * as format from "./format.js";

const SIGNS_OF_WORK = ["pathway:start", "model:start", "tool:call", "axon:agent:message:delta"];

/** A tool call, command, subprocess or subagent: what was asked, and what has come of it so far. */
class Card {
  output = h("pre", "output");
  #state = badge("running", "live");
  /** A subagent's own entries. @type {Transcript | undefined} */
  inner;

  /** @param {Node | string} title @param {string} code @param {string} [invocation] Whose end is also the card's. */
  constructor(title, code, invocation) {
    this.code = code;
    this.invocation = invocation;
    const head = h("header", {}, h("b", {}, title), this.#state);
    this.element = h("section", "card work", head, h("pre", {}, code), this.output);
  }

  /** @param {string} [state] @param {boolean} [well] */
  end(state, well) {
    this.#state.replaceWith(state ? badge(state, well ? "good" : "bad") : "");
  }
}

export class Transcript {
  element = h("div", "transcript");
  bill = { usd: 0, in: 0, out: 0, calls: 0, estimated: false, unpriced: false };
  /** The invocations under way. @type {Set<string>} */
  running = new Set();
  held = false;
  closed = false;
  #session;
  /** Text that awaits its final entry, by id. @type {Map<string, { row: HTMLElement, text: HTMLElement }>} */
  #drafts = new Map();
  /** Queued messages by `seq`, and the controls of escalations by id. @type {Map<unknown, HTMLElement>} */
  #waiting = new Map();
  /** Open cards, by the id of their call, command, process or child. @type {Map<string, Card>} */
  #cards = new Map();
  /** Tool calls whose command has not started. @type {Set<Card>} */
  #unstarted = new Set();

  /** @param {Session} session */
  constructor(session) {
    this.#session = session;
  }

  /** @param {Entry} entry */
  add(entry) {
    const { invocationId, type } = entry;
    this.#charge(entry.billing);
    if (invocationId && SIGNS_OF_WORK.includes(type)) this.running.add(invocationId);
    if (invocationId && ENDINGS.includes(type)) this.#finish(invocationId);
    const row = this.#conversation(entry) ?? this.#work(entry) ?? this.#notice(entry);
    if (!row || row.parentNode) return;
    row.title = `#${entry.time.seq} · ${new Date(entry.time.ms).toLocaleString()}`;
    this.element.append(row);
  }

  /** @param {Entry} entry */
  #conversation({ id, time, type, payload }) {
    switch (type) {
      case "input:queued": {
        const row = h("div", "message user queued", payload.content || payload.custom?.name || payload.pathway);
        this.#waiting.set(time.seq, row);
        return row;
      }
      case "input:withdrawn":
        this.#take(payload.input)?.classList.add("withdrawn");
        return;
      case "pathway:start":
        this.#waiting.get(payload.input)?.classList.remove("queued");
        return;
      case "user:message": {
        this.#take(payload.input)?.remove();
        const files = payload.attachments?.map(({ name, url, kind }) => badge(name ?? url ?? kind)) ?? [];
        return h("div", "message user", payload.content, ...files);
      }
      case "custom":
        this.#take(payload.input)?.remove();
        return folded(payload.name, h("pre", {}, format.json(payload.data)));
      case "axon:agent:message:delta":
      case "axon:agent:thinking:delta": {
        const { row, text } = this.#draft(id, type === "axon:agent:thinking:delta");
        text.append(payload.content);
        return row;
      }
      case "axon:agent:message":
      case "axon:agent:thinking": {
        const { row, text } = this.#draft(id, type === "axon:agent:thinking");
        this.#drafts.delete(id);
        text.textContent = payload.content;
        return row;
      }
      case "engine:retry":
        for (const discarded of payload.discards ?? []) {
          this.#drafts.get(discarded)?.row.remove();
          this.#drafts.delete(discarded);
        }
        return note(`Attempt ${payload.attempt} of ${payload.maxAttempts} at the model call failed`);
    }
  }

  /** @param {Entry} entry */
  #work({ type, payload, invocationId }) {
    switch (type) {
      case "tool:call": {
        const { code } = Object(payload.arguments);
        const isCode = ["shell", "typescript"].includes(payload.tool) && typeof code === "string";
        const card = new Card(payload.tool, isCode ? code : format.json(payload.arguments), invocationId);
        this.#unstarted.add(card);
        return this.#open(payload.callId, card);
      }
      case "capsule:stdin": {
        const called = [...this.#unstarted].find(({ code }) => code === payload.code);
        if (called) this.#unstarted.delete(called);
        return this.#open(payload.commandId, called ?? new Card(payload.lang, payload.code, invocationId));
      }
      case "capsule:proc:spawned":
        return this.#open(payload.procId, new Card("process", payload.command));
      case "capsule:stdout":
      case "capsule:stderr":
      case "capsule:proc:stdout":
      case "capsule:proc:stderr": {
        const card = this.#cards.get("procId" in payload ? payload.procId : payload.commandId);
        card?.output.append(type.endsWith("stderr") ? h("span", "error", payload.data) : payload.data);
        return;
      }
      case "tool:result": {
        const well = payload.status === "completed";
        const card = this.#close(payload.callId, payload.status, well);
        // What the model was told holds the output, and says why a command failed.
        if (card && !(well && card.output.hasChildNodes())) card.output.textContent = payload.content;
        return;
      }
      case "capsule:proc:exit":
        this.#close(payload.procId, `exit ${payload.exitCode}`, payload.ok);
        return;
      case "subagent:start": {
        const card = new Card(h("a", { href: address("threads", payload.id) }, "subagent"), payload.prompt);
        card.element.classList.add("subagent");
        return this.#open(payload.id, card);
      }
      case "subagent:entry": {
        const card = this.#cards.get(payload.id);
        // A producer outside the node may put any JSON here.
        if (!card || !Object(payload.entry).time || !Object(payload.entry).payload) return;
        card.inner ??= new Transcript(this.#session);
        if (!card.inner.element.parentNode) card.output.before(card.inner.element);
        card.inner.add(Object(payload.entry));
        return;
      }
      case "subagent:complete":
      case "subagent:error": {
        const well = type === "subagent:complete";
        const state = well ? `completed in ${format.duration(payload.durationMs)}` : "failed";
        this.#close(payload.id, state, well)?.output.append(well ? (payload.text ?? "") : payload.error);
        this.#charge(payload.billing);
        return;
      }
      case "subagent:cost":
        this.#charge(payload.billing);
        return;
      case "capsule:escalating": {
        const controls = verdict(this.#session, payload.escalationId);
        this.#waiting.set(payload.escalationId, controls);
        const head = h("header", {}, h("b", {}, "approval"), h("small", {}, payload.rule), controls);
        return h("section", "card work approval", head, h("pre", {}, format.call(payload)));
      }
      case "capsule:escalation:resolved": {
        const outcome = `${payload.allow ? "approved" : "denied"} by ${payload.by}`;
        const text = payload.reason ? `${outcome}: ${payload.reason}` : outcome;
        this.#take(payload.escalationId)?.replaceWith(badge(text, payload.allow ? "good" : "bad"));
        return;
      }
    }
  }

  /** @param {Entry} entry */
  #notice({ type, payload }) {
    switch (type) {
      case "pathway:complete": {
        const { durationMs, billing } = payload;
        const cost = billing && !billing.unpriced ? ` · ${format.dollars(billing.cost.total)}` : "";
        return note(`Done in ${format.duration(durationMs)}${cost}`);
      }
      case "pathway:abort":
        return note(payload.reason ? `Cancelled: ${payload.reason}` : "Cancelled");
      case "pathway:error":
        return note(`Failed: ${payload.error}`, "error");
      case "axon:agent:error":
        return note(`${payload.kind}: ${payload.message}`, "error");
      case "capsule:denied":
        return note(`Policy refused ${format.call(payload)}`, "error");
      case "capsule:proc:denied":
        return note(`Policy refused ${payload.command}: ${payload.error}`, "error");
      case "subagent:spawn":
        return h("div", "note", h("a", { href: address("threads", payload.id) }, `Spawned ${payload.agent}`));
      case "council:ping":
        return note(`Ping from ${payload.author}: ${payload.preview}`);
      case "council:entry":
        return note(`${payload.author}: ${payload.content}`);
      case "context:compacted":
        return folded("A summary replaced the earlier conversation", h("pre", {}, payload.summary));
      case "context:reset":
        return note("The model's context was reset");
      case "workspace:moved":
        if (payload.from === undefined && !payload.error) return;
        return note(`The workspace moved to node ${payload.to}${payload.error ? `: ${payload.error}` : ""}`);
      case "thread:settings":
        this.held = payload.held ?? this.held;
        return folded("Settings changed", h("pre", {}, format.json(payload)));
      case "thread:end":
        this.closed = true;
        return note("Closed");
    }
  }

  /** @param {string} id @param {boolean} isThinking */
  #draft(id, isThinking) {
    let draft = this.#drafts.get(id);
    if (!draft) {
      const text = h("div", isThinking ? "thinking" : "message agent");
      draft = { text, row: isThinking ? folded("Reasoning", text) : text };
      this.#drafts.set(id, draft);
    }
    return draft;
  }

  /** @param {unknown} key */
  #take(key) {
    const element = this.#waiting.get(key);
    this.#waiting.delete(key);
    return element;
  }

  /** @param {string} id @param {Card} card */
  #open(id, card) {
    this.#cards.set(id, card);
    return card.element;
  }

  /** @param {string} id @param {string} [state] @param {boolean} [well] */
  #close(id, state, well) {
    const card = this.#cards.get(id);
    this.#cards.delete(id);
    if (card) this.#unstarted.delete(card);
    card?.end(state, well);
    return card;
  }

  /** A command that no tool call started has no result of its own. @param {string} invocation */
  #finish(invocation) {
    this.running.delete(invocation);
    for (const [id, card] of this.#cards) if (card.invocation === invocation) this.#close(id);
  }

  /** @param {Billing | BillingTotal} [billing] */
  #charge(billing) {
    if (!billing) return;
    this.bill.usd += billing.cost.total;
    this.bill.in += billing.tokens.in;
    this.bill.out += billing.tokens.out;
    this.bill.calls += "calls" in billing ? billing.calls : 1;
    this.bill.estimated ||= billing.estimated ?? false;
    this.bill.unpriced ||= billing.unpriced ?? false;
  }
}

/** @param {string} text */
const note = (text, tone = "") => h("div", `note ${tone}`, text);

/** @param {string} title @param {HTMLElement} content */
const folded = (title, content) => h("details", {}, h("summary", {}, title), content);
