// Numbers and times, for people.

import { h } from "./dom.js";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const cents = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const fractions = new Intl.NumberFormat("en", {
  style: "currency",
  currency: "USD",
  maximumSignificantDigits: 2,
});
const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const days = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
  ["second", 1],
];
/** In the order of a usage report's rows. */
export const FIGURES = [
  "calls",
  "unpricedCalls",
  "inputTokens",
  "outputTokens",
  "cacheReadTokens",
  "cacheWriteTokens",
  "cost",
];

let skew = 0;

export const count = (number) => compact.format(number);
export const plural = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const dollars = (amount) => (amount > 0 && amount < 0.01 ? fractions : cents).format(amount);
export const day = (date) => days.format(new Date(date));
export const tokens = (usage) =>
  usage.inputTokens + usage.outputTokens + usage.cacheReadTokens + usage.cacheWriteTokens;

export function total(usages) {
  return Object.fromEntries(
    FIGURES.map((name) => [name, usages.reduce((sum, each) => sum + each[name], 0)]),
  );
}

/** An unknown price is never shown as zero, and a sum that leaves anything out says so. */
export function cost(usage) {
  if (!usage.calls) return "–";
  if (!usage.unpricedCalls) return dollars(usage.cost);
  const title = `Some or all of the cost of ${plural(usage.unpricedCalls, "call")} is unknown.`;
  if (!usage.cost) return h("span.unpriced", { title }, "Unpriced");
  return h("span", { title }, `≥ ${dollars(usage.cost)}`);
}

/** Such as "3m ago", kept up to date by `setClock`. */
export const ago = (time) => h("time.ago", { datetime: time, title: moment(time) }, distance(time));
export const clock = (time) =>
  h("time", { datetime: time, title: moment(time) }, new Date(time).toLocaleTimeString());
export const moment = (time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

/** Changes expire by the hub's clock, which the reviewer's may not match. */
export function setClock(seconds) {
  skew = seconds * 1000 - Date.now();
  for (const time of document.querySelectorAll("time.ago")) time.textContent = distance(time.dateTime);
}

function distance(time) {
  const seconds = (new Date(time) - Date.now() - skew) / 1000;
  if (seconds > -10 && seconds < 1) return "just now";
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size);
  return relative.format(Math.trunc(seconds / size), unit);
}
