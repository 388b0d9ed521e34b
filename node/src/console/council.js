// Council's groups, and one group's log, live.

/** @import { CouncilEntry } from "../../../wire/typescript/src/entries.ts" */
/** @import { Page, Session } from "./session.js" */
import { address, badge, composer, empty, explain, h, patch, scroller } from "./dom.js";
import { clock } from "./format.js";
import { follow, RECENT } from "./thread.js";

const PREFIX = "council:";

/** @type {Page} */
export async function council(session, group, signal) {
  if (!group) return groups(session, signal);
  const { client } = session;
  const route = `/v1/councils/${encodeURIComponent(group)}`;
  const { seq } = await client.thread(PREFIX + group, { signal });
  const [list, members] = [h("div", "transcript"), h("div", "members")];
  const after = Math.max(0, seq - RECENT);
  if (after) list.append(h("div", "note", "Earlier entries are not shown"));
  follow(session, PREFIX + group, list, { after, signal }, ({ type, payload }) => {
    if (type === "council:entry") list.append(publication(session, payload));
  });

  const ping = h("select", { ariaLabel: "Whom to ping" });
  session.watch(signal, async () => {
    try {
      /** @type {{ members: { session_id: string, title?: string, state: string }[] }} */
      const found = await client.call("GET", `${route}/members?idle=true`, undefined, { signal, patienceMs: 0 });
      const named = found.members.map(({ session_id: id, title, state }) => ({ id, name: title || id, state }));
      const links = named.map(({ id, name, state }) =>
        h(
          "a",
          { href: address("threads", id), className: "member" },
          name,
          badge(state, state === "running" ? "live" : ""),
        ),
      );
      patch(members, links);
      const choices = named.map(({ id, name }) => h("option", { value: id }, `Ping ${name}`));
      const chosen = ping.value;
      patch(ping, [h("option", { value: "" }, "Ping nobody"), ...choices]);
      ping.value = named.some(({ id }) => id === chosen) ? chosen : "";
    } catch (error) {
      patch(members, [h("small", "error", explain(error))]);
    }
  });

  const kinds = ["informational", "coordination", "complain"].map((kind) => h("option", {}, kind));
  const kind = h("select", { ariaLabel: "Kind" }, ...kinds);
  /** @param {string} content */
  const publish = (content) =>
    client.call("POST", `${route}/entries`, { content, kind: kind.value, ping: ping.value ? [ping.value] : undefined });
  const head = h("header", {}, h("div", "title", h("h1", {}, group), h("small", {}, "Council")), members);
  return h("div", "log", head, scroller(list), session.may("send") && composer("Publish", publish, kind, ping));
}

/** @param {Session} session @param {CouncilEntry} entry */
function publication(session, entry) {
  const { entry_id, thread_id, author, author_kind, kind, content, ping, reply_required, created_at } = entry;
  const head = h(
    "header",
    {},
    h("b", {}, author_kind === "member" ? h("a", { href: address("threads", author) }, session.title(author)) : author),
    badge(kind, kind === "complain" ? "bad" : ""),
    ping.length > 0 && badge(`pings ${ping.map((id) => session.title(id)).join(", ")}`, "good"),
    reply_required && badge("reply required", "warn"),
    h("small", {}, `#${entry_id}${thread_id === entry_id ? "" : ` in #${thread_id}`} · ${clock(created_at)}`),
  );
  return h("article", `card publication ${thread_id === entry_id ? "" : "reply"}`, head, h("p", {}, content));
}

/** @param {Session} session @param {AbortSignal} signal */
function groups(session, signal) {
  const list = h("div", "tiles");
  session.watch(signal, () => {
    /** @type {Map<string, number>} */
    const sizes = new Map();
    for (const { id, group, closed } of session.threads) {
      const isLog = id.startsWith(PREFIX);
      const name = isLog ? id.slice(PREFIX.length) : group;
      if (name) sizes.set(name, (sizes.get(name) ?? 0) + Number(!isLog && !closed));
    }
    const tiles = [...sizes].map(([name, size]) => {
      const members = h("small", {}, `${size}${session.hasMore ? "+" : ""} ${size === 1 ? "member" : "members"}`);
      return h("a", { href: address("council", name), className: "card stat" }, h("b", {}, name), members);
    });
    patch(list, tiles.length ? tiles : [empty("No groups", "A thread joins a group when it is started with one.")]);
  });
  return h("div", "sheet", h("h1", {}, "Council"), list);
}
