import { h, svg } from "./dom.js";
import { clock } from "./format.js";

const [WIDTH, LEFT, TOP, BOTTOM] = [520, 56, 10, 130];
const LEAST_SPAN_MS = 30_000;

/**
 * Lines over time, from zero up. A value that is not a number leaves a gap.
 * @param {string} title @param {(value: number) => string} format
 * @param {Record<string, { ms: number, value: number }[]>} series
 */
export function plot(title, format, series) {
  const points = Object.values(series).flat();
  const end = points.at(-1)?.ms ?? Date.now();
  const start = Math.min(points[0]?.ms ?? end, end - LEAST_SPAN_MS);
  const most = Math.max(0, ...points.map(({ value }) => value || 0)) || 1;
  const unit = 10 ** Math.floor(Math.log10(most));
  const ceiling = unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= most) ?? 10);
  /** @param {number} ms */
  const x = (ms) => LEFT + ((WIDTH - LEFT - 2) * (ms - start)) / (end - start);
  /** @param {number} value */
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / ceiling;

  const picture = svg("svg", { viewBox: `0 0 ${WIDTH} ${BOTTOM + 20}`, role: "img", "aria-label": title });
  for (const level of [0, ceiling / 2, ceiling]) {
    picture.append(
      svg("path", { class: "rule", d: `M${LEFT} ${y(level)}H${WIDTH}` }),
      svg("text", { x: LEFT - 8, y: y(level) + 4, "text-anchor": "end" }, format(level)),
    );
  }
  picture.append(
    svg("text", { x: LEFT, y: BOTTOM + 17 }, clock(start)),
    svg("text", { x: WIDTH, y: BOTTOM + 17, "text-anchor": "end" }, clock(end)),
  );
  const caption = h("figcaption", {}, h("b", {}, title));
  Object.entries(series).forEach(([name, line], rank) => {
    const steps = line.map(({ ms, value }, index) => {
      const pen = Number.isFinite(line[index - 1]?.value) ? "L" : "M";
      return Number.isFinite(value) ? `${pen}${x(ms)} ${y(value)}h0` : "";
    });
    picture.append(svg("path", { class: `line series-${rank}`, d: steps.join("") }));
    const last = line.at(-1)?.value ?? Number.NaN;
    caption.append(h("span", `series-${rank}`, `${name} ${Number.isFinite(last) ? format(last) : "–"}`));
  });
  return h("figure", "card plot", caption, picture);
}
