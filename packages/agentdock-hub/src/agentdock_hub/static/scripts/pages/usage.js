// Tokens and cost by day, model and project.

import { get, poll } from "../api.js";
import { chart, swatch } from "../chart.js";
import { h, painter } from "../dom.js";
import { FIGURES, cost, count, dollars, plural, tokens, total } from "../format.js";
import { label } from "../text.js";
import {
  empty,
  failureIn,
  heading,
  loading,
  notice,
  projectMenu,
  projectName,
  segments,
} from "../widgets.js";

const COLOURS = 6;
const DAY = 86_400_000;
const MEASURES = {
  cost: { title: "Cost", size: (usage) => usage.cost, describe: cost, tick: dollars },
  tokens: { title: "Tokens", size: tokens, describe: (usage) => count(tokens(usage)), tick: count },
};

export function usagePage({ query, signal, remember }) {
  const body = h("div.usage", {}, h("div.card", {}, loading()));
  const paint = painter(body, draw);
  const load = () => get("usage", { project: query.project, days: query.days });
  const reload = poll(signal, load, (report) => paint({ report, ...query }), failureIn(body));
  const set = (name) => (value) => {
    query[name] = value;
    remember("usage", query);
    reload();
  };
  const toolbar = h(
    "div.toolbar",
    {},
    segments("Period", { 7: "7 days", 30: "30 days", 90: "90 days" }, query.days ?? "30", set("days")),
    segments("Measure", { cost: "Cost", tokens: "Tokens" }, query.measure ?? "cost", set("measure")),
    segments("Split", { model: "By model", project: "By project" }, query.by ?? "model", set("by")),
    projectMenu(query.project, set("project")),
  );
  return [heading("Usage", "Tokens and their cost at list prices. Days are in UTC."), toolbar, body];
}

function draw({ report, measure: measureName, by }) {
  const rows = report.months.flatMap(rowsOf).filter(({ day }) => day >= report.first);
  if (!rows.length) {
    const about = h("p", {}, "Tokens and cost appear here once an agent has called a model.");
    return h("div.card", {}, empty("usage", "No usage in this period", about));
  }
  const measure = measureName === "tokens" ? MEASURES.tokens : MEASURES.cost;
  const split = by === "project" ? "project" : "model";
  const groups = { model: ranked(rows, "model", measure), project: ranked(rows, "project", measure) };
  const all = sum(rows);
  const unpriced = groups.model
    .filter(({ usage }) => usage.unpricedCalls)
    .map(({ name }, index) => [index > 0 && ", ", label(name)]);
  return [
    tiles(all),
    unpriced.length > 0 &&
      notice(
        "plain",
        `Some or all of the cost of ${plural(all.unpricedCalls, "call")} is unknown, and left out: `,
        unpriced,
        ".",
      ),
    daily(report, rows, groups[split], split, measure),
    h(
      "div.breakdowns",
      {},
      Object.entries(groups).map(([field, each]) => breakdown(field, each, measure, field === split)),
    ),
  ];
}

function rowsOf({ project, month, rows }) {
  return rows.map(([day, model, ...figures]) => ({
    project: projectName(project),
    day: `${month}-${String(day).padStart(2, "0")}`,
    model,
    usage: Object.fromEntries(FIGURES.map((name, index) => [name, figures[index]])),
  }));
}

const sum = (rows) => total(rows.map(({ usage }) => usage));

/** The largest first. Those that get no colour of their own share the last. */
function ranked(rows, field, { size }) {
  return [...Map.groupBy(rows, (row) => row[field])]
    .map(([name, own]) => ({ name, usage: sum(own) }))
    .sort((one, other) => size(other.usage) - size(one.usage) || one.name.localeCompare(other.name))
    .map((group, index) => ({ ...group, colour: Math.min(index, COLOURS) }));
}

function tiles(usage) {
  const read = usage.inputTokens + usage.cacheReadTokens + usage.cacheWriteTokens;
  const figures = [
    ["Cost", cost(usage)],
    ["Tokens", count(tokens(usage))],
    ["Model calls", usage.calls.toLocaleString("en")],
    ["Input from cache", read ? `${Math.round((100 * usage.cacheReadTokens) / read)}%` : "–"],
  ];
  return h(
    "dl.tiles",
    {},
    figures.map(([name, value]) => h("div.card", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}

function daily({ first, last }, rows, groups, field, measure) {
  const colours = new Map(groups.map(({ name, colour }) => [name, colour]));
  const series = groups
    .slice(0, COLOURS + 1)
    .map((group) => (group.colour < COLOURS ? group : { ...group, name: "Others" }));
  const cells = Map.groupBy(rows, (row) => `${row.day} ${colours.get(row[field])}`);
  const columns = Array.from({ length: (new Date(last) - new Date(first)) / DAY + 1 }, (_, index) => {
    const day = new Date(Date.parse(first) + index * DAY).toISOString().slice(0, 10);
    return { day, usages: series.map(({ colour }) => sum(cells.get(`${day} ${colour}`) ?? [])) };
  });
  const title = `${measure.title} by day`;
  const legend = h(
    "div.legend",
    {},
    series.map(({ name, colour }) => h("span", {}, swatch(colour), label(name))),
  );
  return h(
    "section.card",
    {},
    h("header", {}, h("h2", {}, title), legend),
    chart({ ...measure, title, columns, series }),
  );
}

function breakdown(field, groups, { size }, coloured) {
  const largest = size(groups[0].usage) || 1;
  const row = ({ name, usage, colour }) => {
    const share = h(`i.series-${coloured ? colour : COLOURS}`, {
      style: { width: `${(100 * size(usage)) / largest}%` },
    });
    const figures = [usage.calls.toLocaleString("en"), count(tokens(usage)), cost(usage)];
    return h(
      "tr",
      {},
      h("td", {}, label(name), h("div.share", {}, share)),
      figures.map((figure) => h("td.number", {}, figure)),
    );
  };
  const titles = [
    h("th", {}, field === "model" ? "Model" : "Project"),
    ["Calls", "Tokens", "Cost"].map((title) => h("th.number", {}, title)),
  ];
  const table = h(
    "table",
    { "aria-label": `By ${field}` },
    h("thead", {}, h("tr", {}, titles)),
    h("tbody", {}, groups.map(row)),
  );
  return h("section.card", {}, table);
}
