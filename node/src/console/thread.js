// One thread, live.

/** @import { Entry, Mode } from "../../../wire/typescript/src/entries.ts" */
/** @import { Page, Session } from "./session.js" */
import { address, badge, button, composer, explain, h, patch, scroller, stat } from "./dom.js";
import { count, dollars, title } from "./format.js";
import { Transcript } from "./transcript.js";

/** A longer log opens at this many entries from its end. */
export const RECENT = 5000;

const MODES = { queue: "Queue", steer: "Steer", followUp: "Follow up", interrupt: "Interrupt" };

/** @type {(...parts: [...Parameters<Page>, whole?: boolean]) => Promise<HTMLElement>} */
export async function thread(session, id, signal, whole = false) {
  const { client } = session;
  const info = await client.thread(id, { signal });
  const after = whole ? 0 : Math.max(0, info.seq - RECENT);
  const [transcript, stats, reading] = [new Transcript(session), h("div", "stats"), new AbortController()];
  signal.addEventListener("abort", () => reading.abort());

  const modes = Object.entries(MODES).map(([value, label]) => h("option", { value }, label));
  const mode = h("select", { ariaLabel: "What a message does while the agent runs" }, ...modes);
  const cancel = button("Cancel", "danger", () => client.cancel(id));
  /** @param {string} content */
  const send = (content) =>
    client.send(id, { content, mode: /** @type {Mode} */ (mode.hidden ? "queue" : mode.value) });
  const box = composer("Message", send, mode, cancel);

  let [connected, frame] = [true, 0];
  const show = () => {
    frame = 0;
    const { running, bill } = transcript;
    const closed = info.closed || transcript.closed;
    const state = running.size ? badge("running", "live") : badge(transcript.held ? "held" : "idle");
    const about = bill.estimated ? "≈" : "";
    const cost = bill.unpriced && !bill.usd ? "unpriced" : `${about}${dollars(bill.usd)}${bill.unpriced ? "+" : ""}`;
    const figures = [
      stat("Model calls", count(bill.calls)),
      stat("Tokens in", about + count(bill.in)),
      stat("Tokens out", about + count(bill.out)),
      stat(after ? "Cost of those shown" : "Cost", cost),
    ];
    // With no bill there are no figures: a token may be kept from seeing them, and zero would be wrong.
    patch(stats, [
      closed ? badge("closed") : connected ? state : badge("disconnected", "bad"),
      ...(bill.calls ? figures : []),
    ]);
    cancel.hidden = mode.hidden = running.size === 0;
    box.hidden = closed || !info.agent || !session.may("send");
  };
  const changed = () => {
    if (!frame) frame = requestAnimationFrame(show);
  };
  /** @param {boolean} is */
  const onConnection = (is) => {
    connected = is;
    changed();
  };
  follow(session, id, transcript.element, { after, signal: reading.signal, onConnection }, (entry) => {
    transcript.add(entry);
    changed();
  });
  show();

  const earlier = button(`Show ${count(after)} earlier entries`, "", async () => {
    const longer = await thread(session, id, signal, true);
    reading.abort();
    page.replaceWith(longer);
  });
  if (after) transcript.element.append(earlier);
  const group = info.group && h("a", { href: address("council", info.group) }, `Council ${info.group}`);
  const facts = h("small", "facts", h("span", {}, info.agent ?? "no agent"), info.name && h("code", {}, id), group);
  const head = h("header", {}, h("div", "title", h("h1", {}, title(info)), facts), stats);
  /** @type {HTMLElement} */
  const page = h("div", "log", head, scroller(transcript.element), box);
  return page;
}

/**
 * Gives `show` each entry of a log for as long as the page is open. A failure becomes the last row of `list`.
 * @param {Session} session @param {string} id @param {HTMLElement} list
 * @param {import("../../../wire/typescript/src/api.ts").FollowOptions} options @param {(entry: Entry) => void} show
 */
export async function follow(session, id, list, options, show) {
  try {
    for await (const entry of session.client.follow(id, { ...options, patienceMs: Infinity })) show(entry);
  } catch (error) {
    if (!options.signal?.aborted) list.append(h("div", "note error", explain(error)));
  }
}
