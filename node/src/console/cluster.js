// The cluster's nodes and shards, and the load on the node that serves the console.

/** @import { Page, Sample } from "./session.js" */
import { badge, explain, h, patch, stat } from "./dom.js";
import { count, duration } from "./format.js";
import { plot } from "./plot.js";

/**
 * @typedef {{ id: number, address: string, standing: string, live: boolean, version: string | null,
 *   replicas: number, leads: number }} Member
 * @typedef {{ id: number, leader: number | null, voters: number[], behind: number[] }} Shard
 * @typedef {{ node: number, protected: boolean, summary: string, nodes: Member[], shards: Shard[] }} Status
 */

const GAUGES = { threads_awake: "Threads awake", sse_streams: "SSE streams", shards_owned: "Shards led" };

/** @type {Page} */
export function cluster(session, _, signal) {
  const [status, gauges, plots] = [h("div", "stack"), h("div", "tiles"), h("div", "plots")];
  session.watch(signal, async () => {
    const { samples } = session;
    const now = samples.at(-1)?.values ?? new Map();
    const memory = now.has("resident_bytes") ? `${Math.round(now.get("resident_bytes") / 2 ** 20)} MiB` : "–";
    const tiles = Object.entries(GAUGES).map(([name, label]) => stat(label, count(now.get(name) ?? 0)));
    patch(gauges, [...tiles, stat("Memory", memory)]);
    plots.replaceChildren(
      plot("Entries a second", count, { written: rate(samples, "entries_total") }),
      plot("Requests a second", count, { answered: rate(samples, "request_seconds_count") }),
      plot("Commit latency", duration, latency(samples, "commit_seconds")),
      plot("Request latency", duration, latency(samples, "request_seconds")),
    );
    try {
      patch(status, describe(await session.client.call("GET", "/v1/cluster", undefined, { signal, patienceMs: 0 })));
    } catch (error) {
      patch(status, [h("p", "error", explain(error))]);
    }
  });
  return h("div", "sheet", h("h1", {}, "Cluster"), status, h("h2", {}, "This node"), gauges, plots);
}

/** @param {Status} status */
function describe(status) {
  const titles = ["Node", "Address", "State", "Version", "Replicas", "Leads"].map((title) => h("th", {}, title));
  const rows = status.nodes.map(({ id, address, standing, live, version, replicas, leads }) => {
    const state = live ? badge(standing, standing === "active" ? "good" : "warn") : badge("down", "bad");
    const name = id === status.node ? `${id} (this one)` : `${id}`;
    const cells = [name, h("code", {}, address), state, version ?? "–", `${replicas}`, `${leads}`];
    return h("tr", {}, ...cells.map((cell) => h("td", {}, cell)));
  });
  const shards = status.shards.map(({ id, leader, voters, behind }) => {
    const shard = badge(`${id} → ${leader ?? "?"}`, leader === null ? "bad" : behind.length ? "warn" : "good");
    shard.title = `Shard ${id}. Leader: ${leader ?? "none"}. Voters: ${voters}. Behind: ${behind.join() || "none"}.`;
    return shard;
  });
  return [
    h("p", "facts", badge(status.summary, status.protected ? "good" : "warn")),
    h("div", "card table", h("table", {}, h("tr", {}, ...titles), ...rows)),
    h("div", "shards", h("small", {}, "Shard → leader"), ...shards),
  ];
}

/** @param {Sample[]} samples @param {string} counter */
function rate(samples, counter) {
  return samples.slice(1).map(({ ms, values }, index) => {
    const before = samples[index];
    const gained = Number(values.get(counter)) - Number(before.values.get(counter));
    // A counter falls only when its node restarts.
    return { ms, value: gained < 0 ? Number.NaN : (1000 * gained) / (ms - before.ms) };
  });
}

/** @param {Sample[]} samples @param {string} summary */
function latency(samples, summary) {
  /** @param {number} quantile */
  const at = (quantile) =>
    samples.map(({ ms, values }) => ({ ms, value: 1000 * Number(values.get(`${summary}{quantile="${quantile}"}`)) }));
  return { p50: at(0.5), p99: at(0.99) };
}
