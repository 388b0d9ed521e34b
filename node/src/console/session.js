// What the console knows of the node, whichever page is open.

/** @import { Escalation, ThreadInfo } from "../../../wire/typescript/src/api.ts" */
import { Fascicle, FascicleError } from "../../../wire/typescript/src/client.js";
import { title } from "./format.js";

const PERIOD_MS = 2000;
/** Five minutes of them. */
const SAMPLES = 150;

/** @typedef {{ ms: number, values: Map<string, number> }} Sample */
/** @typedef {(session: Session, id: string, signal: AbortSignal) => HTMLElement | Promise<HTMLElement>} Page */

export class Session extends EventTarget {
  /** The most recently active first. @type {ThreadInfo[]} */
  threads = [];
  /** How many pages of threads to list. */
  pages = 1;
  hasMore = false;
  /** @type {Escalation[]} */
  escalations = [];
  /** @type {Sample[]} */
  samples = [];
  /** Why the last refresh failed, if it did. @type {unknown} */
  trouble;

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
      if (!document.hidden) await this.refresh();
    }
  }

  async refresh() {
    const results = await Promise.allSettled([
      this.may("read") && this.#listThreads(),
      this.may("read") && this.#sample(),
      this.may("approve") && this.#listEscalations(),
    ]);
    this.trouble = results.find((result) => result.status === "rejected")?.reason;
    this.dispatchEvent(new Event("refresh"));
  }

  async #listThreads() {
    const threads = [];
    let after;
    for (let page = 0; page < this.pages; page++) {
      const list = await this.client.threads({ after, limit: 1000 }, { patienceMs: 0 });
      threads.push(...list.threads);
      this.hasMore = list.hasMore;
      if (!list.hasMore || !list.nextCursor) break;
      after = list.nextCursor;
    }
    this.threads = threads.sort((a, b) => b.updatedMs - a.updatedMs);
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
