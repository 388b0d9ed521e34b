// A client for browsers and Node. It is JavaScript with types in comments, so that it runs with no build step.

/** @import * as api from "./api.ts" */
/** @import { Entry, NewEntry } from "./entries.ts" */
import { Attempts, FascicleError } from "./retry.js";
import { events } from "./sse.js";

export { FascicleError };

/** The types of which one is the last entry of each invocation. */
export const ENDINGS = ["pathway:complete", "pathway:abort", "pathway:error"];

export class Fascicle {
  #urls;
  #headers;
  #patienceMs;

  /**
   * @param {{ http: string | string[], token: string, patienceMs?: number }} access A node's `client.json` will do.
   *   With several addresses, the client moves to the next when one fails.
   */
  constructor({ http, token, patienceMs = 60_000 }) {
    this.#urls = [http].flat().map((url) => new URL(url).href.replace(/\/$/, ""));
    if (this.#urls.length === 0) throw new TypeError("http must name at least one node");
    if (!/^[!-~]+$/.test(token?.trim() ?? "")) throw new TypeError("a token is one word of ASCII");
    this.#headers = { authorization: `Bearer ${token.trim()}` };
    this.#patienceMs = patienceMs;
  }

  /** Gives the thread's id. @param {api.CreateThread} [thread] @param {api.CallOptions} [options] */
  async createThread(thread = {}, options) {
    return /** @type {{ id: string }} */ (await this.call("POST", "/v1/threads", thread, options)).id;
  }

  /** @param {string} thread @param {api.CallOptions} [options] @returns {Promise<api.ThreadInfo>} */
  thread(thread, options) {
    return this.call("GET", path(thread), undefined, options);
  }

  /**
   * @param {{ after?: string, limit?: number, order?: "id" | "recent", holds?: boolean }} [page]
   * @param {api.CallOptions} [options] @returns {Promise<api.ThreadList>}
   */
  threads(page = {}, options) {
    return this.call("GET", `/v1/threads${query(page)}`, undefined, options);
  }

  /**
   * @param {string} thread @param {{ after?: number, limit?: number, deltas?: boolean, invocationId?: string }} [page]
   * @param {api.CallOptions} [options] @returns {Promise<api.Page>}
   */
  entries(thread, page = {}, options) {
    return this.call("GET", `${path(thread)}/entries${query(page)}`, undefined, options);
  }

  /**
   * Appends to a thread that has no agent, and gives the last entry's `seq` once all are synced.
   * @param {string} thread @param {NewEntry[]} entries @param {api.CallOptions} [options]
   */
  async append(thread, entries, options) {
    return /** @type {{ seq: number }} */ (await this.call("POST", `${path(thread)}/entries`, entries, options)).seq;
  }

  /**
   * Sends a message, and does not wait for its answer.
   * @param {string} thread @param {string | api.Message} message @param {api.CallOptions} [options]
   * @returns {Promise<api.Accepted>}
   */
  send(thread, message, options) {
    const body = typeof message === "string" ? { content: message } : message;
    return this.call("POST", `${path(thread)}/messages`, body, options);
  }

  /**
   * Sends a message, and gives each entry of its invocation once, through to its ending.
   * @param {string} thread @param {string | api.Message} message
   * @param {api.CallOptions & Omit<api.FollowOptions, "after">} [options]
   */
  async *stream(thread, message, options) {
    const { invocationId, seq } = await this.send(thread, message, options);
    for await (const entry of this.#follow(thread, invocationId, { ...options, after: seq - 1 })) {
      yield entry;
      if (ENDINGS.includes(entry.type)) return;
    }
  }

  /**
   * Sends a message and waits for its answer. It throws if the invocation fails or is cancelled.
   * @param {string} thread @param {string | api.Message} message @param {api.CallOptions} [options]
   * @returns {Promise<api.Result>}
   */
  async request(thread, message, options) {
    const entries = [];
    let text = "";
    for await (const entry of this.stream(thread, message, { ...options, deltas: false })) {
      entries.push(entry);
      const { type, payload } = entry;
      if (type === "axon:agent:message") text = payload.content;
      if (type === "pathway:complete") return { text, result: payload.result, billing: payload.billing, entries };
      if (type === "pathway:error") throw new FascicleError("failed", payload.error, { cause: entry });
    }
    throw new FascicleError("cancelled", "the invocation was cancelled", { cause: entries.at(-1) });
  }

  /**
   * Gives each of a thread's entries once and in order, until the thread is closed.
   * @param {string} thread @param {api.FollowOptions} [options]
   */
  follow(thread, options = {}) {
    return this.#follow(thread, undefined, options);
  }

  /**
   * Cancels the running invocation, or the one named.
   * @param {string} thread @param {{ invocationId?: string, reason?: string }} [which]
   * @param {api.CallOptions} [options]
   */
  async cancel(thread, which = {}, options) {
    await this.call("POST", `${path(thread)}/cancel`, which, options);
  }

  /** The pending ones. @param {api.CallOptions} [options] */
  async escalations(options) {
    /** @type {{ escalations: api.Escalation[] }} */
    const { escalations } = await this.call("GET", "/v1/escalations", undefined, options);
    return escalations;
  }

  /** @param {string} escalation @param {string} [reason] @param {api.CallOptions} [options] */
  async approve(escalation, reason, options) {
    await this.call("POST", `/v1/escalations/${encodeURIComponent(escalation)}`, { allow: true, reason }, options);
  }

  /** @param {string} escalation @param {string} [reason] @param {api.CallOptions} [options] */
  async deny(escalation, reason, options) {
    await this.call("POST", `/v1/escalations/${encodeURIComponent(escalation)}`, { allow: false, reason }, options);
  }

  /**
   * Calls any route that answers at once with JSON or text. Every attempt at a write has the same key.
   * @template [T=unknown]
   * @param {"GET" | "POST" | "DELETE"} method @param {string} route @param {unknown} [body]
   * @param {api.CallOptions} [options] @returns {Promise<T>}
   */
  async call(method, route, body, { signal, key, patienceMs = this.#patienceMs } = {}) {
    const headers = new Headers(this.#headers);
    if (method !== "GET") headers.set("idempotency-key", key ?? crypto.getRandomValues(new Uint32Array(4)).join("-"));
    if (body !== undefined) headers.set("content-type", "application/json");
    const request = { method, headers, body: JSON.stringify(body) };
    for (const attempts = new Attempts(patienceMs, signal); ; ) {
      const [url] = this.#urls;
      try {
        const response = await open(attempts, url + route, request);
        const text = await attempts.hear(url, response.text());
        return response.headers.get("content-type")?.includes("json") ? JSON.parse(text) : /** @type {T} */ (text);
      } catch (error) {
        await attempts.failed(error);
        this.#leave(url);
      } finally {
        attempts.end();
      }
    }
  }

  /**
   * @param {string} thread @param {string | undefined} invocationId @param {api.FollowOptions} options
   * @returns {AsyncGenerator<Entry, void>}
   */
  async *#follow(thread, invocationId, { after = 0, deltas, signal, onConnection, patienceMs = this.#patienceMs }) {
    const route = `${path(thread)}/stream${query({ deltas, invocationId })}`;
    for (const attempts = new Attempts(patienceMs, signal); ; ) {
      const [url] = this.#urls;
      try {
        const headers = { ...this.#headers, "last-event-id": String(after) };
        const response = await open(attempts, url + route, { headers });
        if (response.status === 204 || !response.body) return;
        onConnection?.(true);
        attempts.succeeded();
        const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
        for await (const { id, event, data } of events(async () => (await attempts.hear(url, reader.read())).value)) {
          signal?.throwIfAborted();
          if (event === "fault") throw refusal(data);
          // An event with no id is not in the log, and a fault follows it.
          if (!id) continue;
          /** @type {Entry} */
          const entry = JSON.parse(data);
          after = entry.time.seq;
          yield entry;
          if (entry.type === "thread:end") return;
        }
        throw new FascicleError("unreachable", `${url} ended the stream`);
      } catch (error) {
        onConnection?.(false);
        await attempts.failed(error);
        this.#leave(url);
      } finally {
        attempts.end();
      }
    }
  }

  /** Moves on from a node, unless another call already has. @param {string} url */
  #leave(url) {
    if (this.#urls[0] === url) this.#urls = [...this.#urls.slice(1), url];
  }
}

/** @param {Attempts} attempts @param {string} url @param {RequestInit} request */
async function open(attempts, url, request) {
  const { origin } = new URL(url);
  const response = await attempts.hear(origin, fetch(url, { ...request, signal: attempts.begin() }));
  if (response.ok) return response;
  const text = await attempts.hear(origin, response.text());
  if (text.startsWith('{"error":{')) throw refusal(text);
  // A proxy's own answer.
  throw new FascicleError(response.status > 501 ? "unreachable" : "internal", `${origin} answered ${response.status}`);
}

/** @param {string} json */
function refusal(json) {
  const { code, message, retryAfterMs } = JSON.parse(json).error;
  return new FascicleError(code, message, { retryAfterMs });
}

/** @param {string} thread */
function path(thread) {
  return `/v1/threads/${encodeURIComponent(thread)}`;
}

/** @param {Record<string, string | number | boolean | undefined>} fields */
function query(fields) {
  const given = Object.entries(fields).filter(([, value]) => value !== undefined);
  return `?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}`;
}
