// A tool call's arguments: its command, its diffs and its other values.

import { h } from "./dom.js";
import { plural } from "./format.js";
import { command, exact, label } from "./text.js";

const PORTION = 30_000;
const SIGNS = { "+": "added", "-": "removed", " ": "kept" };

/** `onwhole` is called when a block that was cut short has been drawn to its end. */
export function blocks(all, onwhole) {
  if (!all.length) return h("p.muted", {}, "The call has no arguments.");
  return h("div.blocks", {}, all.map((each) => block(each, onwhole)));
}

export function block({ label: name, kind, text }, onwhole) {
  if (kind === "value" && text.length <= 120 && !text.includes("\n")) {
    return h("div.argument", {}, h("span", {}, label(name)), h("code", {}, exact(text)));
  }
  const body = h(`pre.${kind}`);
  const figure = h("figure.block", {}, h("figcaption", {}, label(name), extent(kind, text)), body);
  const draw = { value: exact, command, diff: diffLines }[kind];
  let shown = 0;
  // Megabytes at once would freeze the page.
  const more = Object.assign(h("button.more", { type: "button" }), { onclick: finish });
  async function finish() {
    more.onclick = null;
    while (shown < text.length && figure.isConnected) {
      extend();
      await new Promise(requestAnimationFrame);
    }
    onwhole?.();
  }
  function extend() {
    const end = shown + PORTION + (text.codePointAt(shown + PORTION - 1) > 0xffff ? 1 : 0);
    // A line of a diff that was cut goes on under the same sign.
    const lineStart = shown && text.lastIndexOf("\n", shown - 1) + 1;
    const sign = kind === "diff" && lineStart < shown && text[shown] !== "\n" ? text[lineStart] : "";
    body.append(h("span.portion", {}, draw(sign + text.slice(shown, end))));
    shown = end;
    more.textContent = `Show the rest: ${plural(text.length - shown, "character")} not shown yet`;
    if (shown >= text.length) more.remove();
  }
  figure.append(more);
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
