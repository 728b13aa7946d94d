// What surrounds every page: navigation, the reviewer, and news of trouble.

import { post } from "./api.js";
import { forgetReasons } from "./decision.js";
import { fill, h, icon, painter } from "./dom.js";
import { setClock } from "./format.js";
import { showShortcuts } from "./keyboard.js";
import { label } from "./text.js";
import { notice, projectName } from "./widgets.js";

const SECTIONS = { sessions: "Sessions", approvals: "Approvals", usage: "Usage" };

export const brand = () =>
  h("div.brand", {}, h("img", { src: "icon.svg", alt: "" }), h("span", {}, "Agentdock"));

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem("agentdock-theme") ?? "";
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  if ((localStorage.getItem("agentdock-theme") ?? system) !== system)
    localStorage.removeItem("agentdock-theme");
  else localStorage.setItem("agentdock-theme", system === "dark" ? "light" : "dark");
  applyTheme();
}

export class Shell {
  main = h("main", { tabindex: -1 });
  #pending = h("span.count", { hidden: true });
  #notices = h("div.notices");
  #warn = painter(this.#notices, (all) => all.map(([tone, text]) => notice(tone, text)));

  constructor({ reviewer, canSignOut }) {
    this.links = Object.entries(SECTIONS).map(([name, title], index) =>
      h(
        "a",
        { href: `#/${name}`, "aria-keyshortcuts": index + 1 },
        icon(name),
        title,
        name === "approvals" && this.#pending,
      ),
    );
    const tool = (title, picture, onclick) =>
      h("button.quiet", { type: "button", title, "aria-label": title, onclick }, picture);
    const signOut = () =>
      post("sign-out").then(
        () => (forgetReasons(), location.reload()),
        (error) => this.fail(error),
      );
    const account = h(
      "div.account",
      {},
      h("span.name", { title: reviewer }, label(reviewer)),
      tool("Keyboard shortcuts", "?", showShortcuts),
      tool("Switch between light and dark", icon("theme"), switchTheme),
      canSignOut && tool("Sign out", icon("leave"), signOut),
    );
    const sidebar = h(
      "header.sidebar",
      {},
      brand(),
      h("nav", { "aria-label": "Sections" }, this.links),
      account,
    );
    fill(document.body, h("div.shell", {}, sidebar, h("div.content", {}, this.#notices, this.main)));
  }

  enter(section) {
    for (const link of this.links) link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
    document.title = `${SECTIONS[section] ?? "Not found"} · Agentdock`;
  }

  update({ now, pending, morePending, catchingUp, failing }) {
    setClock(now);
    this.#pending.hidden = !pending;
    this.#pending.textContent = `${pending}${morePending ? "+" : ""}`;
    const names = (projects) => projects.map(projectName).join(", ");
    this.#warn(
      [
        failing.length && [
          "bad",
          `Runs of ${names(failing)} couldn't be read or resumed. The hub's log says why.`,
        ],
        catchingUp.length && [
          "caution",
          `Still reading the runs of ${names(catchingUp)}, so some are missing here.`,
        ],
      ].filter(Boolean),
    );
  }

  fail(error) {
    this.#warn([["bad", `${error.message} What you see may be out of date. Trying again…`]]);
  }
}
