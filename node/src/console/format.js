// Numbers and times, as people read them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} value */
export const count = (value) => COMPACT.format(value);

/** @param {number} usd */
export const dollars = (usd) => (usd > 0 && usd < 0.0001 ? "<$0.0001" : `$${usd.toFixed(usd && usd < 1 ? 4 : 2)}`);

/** @param {number} ms */
export const duration = (ms) => (ms < 1000 ? `${count(ms)} ms` : `${count(ms / 1000)} s`);

/** @param {number} ms */
export const clock = (ms) => new Date(ms).toLocaleTimeString();

/** @param {number} ms */
export function age(ms) {
  const minutes = Math.floor((Date.now() - ms) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes} min`;
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}

/** @param {unknown} value */
export const json = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** @param {{ id: string, name: string | null }} thread */
export const title = ({ id, name }) => (name === "__subagent__" ? "Subagent" : name || id);

/**
 * A person approves what they read, so characters that hide or reorder text are spelt out.
 * @param {{ module: string, fn: string, args: unknown[] }} call
 */
export function call({ module, fn, args }) {
  const text = `${module}.${fn}(${args.map((arg) => JSON.stringify(arg)).join(", ")})`;
  return text.replace(/\p{Cf}/gu, (hidden) => `\\u{${hidden.codePointAt(0)?.toString(16)}}`);
}
