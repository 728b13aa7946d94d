// Stacked columns, one for each day.

import { h } from "./dom.js";
import { day } from "./format.js";
import { label } from "./text.js";

const STEPS = 4;

export const swatch = (colour) => h(`i.swatch.series-${colour}`);

/** Each column has a `day` and a `usage` for each of `series`. `size` measures a usage, and `describe` shows one. */
export function chart({ title, columns, series, size, describe, tick }) {
  const sum = (column) => column.usages.reduce((all, usage) => all + size(usage), 0);
  const step = roundStep(Math.max(...columns.map(sum)) / STEPS);
  const every = Math.ceil(columns.length / 7);

  function bar(column, index) {
    const used = series
      .map((each, place) => ({ ...each, usage: column.usages[place] }))
      .filter(({ usage }) => usage.calls);
    const lines = used.map(({ name, colour, usage }) =>
      h("div", {}, swatch(colour), label(name), h("b", {}, describe(usage))),
    );
    const pieces = used.map(({ colour, usage }) =>
      h(`i.series-${colour}`, { style: { height: `${(100 * size(usage)) / step / STEPS}%` } }),
    );
    const last = index === columns.length - 1;
    return h(
      `div.column.${index < columns.length / 2 ? "early" : "late"}`,
      { role: "listitem", tabindex: last ? 0 : -1 },
      h("div.stack", {}, pieces),
      (columns.length - 1 - index) % every === 0 &&
        h("span.date", { "aria-hidden": "true" }, day(column.day)),
      h(
        "div.tip",
        {},
        h("strong", {}, day(column.day)),
        lines.length ? lines : h("div", {}, "No model calls"),
      ),
    );
  }

  function onkeydown({ key, target }) {
    ({ ArrowLeft: target.previousElementSibling, ArrowRight: target.nextElementSibling })[key]?.focus();
  }

  const grid = Array.from({ length: STEPS + 1 }, (_, index) =>
    h("div", {}, h("span", {}, tick(step * (STEPS - index)))),
  );
  return h(
    "div.chart",
    {},
    h("div.grid", { "aria-hidden": "true" }, grid),
    h("div.columns", { role: "list", "aria-label": title, onkeydown }, columns.map(bar)),
  );
}

function roundStep(least) {
  if (!least) return 1;
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 1.5, 2, 3, 4, 5, 8, 10].find((factor) => factor * power >= least);
}
