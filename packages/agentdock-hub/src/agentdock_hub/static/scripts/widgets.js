// Pieces that several pages use.

import { get } from "./api.js";
import { fill, h, icon } from "./dom.js";
import { label } from "./text.js";

export const STATUSES = {
  running: "Running",
  waiting: "Needs approval",
  idle: "Idle",
  done: "Done",
  failed: "Failed",
  stopped: "Stopped",
  terminated: "Terminated",
  orphaned: "Orphaned",
};
const OUTCOMES = { pending: "Pending", approved: "Approved", rejected: "Rejected", expired: "Expired" };

export const badge = (status) => h(`span.badge.${status}`, {}, STATUSES[status] ?? OUTCOMES[status]);
export const notice = (tone, ...content) =>
  h(`div.notice.${tone}`, { role: "alert" }, icon("warning"), h("div", {}, content));
export const heading = (title, about) => h("header.heading", {}, h("h1", {}, title), h("p", {}, about));
export const loading = () =>
  h(
    "div.loading",
    { role: "status", "aria-label": "Loading" },
    [1, 2, 3, 4].map(() => h("i")),
  );
/** An attached agent's default namespace has no name. */
export const projectName = (project) => project.replace(/^([^:]*):$/, "$1");
export const project = (name) => label(projectName(name));

export function facts(pairs) {
  return h(
    "dl.facts",
    {},
    pairs.filter(Boolean).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}

export function empty(picture, title, ...more) {
  return h("div.empty", {}, h("span.picture", {}, icon(picture)), h("h2", {}, title), more);
}

/** Draws a failure into `element` if that has nothing better to show. The shell reports an outage. */
export function failureIn(element) {
  return (error) => {
    if (!element.querySelector(".loading")) return;
    const missing = error.code === "not_found" || error.code === "invalid_request";
    const about = missing
      ? "It doesn't exist, or belongs to a project that you can't see."
      : `${error.message} Trying again…`;
    fill(
      element,
      empty("warning", missing ? "Nothing at this address" : "This couldn't be loaded", h("p", {}, about)),
    );
  };
}

/** A menu whose first choice is `any`. A value from the address stays, even if it isn't on offer. */
export function menu(name, any, value, onchange) {
  const element = h("select", { "aria-label": name, onchange: () => onchange(element.value) });
  element.offer = (choices) => {
    const current = element.options.length ? element.value : value;
    const all = new Map([["", any], ...(current ? [[current, current]] : []), ...choices]);
    fill(
      element,
      [...all].map(([key, text]) => h("option", { value: key, selected: key === (current ?? "") }, text)),
    );
    return element;
  };
  return element.offer([]);
}

/** The menu of projects. `onload` gets them all, with the values that their sessions have. */
export function projectMenu(value, onchange, onload = () => {}) {
  const element = menu("Project", "All projects", value, onchange);
  const load = () =>
    get("projects").then(
      (projects) => {
        element.offer(projects.map(({ name }) => [name, projectName(name)]));
        onload(projects);
      },
      () => setTimeout(() => element.isConnected && load(), 2000),
    );
  load();
  return element;
}

export function segments(name, choices, value, onchange) {
  const buttons = Object.entries(choices).map(([key, text]) => {
    function onclick(event) {
      for (const button of buttons) button.ariaPressed = button === event.currentTarget;
      onchange(key);
    }
    return h("button", { type: "button", "aria-pressed": String(key === value), onclick }, text);
  });
  return h("div.segments", { role: "group", "aria-label": name }, buttons);
}

/** Steps through a list by its cursors. */
export class Pager {
  #cursors = [];
  #next = null;

  constructor(onturn) {
    const button = (text, step) =>
      h("button", { type: "button", onclick: () => (step(), this.update(null), onturn()) }, text);
    this.previous = button("Previous", () => this.#cursors.pop());
    this.following = button("Next", () => this.#cursors.push(this.#next));
    this.place = h("span");
    this.element = h(
      "nav.pager",
      { "aria-label": "Pages", hidden: true },
      this.place,
      this.previous,
      this.following,
    );
  }

  get cursor() {
    return this.#cursors.at(-1);
  }

  reset() {
    this.#cursors = [];
  }

  update(next) {
    this.#next = next;
    this.previous.disabled = !this.cursor;
    this.following.disabled = !next;
    this.place.textContent = `Page ${this.#cursors.length + 1}`;
    this.element.hidden = !this.cursor && !next;
  }
}
