// Signing in, the frame around the pages, and which page an address names.

/** @import { Page } from "./session.js" */
import { approvals } from "./approvals.js";
import { cluster } from "./cluster.js";
import { council } from "./council.js";
import { act, empty, explain, h } from "./dom.js";
import { Session } from "./session.js";
import { thread } from "./thread.js";
import { newThread, threadList } from "./threads.js";

const TOKEN = "fascicle-token";

/** @type {Map<string, Page>} */
const PAGES = new Map(Object.entries({ threads: thread, approvals, council, cluster }));

const brand = () => h("div", "brand", h("img", { src: "assets/node/src/console/icon.svg", alt: "" }), "Fascicle");

/** Moves a link's token from the address bar into this tab's storage. */
function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return false;
  history.replaceState(null, "", location.pathname);
  sessionStorage.setItem(TOKEN, token);
  return true;
}

/** @param {string} [why] */
function askForToken(why) {
  const token = h("input", { type: "password", ariaLabel: "Token", placeholder: "Token", autocomplete: "off" });
  const submit = h("button", "primary", "Sign in");
  const advice = h("p", {}, "Open the link that ", h("code", {}, "fascicle console"), " prints, or paste a token.");
  const form = h("form", "sign-in card", brand(), advice, why && h("p", "error", why), token, submit);
  form.onsubmit = (event) => {
    event.preventDefault();
    act(submit, async () => {
      await Session.open(token.value);
      sessionStorage.setItem(TOKEN, token.value);
      location.reload();
    });
  };
  document.body.replaceChildren(form);
  token.focus();
}

/** @param {Session} session @param {AbortSignal} signal */
function show(session, signal) {
  const pending = h("span", "badge warn");
  const links = [...PAGES.keys()].map((page) => h("a", { href: `#/${page}` }, page, page === "approvals" && pending));
  const signOut = () => {
    sessionStorage.removeItem(TOKEN);
    location.reload();
  };
  const holder = h("span", "muted", session.holder.name ?? session.holder.id);
  const bar = h(
    "header",
    "bar",
    brand(),
    h("nav", {}, ...links),
    holder,
    h("button", { onclick: signOut }, "Sign out"),
  );
  const [trouble, main] = [h("div", { className: "trouble", role: "status" }), h("main")];
  document.body.replaceChildren(bar, trouble, threadList(session, signal), main);
  session.watch(signal, () => {
    const count = session.escalations.length;
    pending.textContent = count ? String(count) : "";
    document.title = count ? `(${count}) Fascicle` : "Fascicle";
    trouble.textContent = session.trouble ? explain(session.trouble) : "";
  });

  let visit = new AbortController();
  const navigate = async () => {
    visit.abort();
    visit = new AbortController();
    const left = visit.signal;
    const [, name = "threads", id = ""] = location.hash.split("/");
    for (const link of links) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
    document.body.dataset.page = name;
    main.replaceChildren();
    try {
      const open = (name === "threads" && !id ? newThread : PAGES.get(name)) ?? (() => empty("There is no such page"));
      const page = await open(session, decodeURIComponent(id), left);
      if (left.aborted) return;
      main.replaceChildren(page);
      page.querySelector("textarea")?.focus();
    } catch (error) {
      if (!left.aborted) main.replaceChildren(empty("Cannot show this page", explain(error)));
    }
  };
  addEventListener("hashchange", navigate, { signal });
  signal.addEventListener("abort", () => visit.abort());
  navigate();
}

takeToken();
addEventListener("hashchange", () => takeToken() && location.reload());
const token = sessionStorage.getItem(TOKEN);
if (token) {
  const signedIn = new AbortController();
  try {
    const session = await Session.open(token);
    await session.refresh();
    show(session, signedIn.signal);
    throw await session.run();
  } catch (error) {
    signedIn.abort();
    askForToken(explain(error));
  }
} else {
  askForToken();
}
