// The list of threads, and the page that starts one.

/** @import { Page, Session } from "./session.js" */
import { address, button, composer, empty, h, patch } from "./dom.js";
import { age, title } from "./format.js";

const SHOWN = 200;

/** @param {Session} session @param {AbortSignal} signal */
export function threadList(session, signal) {
  const search = h("input", { type: "search", placeholder: "Filter, or open an id", ariaLabel: "Filter threads" });
  const [list, note] = [h("div", "thread-list"), h("small")];
  const more = button("Load more", "", () => {
    session.pages++;
    return session.refresh();
  });
  const show = () => {
    const wanted = search.value.trim().toLowerCase();
    const found = session.threads.filter(
      ({ id, name, agent, group }) =>
        !id.startsWith("council:") && [id, name, agent, group].some((text) => text?.toLowerCase().includes(wanted)),
    );
    const rows = found.slice(0, SHOWN).map(({ id, name, agent, seq, updatedMs, closed }) => {
      const href = address("threads", id);
      const waits = session.escalations.some(({ threadId }) => threadId === id);
      return h(
        "a",
        { href, ariaCurrent: href === location.hash ? "page" : null },
        h("b", closed ? "muted" : "", title({ id, name })),
        waits ? h("span", "badge warn", "waiting") : h("small", {}, age(updatedMs)),
        h(
          "small",
          {},
          `${agent ?? "no agent"} · ${seq} ${seq === 1 ? "entry" : "entries"}${closed ? " · closed" : ""}`,
        ),
      );
    });
    patch(list, rows);
    note.textContent = `${rows.length} of ${session.threads.length}${session.hasMore ? "+" : ""} threads`;
    note.hidden = found.length <= SHOWN && !session.hasMore;
    more.hidden = !session.hasMore;
  };
  search.oninput = show;
  search.onkeydown = ({ key }) => {
    if (key !== "Enter" || !search.value.trim()) return;
    location.hash = list.querySelector("a")?.hash ?? address("threads", search.value.trim());
  };
  session.watch(signal, show);
  addEventListener("hashchange", show, { signal });
  const start = session.may("send") && h("a", { href: "#/threads", className: "button" }, "New");
  return h("aside", {}, h("div", "controls", search, start), h("div", "scroll", list, note, more));
}

/** @type {Page} */
export async function newThread(session, _, signal) {
  if (!session.may("send")) return empty("Choose a thread", "This token cannot start one.");
  /** @type {{ agents: { name: string }[] }} */
  const { agents } = await session.client.call("GET", "/v1/agents", undefined, { signal });
  const ownFirst = agents.toSorted((a, b) => Number(a.name === "demo") - Number(b.name === "demo"));
  const agent = h("select", { ariaLabel: "Agent" }, ...ownFirst.map(({ name }) => h("option", {}, name)));
  const name = h("input", { placeholder: "Name (optional)", ariaLabel: "Name" });
  const group = h("input", { placeholder: "Council group (optional)", ariaLabel: "Council group" });
  /** @param {string} text */
  const start = async (text) => {
    const wish = { agent: agent.value, name: name.value.trim() || undefined, group: group.value.trim() || undefined };
    const id = await session.client.createThread(wish);
    await session.client.send(id, text);
    location.hash = address("threads", id);
    session.refresh();
  };
  const advice = h("p", "muted", "Everything that the agent does is logged, and appears here as it happens.");
  return h("div", "start", h("h1", {}, "Start a thread"), advice, composer("Message", start, agent, name, group));
}
