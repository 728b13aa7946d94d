// Text from models and tools, shown so that no character can hide or reorder another.

import { h } from "./dom.js";

const UNSEEN = /((?:(?![ \n\t])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])+)/u;
// Prose keeps what emoji and other scripts need, such as joiners.
const UNSEEN_IN_PROSE = /((?:(?![\n\r\t])[\p{Cc}\u202a-\u202e\u2066-\u2069\u{e0000}-\u{e007f}])+)/u;
const NOTABLE = /(\n|[^\0-\x7f]+)/u;

export const exact = (text) => marked(text, UNSEEN, codePoints);
export const prose = (text) => marked(text, UNSEEN_IN_PROSE, codePoints);
/** For a name or summary, on one line. */
export const label = (text) => h("bdi", {}, exact(text.replaceAll("\n", " ↵ ")));

/** In a command, a new line may pass for a wrapped one, and a letter of another alphabet for a Latin one. */
export function command(text) {
  const mark = (run) =>
    run === "\n" ? h("span.break", {}, run) : h("span.foreign", { title: "Not ASCII" }, run);
  return exact(text).map((piece) => (typeof piece === "string" ? marked(piece, NOTABLE, mark) : piece));
}

export const hasUnseen = (text) => UNSEEN.test(text.replaceAll("\r\n", "\n"));

function marked(text, pattern, mark) {
  return text.split(pattern).map((piece, index) => (index % 2 ? mark(piece) : piece));
}

function codePoints(run) {
  const names = [...run].map(
    (each) => `U+${each.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`,
  );
  return h("span.unseen", { title: "Invisible or control characters" }, names.join(" "));
}
