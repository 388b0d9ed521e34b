// What the console knows of the node, whichever page is open.

/** @import { Escalation, ThreadInfo } from "../../../wire/typescript/src/api.ts" */
import { Fascicle, FascicleError } from "../../../wire/typescript/src/client.js";
import { title } from "./format.js";

const PERIOD_MS = 2000;
/** The node reads every thread's row for the list, so one that took long stands for this many times as long. */
const LIST_REST = 20;
/** Five minutes of them. */
const SAMPLES = 150;

/** @typedef {{ ms: number, values: Map<string, number> }} Sample */
/** @typedef {(session: Session, id: string, signal: AbortSignal) => HTMLElement | Promise<HTMLElement>} Page */

export class Session extends EventTarget {
  /** The most recently active first. @type {ThreadInfo[]} */
  threads = [];
  /** How many pages of threads to list: the most recently active, and then all in the order of their ids. */
  pages = 1;
  hasMore = false;
  /** @type {Escalation[]} */
  escalations = [];
  /** @type {Sample[]} */
  samples = [];
  /** Why the last refresh failed, if it did. @type {unknown} */
  trouble;
  #listDueMs = 0;

  /** @param {Fascicle} client @param {{ id: string, name?: string, scopes: string[] }} holder */
  constructor(client, holder) {
    super();
    this.client = client;
    this.holder = holder;
  }

  /** @param {string} token */
  static async open(token) {
    const client = new Fascicle({ http: new URL(".", location.href).href, token, patienceMs: 10_000 });
    return new Session(client, await client.call("GET", "/v1/whoami"));
  }

  /** @param {"read" | "send" | "approve"} scope */
  may(scope) {
    return this.holder.scopes.includes(scope) || this.holder.scopes.includes("admin");
  }

  /** What to call a thread. @param {string} id */
  title(id) {
    return title(this.threads.find((thread) => thread.id === id) ?? { id, name: null });
  }

  /** Calls `show` now, and after each refresh. @param {AbortSignal} signal @param {() => void} show */
  watch(signal, show) {
    this.addEventListener("refresh", show, { signal });
    show();
  }

  /** Refreshes for as long as the token is good, and gives the reason why it no longer is. */
  async run() {
    for (;;) {
      if (this.trouble instanceof FascicleError && this.trouble.code === "unauthorized") return this.trouble;
      await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
      if (!document.hidden) await this.refresh(Date.now() >= this.#listDueMs);
    }
  }

  async refresh(withThreads = true) {
    const results = await Promise.allSettled([
      this.may("read") && withThreads && this.#listThreads(),
      this.may("read") && this.#sample(),
      this.may("approve") && this.#listEscalations(),
    ]);
    this.trouble = results.find((result) => result.status === "rejected")?.reason;
    this.dispatchEvent(new Event("refresh"));
  }

  async #listThreads() {
    const startedMs = Date.now();
    /** @type {Map<string, ThreadInfo>} */
    const threads = new Map();
    let after;
    for (let page = 0; page < this.pages; page++) {
      const list = await this.client.threads({ after, limit: 1000, order: page ? "id" : "recent" }, { patienceMs: 0 });
      for (const thread of list.threads) threads.set(thread.id, thread);
      this.hasMore = list.hasMore;
      if (!list.hasMore) break;
      after = list.nextCursor ?? undefined;
    }
    this.threads = [...threads.values()].sort((a, b) => b.updatedMs - a.updatedMs);
    this.#listDueMs = this.hasMore ? startedMs + LIST_REST * (Date.now() - startedMs) : 0;
  }

  async #listEscalations() {
    this.escalations = await this.client.escalations({ patienceMs: 0 });
  }

  async #sample() {
    /** @type {string} */
    const text = await this.client.call("GET", "/metrics", undefined, { patienceMs: 0 });
    const values = new Map([...text.matchAll(/^fascicle_(\S+) (\S+)$/gm)].map((line) => [line[1], Number(line[2])]));
    this.samples = [...this.samples.slice(1 - SAMPLES), { ms: Date.now(), values }];
  }
}
