// `fetch`. The node makes the request, under the policy's network rule, and returns the whole body.

import { open } from "./host";
import { bytesOf, Pairs, TextDecoder, TextEncoder, URLSearchParams } from "./web";

type HeadersInit = ConstructorParameters<typeof Pairs>[0];
type Body = string | URLSearchParams | ArrayBuffer | ArrayBufferView | null;
type Init = { method?: string; headers?: HeadersInit; body?: Body; redirect?: string; signal?: AbortSignal };
type Head = { status?: number; statusText?: string; url?: string; headers?: HeadersInit };

export class Headers extends Pairs {
  protected fold(name: string): string {
    return name.toLowerCase();
  }

  get(name: string): string | null {
    const values = this.getAll(name);
    return values.length > 0 ? values.join(", ") : null;
  }
}

function bodyBytes(body: Body | undefined): Uint8Array {
  const isText = typeof body === "string" || body instanceof URLSearchParams;
  return isText ? new TextEncoder().encode(`${body}`) : bytesOf(body ?? new Uint8Array());
}

export class Response {
  ok: boolean;
  status: number;
  statusText: string;
  url: string;
  headers: Headers;
  #body: Uint8Array;

  constructor(body?: Body, { status = 200, statusText = "", url = "", headers }: Head = {}) {
    this.ok = status >= 200 && status < 300;
    this.status = status;
    this.statusText = statusText;
    this.url = url;
    this.headers = new Headers(headers);
    this.#body = bodyBytes(body);
  }

  async bytes() {
    return this.#body;
  }

  async arrayBuffer() {
    return this.#body.slice().buffer;
  }

  async text() {
    return new TextDecoder().decode(this.#body);
  }

  async json() {
    return JSON.parse(await this.text());
  }
}

export class AbortSignal {
  aborted = false;
  reason: unknown;
  listeners = new Set<() => void>();

  static timeout(ms: number): AbortSignal {
    const controller = new AbortController();
    setTimeout(() => controller.abort(Object.assign(new Error(`no answer in ${ms} ms`), { name: "TimeoutError" })), ms);
    return controller.signal;
  }

  addEventListener(_type: "abort", listener: () => void): void {
    this.listeners.add(listener);
  }

  removeEventListener(_type: "abort", listener: () => void): void {
    this.listeners.delete(listener);
  }

  throwIfAborted(): void {
    if (this.aborted) throw this.reason;
  }
}

export class AbortController {
  signal = new AbortSignal();

  abort(reason: unknown = Object.assign(new Error("aborted"), { name: "AbortError" })): void {
    if (this.signal.aborted) return;
    Object.assign(this.signal, { aborted: true, reason });
    for (const listener of this.signal.listeners) listener();
  }
}

export async function fetch(
  url: unknown,
  { method = "GET", body, redirect, signal, ...init }: Init = {},
): Promise<Response> {
  signal?.throwIfAborted();
  const headers = new Headers(init.headers);
  const type =
    typeof body === "string" ? "text/plain" : body instanceof URLSearchParams && "application/x-www-form-urlencoded";
  if (type && !headers.has("content-type")) headers.set("content-type", `${type};charset=UTF-8`);
  const request = { method: method.toUpperCase(), headers: [...headers], body: bodyBytes(body).toBase64(), redirect };
  const { result, cancel } = open<Head & { body: string }>("fetch", [`${url}`, request]);
  const answer = await new Promise<Awaited<typeof result>>((resolve, reject) => {
    result.then(resolve, reject);
    signal?.addEventListener("abort", () => {
      cancel();
      reject(signal.reason);
    });
  });
  return new Response(Uint8Array.fromBase64(answer.body), answer);
}
