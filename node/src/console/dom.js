// The only way in which the console makes elements. A string becomes a text node, so no text is ever markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag @param {string | Partial<HTMLElementTagNameMap[K]>} [properties] A string is its classes.
 * @param {Child[]} children
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {(Node | string)[]} children */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/**
 * Makes `rows` the children of `parent`. Those that have not changed stay, with their focus and selection.
 * @param {Element} parent @param {Element[]} rows
 */
export function patch(parent, rows) {
  const old = [...parent.children];
  rows.forEach((row, index) => {
    if (!old[index]) parent.append(row);
    else if (!old[index].isEqualNode(row)) old[index].replaceWith(row);
  });
  for (const row of old.slice(rows.length)) row.remove();
}

/** @param {string} text @param {"" | "good" | "warn" | "bad" | "live"} [tone] */
export const badge = (text, tone = "") => h("span", `badge ${tone}`, text);

/** @param {string} title @param {Child[]} advice */
export const empty = (title, ...advice) => h("div", "empty", h("h2", {}, title), h("p", {}, ...advice));

/** @param {string} label @param {Child} value */
export const stat = (label, value) => h("div", "stat", h("small", {}, label), h("b", {}, value));

/** @param {string} page @param {string} id */
export const address = (page, id) => `#/${page}/${encodeURIComponent(id)}`;

/** @param {unknown} error */
export const explain = (error) => (error instanceof Error ? error.message : String(error));

/**
 * Runs what a button does. The button is off meanwhile, and a failure is shown until it is dismissed.
 * @param {HTMLButtonElement} control @param {() => Promise<unknown>} work
 */
export async function act(control, work) {
  if (control.disabled) return;
  control.disabled = true;
  document.querySelector(".toast")?.remove();
  try {
    await work();
  } catch (error) {
    const dismiss = h("button", { onclick: () => toast.remove() }, "Dismiss");
    const toast = h("div", { className: "toast", role: "alert" }, explain(error), dismiss);
    document.body.append(toast);
  } finally {
    control.disabled = false;
  }
}

/** @param {string} label @param {string} className @param {() => Promise<unknown>} work */
export function button(label, className, work) {
  const control = h("button", { type: "button", className }, label);
  control.onclick = () => act(control, work);
  return control;
}

/**
 * A box whose text is sent with Enter, and is kept if that fails.
 * @param {string} label @param {(text: string) => Promise<unknown>} send @param {Child[]} controls
 */
export function composer(label, send, ...controls) {
  const text = h("textarea", { placeholder: label, ariaLabel: label, rows: 2 });
  const submit = button("Send", "primary", async () => {
    const typed = text.value;
    if (!typed.trim()) return;
    await send(typed);
    if (text.value.startsWith(typed)) text.value = text.value.slice(typed.length);
  });
  text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit.click();
  };
  return h("div", "composer", text, h("div", "controls", ...controls, submit));
}

/** A pane that keeps the end of `content` in view, until its reader scrolls up. @param {HTMLElement} content */
export function scroller(content) {
  const pane = h("div", "scroll", content);
  let [pinned, top] = [true, 0];
  pane.onscroll = () => {
    pinned = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40 || (pinned && pane.scrollTop >= top);
    top = pane.scrollTop;
  };
  new ResizeObserver(() => pinned && pane.scrollTo(0, pane.scrollHeight)).observe(content);
  return pane;
}
