// A tool call's arguments: its command, its diffs and its other values.

import { h } from "./dom.js";
import { plural } from "./format.js";
import { command, exact, label } from "./text.js";

const PORTION = 30_000;
const SIGNS = { "+": "added", "-": "removed", " ": "kept" };

export function blocks(all) {
  if (!all.length) return h("p.muted", {}, "The call has no arguments.");
  return h("div.blocks", {}, all.map(block));
}

export function block({ label: name, kind, text }) {
  if (kind === "value" && text.length <= 120 && !text.includes("\n")) {
    return h("div.argument", {}, h("span", {}, label(name)), h("code", {}, exact(text)));
  }
  const body = h(`pre.${kind}`);
  const figure = h("figure.block", {}, h("figcaption", {}, label(name), extent(kind, text)), body);
  const draw = { value: exact, command, diff: diffLines }[kind];
  let shown = 0;
  // Megabytes at once would freeze the page.
  const more = h("button.more", { type: "button", onclick: extend });
  function extend() {
    const end = shown + PORTION + (text.codePointAt(shown + PORTION - 1) > 0xffff ? 1 : 0);
    // A line of a diff that was cut goes on under the same sign.
    const lineStart = shown && text.lastIndexOf("\n", shown - 1) + 1;
    const sign = kind === "diff" && lineStart < shown && text[shown] !== "\n" ? text[lineStart] : "";
    body.append(h("span", {}, draw(sign + text.slice(shown, end))));
    shown = end;
    more.textContent = `Show more: ${plural(text.length - shown, "character")} not shown yet`;
    shown < text.length ? body.after(more) : more.remove();
  }
  extend();
  return figure;
}

function extent(kind, text) {
  const lines = text.split("\n");
  if (kind !== "diff") return lines.length > 1 && h("span.extent", {}, plural(lines.length, "line"));
  const signed = (sign) => lines.filter((line) => line[0] === sign).length;
  return h("span.extent", {}, h("span.plus", {}, `+${signed("+")}`), h("span.minus", {}, `−${signed("-")}`));
}

function diffLines(text) {
  const lines = text.split("\n").filter(Boolean);
  return lines.map((line) =>
    h(`span.line.${SIGNS[line[0]]}`, {}, h("b", {}, line[0]), h("span", {}, exact(line.slice(1)))),
  );
}
