// The web's globals that need no network.

import { native } from "./host";

type Pair = [string, string];

const decode = (text: string) =>
  text.replaceAll("+", " ").replace(/(%[\da-f]{2})+/gi, (run) => native.decodeHex(run.replaceAll("%", "")));
const percent = (mark: string) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`;
const encode = (text: string) =>
  encodeURIComponent(text.toWellFormed())
    .replace(/[!'()~]/g, percent)
    .replaceAll("%20", "+");

/** An ordered list of names and values, as both query strings and headers are. */
export class Pairs {
  #pairs: Pair[] = [];

  constructor(pairs: Iterable<Pair> | Record<string, string> = []) {
    const given = Symbol.iterator in pairs ? [...(pairs as Iterable<Pair>)] : Object.entries(pairs);
    this.#pairs = given.map(([name, value]) => [this.fold(name), `${value}`]);
  }

  protected fold(name: string): string {
    return `${name}`;
  }

  protected load(): Pair[] {
    return this.#pairs;
  }

  protected store(pairs: Pair[]): void {
    this.#pairs = pairs;
  }

  get size() {
    return this.load().length;
  }

  getAll(name: string): string[] {
    return this.load().flatMap(([key, value]) => (key === this.fold(name) ? [value] : []));
  }

  get(name: string): string | null {
    return this.getAll(name)[0] ?? null;
  }

  has(name: string): boolean {
    return this.get(name) !== null;
  }

  append(name: string, value: string): void {
    this.store([...this.load(), [this.fold(name), `${value}`]]);
  }

  delete(name: string): void {
    this.store(this.load().filter(([key]) => key !== this.fold(name)));
  }

  set(name: string, value: string): void {
    const at = this.load().findIndex(([key]) => key === this.fold(name));
    this.delete(name);
    this.store(this.load().toSpliced(at < 0 ? this.size : at, 0, [this.fold(name), `${value}`]));
  }

  sort(): void {
    this.store(this.load().toSorted(([a], [b]) => Number(a > b) - Number(a < b)));
  }

  forEach(callback: (value: string, name: string) => void): void {
    for (const [name, value] of this) callback(value, name);
  }

  keys() {
    return this.entries().map(([name]) => name);
  }

  values() {
    return this.entries().map(([, value]) => value);
  }

  entries() {
    return this.load().values();
  }

  [Symbol.iterator]() {
    return this.entries();
  }
}

function parseQuery(query: string): Pair[] {
  const fields = query.replace(/^\?/, "").split("&").filter(Boolean);
  return fields.map((field) => field.split("=")).map(([name, ...value]) => [decode(name), decode(value.join("="))]);
}

const writeQuery = (pairs: Iterable<Pair>) => [...pairs].map((pair) => pair.map(encode).join("=")).join("&");

export class URLSearchParams extends Pairs {
  constructor(init?: string | Iterable<Pair> | Record<string, string>) {
    super(typeof init === "string" ? parseQuery(init) : init);
  }

  toString(): string {
    return writeQuery(this);
  }
}

const PARTS = [
  "href",
  "protocol",
  "username",
  "password",
  "host",
  "hostname",
  "port",
  "pathname",
  "search",
  "hash",
  "origin",
];

function valid(parts: string[] | undefined, input: unknown): string[] {
  if (!parts) throw new TypeError(`Invalid URL: ${input}`);
  return parts;
}

export class URL {
  declare href: string;
  declare search: string;
  #parts: string[];

  constructor(input: unknown, base?: unknown) {
    this.#parts = valid(native.url(`${input}`, base === undefined ? null : `${base}`, null, null), input);
  }

  static {
    for (const [index, part] of PARTS.entries()) {
      Object.defineProperty(URL.prototype, part, {
        get(this: URL) {
          return this.#parts[index];
        },
        set(this: URL, value: unknown) {
          this.#parts = valid(native.url(this.href, null, part, `${value}`), value);
        },
      });
    }
  }

  static canParse(input: unknown, base?: unknown): boolean {
    return native.url(`${input}`, base === undefined ? null : `${base}`, null, null) !== undefined;
  }

  get searchParams(): URLSearchParams {
    const store = (pairs: Pair[]) => Object.assign(this, { search: writeQuery(pairs) });
    return Object.assign(new URLSearchParams(), { load: () => parseQuery(this.search), store });
  }

  toString(): string {
    return this.href;
  }

  toJSON(): string {
    return this.href;
  }
}

export function bytesOf(data: ArrayBuffer | ArrayBufferView): Uint8Array {
  return ArrayBuffer.isView(data)
    ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength)
    : new Uint8Array(data);
}

export class TextEncoder {
  encoding = "utf-8";

  encode(text = ""): Uint8Array {
    return native.encode(`${text}`.toWellFormed());
  }
}

/** In hex: the first bytes of a character whose last ones are still to come. */
const UNFINISHED = /([cd].|e.([89ab].)?|f.([89ab].){0,2})$/;

export class TextDecoder {
  encoding = "utf-8";
  #held = "";
  #started = false;

  constructor(label = "utf-8") {
    if (!/^utf-?8$/i.test(label)) throw new RangeError(`only UTF-8 can be decoded, not ${label}`);
  }

  decode(data: ArrayBuffer | ArrayBufferView = new Uint8Array(), { stream = false } = {}): string {
    const hex = this.#held + bytesOf(data).toHex();
    this.#held = (stream && UNFINISHED.exec(hex.slice(-6))?.[0]) || "";
    const whole = hex.slice(0, hex.length - this.#held.length);
    const text = native.decodeHex(this.#started ? whole : whole.replace(/^efbbbf/, ""));
    this.#started = stream && (this.#started || whole !== "");
    return text;
  }
}

export const crypto = {
  getRandomValues<View extends ArrayBufferView>(view: View): View {
    if (view.byteLength > 65536) throw new RangeError("at most 65,536 random bytes at a time");
    bytesOf(view).set(native.random(view.byteLength));
    return view;
  },
  randomUUID(): string {
    const bytes = new Uint8Array(native.random(16));
    bytes[6] = (bytes[6] & 0x0f) | 0x40;
    bytes[8] = (bytes[8] & 0x3f) | 0x80;
    return bytes.toHex().replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
  },
};

export function structuredClone<Value>(original: Value): Value {
  const copies = new Map<unknown, unknown>();
  const clone = (value: unknown): unknown => {
    if (typeof value === "function" || typeof value === "symbol")
      throw new TypeError(`a ${typeof value} cannot be cloned`);
    if (typeof value !== "object" || value === null) return value;
    if (copies.has(value)) return copies.get(value);
    if (value instanceof ArrayBuffer) return value.slice(0);
    const Kind = value.constructor as new (from?: unknown) => object;
    if (ArrayBuffer.isView(value)) return new Kind(bytesOf(value).slice().buffer);
    if (value instanceof Date || value instanceof RegExp) return new Kind(value);
    if (value instanceof Error)
      return Object.assign(new Error(value.message), { name: value.name, stack: value.stack });
    const copy = value instanceof Map ? new Map() : value instanceof Set ? new Set() : Array.isArray(value) ? [] : {};
    copies.set(value, copy);
    if (copy instanceof Map) for (const [key, item] of value as typeof copy) copy.set(clone(key), clone(item));
    else if (copy instanceof Set) for (const item of value as typeof copy) copy.add(clone(item));
    else
      for (const [key, item] of Object.entries(value)) {
        Object.defineProperty(copy, key, { value: clone(item), writable: true, enumerable: true, configurable: true });
      }
    return copy;
  };
  return clone(original) as Value;
}
