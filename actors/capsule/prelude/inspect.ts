// Values as text, in the manner of `console.log`.

import { native } from "./host";

const MAX_DEPTH = 6;
const MAX_ITEMS = 200;
const WIDTH = 80;

export function format(values: unknown[]): string {
  const show = (value: unknown) => (typeof value === "string" ? value : inspect(value, []));
  const [first, ...rest] = values;
  const fill = (mark: string) => (mark === "%%" ? "%" : rest.length > 0 ? show(rest.shift()) : mark);
  const head = typeof first === "string" && rest.length > 0 ? first.replace(/%[sdifoOj%]/g, fill) : show(first);
  return [head, ...rest.map(show)].join(" ");
}

function inspect(value: unknown, parents: unknown[]): string {
  if (typeof value === "string") return JSON.stringify(value);
  if (typeof value === "bigint") return `${value}n`;
  if (typeof value === "function") return `[Function ${value.name || "(anonymous)"}]`;
  if (typeof value !== "object" || value === null || value instanceof RegExp) return String(value);
  if (value instanceof Error) return `${value.name}: ${value.message}${native.locate(`${value.stack}`)}`;
  if (value instanceof Date) return value.toJSON() ?? "Invalid Date";
  if (value instanceof Promise) return "Promise (await it to see its value)";
  if (parents.includes(value)) return "[Circular]";
  const kind = value.constructor?.name ?? "Object";
  if (parents.length >= MAX_DEPTH) return `[${kind}]`;
  const inner = (item: unknown) => inspect(item, [...parents, value]);
  const label = kind === "Object" || kind === "Array" ? "" : `${kind} `;
  if (value instanceof Map)
    return list(`${label}{`, [...value], ([key, item]) => `${inner(key)} => ${inner(item)}`, "}");
  if (Array.isArray(value) || value instanceof Set || ArrayBuffer.isView(value)) {
    return list(`${label}[`, Array.from(value as Iterable<unknown>), inner, "]");
  }
  if ("toJSON" in value && typeof value.toJSON === "function") return label + inner(value.toJSON());
  const key = (name: string) => (/^[A-Za-z_$][\w$]*$/.test(name) ? name : JSON.stringify(name));
  return list(`${label}{`, Object.entries(value), ([name, item]) => `${key(name)}: ${inner(item)}`, "}");
}

function list<Item>(open: string, items: Item[], show: (item: Item) => string, close: string): string {
  const parts = items.slice(0, MAX_ITEMS).map(show);
  if (items.length > MAX_ITEMS) parts.push(`... ${items.length - MAX_ITEMS} more`);
  if (parts.length === 0) return open + close;
  const line = `${open} ${parts.join(", ")} ${close}`;
  if (!line.includes("\n") && (line.length <= WIDTH || parts.every((part) => part.length < 16))) return line;
  return `${open}\n  ${parts.join(",\n").replaceAll("\n", "\n  ")}\n${close}`;
}
