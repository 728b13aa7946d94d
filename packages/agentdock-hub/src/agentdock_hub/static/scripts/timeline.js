// Draws a session's entries. The stream starts over whenever it reconnects, so an entry may come twice.

import { block, blocks } from "./blocks.js";
import { fill, h, icon } from "./dom.js";
import { clock, cost, count, moment, tokens } from "./format.js";
import { releaseSentence } from "./outcome.js";
import { label, prose } from "./text.js";
import { badge, loading } from "./widgets.js";

const TITLES = { prompt: "Prompt", text: "Assistant", error: "Error" };

export class Timeline {
  element = h("ol.timeline", {}, h("li.placeholder", {}, loading()));
  #items = new Map();
  #drafts = new Map();
  #calls = new Map();
  /** Approvals that have come before their call, by the call's id. */
  #early = new Map();

  add(entries) {
    const page = document.documentElement;
    const following = scrollY > 0 && scrollY + innerHeight >= page.scrollHeight - 80;
    if (!this.#items.size && !this.#drafts.size) {
      fill(this.element, !entries.length && h("li.placeholder.muted", {}, "Nothing has been reported yet."));
    }
    for (const entry of entries) this.#add(entry);
    if (following) scrollTo(0, page.scrollHeight);
  }

  dropDrafts() {
    for (const draft of this.#drafts.values()) draft.remove();
    this.#drafts.clear();
  }

  #add(entry) {
    if (entry.kind === "retraction") this.dropDrafts();
    else if (entry.draft) this.#extendDraft(entry);
    else if (entry.kind === "approval") this.#setApproval(entry);
    else if (!this.#items.has(entry.id)) this.#items.set(entry.id, this.#place(entry));
  }

  #extendDraft(entry) {
    if (this.#drafts.has(entry.id))
      this.#drafts
        .get(entry.id)
        .querySelector(".prose")
        .append(...prose(entry.text));
    else this.#drafts.set(entry.id, this.element.appendChild(item(entry)));
  }

  #place(entry) {
    const call = this.#calls.get(entry.toolCallId);
    if (entry.kind === "result" && call) {
      call.classList.toggle("failed", entry.failed);
      call.querySelector("summary .verdict").replaceChildren(entry.failed ? "Failed" : "");
      return call.querySelector(".opened").appendChild(result(entry));
    }
    const element = this.element.appendChild(item(entry));
    if (entry.kind === "tool") {
      this.#calls.set(entry.toolCallId, element);
      for (const early of this.#early.get(entry.toolCallId) ?? []) {
        element.querySelector(".call").append(early.querySelector(".approval"));
        early.remove();
      }
      this.#early.delete(entry.toolCallId);
    }
    return element;
  }

  #setApproval(entry) {
    const call = this.#calls.get(entry.toolCallId);
    if (!this.#items.has(entry.id)) {
      const strip = h("div.approval");
      this.#items.set(entry.id, strip);
      if (call) call.querySelector(".call").append(strip);
      else {
        const alone = this.element.appendChild(row(entry, "tool", h("div.call", {}, strip)));
        this.#early.set(entry.toolCallId, [...(this.#early.get(entry.toolCallId) ?? []), alone]);
      }
    }
    fill(this.#items.get(entry.id), approval(entry)).dataset.status = entry.outcome.status;
  }
}

function row({ kind, at }, picture, ...content) {
  return h(
    `li.entry.${kind}-entry`,
    {},
    h("span.marker", {}, picture && icon(picture)),
    h("div.body", {}, content),
    picture && clock(at),
  );
}

function item(entry) {
  const text = () => h("div.prose", { dir: "auto" }, prose(entry.text));
  switch (entry.kind) {
    case "reasoning":
      return row(
        entry,
        "reasoning",
        h("details", { open: entry.text.length < 600 }, h("summary", {}, "Reasoning"), text()),
      );
    case "tool":
      return row(entry, "tool", call(entry));
    case "result":
      return row(entry, "tool", result(entry));
    case "usage":
      return row(
        entry,
        null,
        entry.text && [label(entry.text), " · "],
        `${count(tokens(entry.usage))} tokens · `,
        cost(entry.usage),
      );
    case "note":
      return row(entry, "note", text());
    default:
      return row(
        entry,
        entry.kind === "error" ? "warning" : entry.kind,
        h("h3", {}, TITLES[entry.kind]),
        text(),
      );
  }
}

function call({ tool, preview }) {
  const summary = h(
    "summary",
    {},
    h("strong", {}, label(tool)),
    h("code", {}, label(preview.summary)),
    h("span.verdict"),
  );
  const open = preview.blocks.some(({ kind, text }) => kind === "diff" && text.length < 2000);
  return h("div.call", {}, h("details", { open }, summary, h("div.opened", {}, blocks(preview.blocks))));
}

function result({ text, failed }) {
  return block({ label: failed ? "Error" : "Result", kind: "value", text });
}

function approval({ id, tool, outcome }) {
  const { status, decidedBy, decidedAt, reason } = outcome;
  if (status === "pending") {
    return [
      badge(status),
      h("span", {}, label(tool), " waits for a decision."),
      h("a.button.primary", { href: `#/approvals/${id}` }, "Review"),
    ];
  }
  const who = decidedBy && ["by ", h("strong", {}, label(decidedBy))];
  return [
    badge(status),
    h("span", { title: decidedAt && moment(decidedAt) }, who, reason && [who && ": ", prose(reason)]),
    releaseSentence(outcome),
  ];
}
