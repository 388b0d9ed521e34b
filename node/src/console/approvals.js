// The calls that wait for a person.

/** @import { Escalation } from "../../../wire/typescript/src/api.ts" */
/** @import { Page, Session } from "./session.js" */
import { address, badge, button, empty, h } from "./dom.js";
import { call } from "./format.js";

/** @param {Session} session @param {string} id @param {HTMLInputElement} [reason] */
export function verdict(session, id, reason) {
  if (!session.may("approve")) return badge("waiting", "warn");
  /** @param {"approve" | "deny"} answer */
  const give = (answer) => async () => {
    await session.client[answer](id, reason?.value.trim() || undefined);
    await session.refresh();
  };
  const buttons = [button("Deny", "danger", give("deny")), button("Approve", "primary", give("approve"))];
  return h("div", "controls", reason, ...buttons);
}

/** @type {Page} */
export function approvals(session, _, signal) {
  if (!session.may("approve")) return empty("Approvals", "This token lacks the scope approve.");
  const none = empty("Nothing waits for you", "A call appears here when its agent's policy says to escalate it.");
  const page = h("div", "sheet narrow", h("h1", {}, "Approvals"), none);
  /** @type {Map<string, HTMLElement>} */
  const cards = new Map();
  // New cards go last and settled ones stay, so that no other call's button moves under the pointer.
  session.watch(signal, () => {
    const pending = new Map(session.escalations.map((escalation) => [escalation.escalationId, escalation]));
    for (const [id, escalation] of pending) {
      if (!cards.has(id)) cards.set(id, page.appendChild(card(session, escalation)));
    }
    for (const [id, shown] of cards) shown.inert = !pending.has(id);
    none.hidden = cards.size > 0;
  });
  return page;
}

/** @param {Session} session @param {Escalation} escalation */
function card(session, escalation) {
  const { escalationId, threadId, agent, rule, expiresMs } = escalation;
  const where = h("b", {}, `${agent} in `, h("a", { href: address("threads", threadId) }, session.title(threadId)));
  const reason = h("input", { placeholder: "Reason (optional)", ariaLabel: "Reason" });
  return h(
    "section",
    "card work approval",
    h("header", {}, where, h("small", {}, `${rule} · expires ${new Date(expiresMs).toLocaleString()}`)),
    h("pre", {}, call(escalation)),
    h("footer", {}, verdict(session, escalationId, reason)),
  );
}
