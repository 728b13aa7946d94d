// Starts the page, and routes by the address's fragment.

import { access, get, poll, withQuery } from "./api.js";
import { fill, h } from "./dom.js";
import { onKey } from "./keyboard.js";
import { approvalsPage } from "./pages/approvals.js";
import { sessionPage } from "./pages/session.js";
import { sessionsPage } from "./pages/sessions.js";
import { gate, setUpPage, signInPage } from "./pages/sign-in.js";
import { usagePage } from "./pages/usage.js";
import { Shell, applyTheme } from "./shell.js";
import { empty } from "./widgets.js";

const signedIn = new AbortController();
let visit;
let shell;

function route() {
  visit?.abort();
  visit = new AbortController();
  const [path, search] = location.hash.slice(2).split("?");
  const [section, ref] = (path || "sessions").split("/");
  const page = { sessions: ref ? sessionPage : sessionsPage, approvals: approvalsPage, usage: usagePage }[
    section
  ];
  const context = {
    ref: ref && encodeURIComponent(ref),
    query: Object.fromEntries(new URLSearchParams(search)),
    signal: AbortSignal.any([visit.signal, signedIn.signal]),
    remember: (path, query) => history.replaceState(null, "", withQuery(`#/${path}`, query)),
    refreshShell,
  };
  shell.enter(section);
  fill(
    shell.main,
    page?.(context) ?? empty("warning", "Nothing at this address", h("a", { href: "#/" }, "Go to sessions")),
  );
  shell.main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function show(overview) {
  if (!shell) {
    shell = new Shell(overview);
    addEventListener("hashchange", route, { signal: signedIn.signal });
    addEventListener("keydown", onKey, { signal: signedIn.signal });
    route();
  }
  shell.update(overview);
}

function fail(error) {
  if (shell) shell.fail(error);
  else fill(document.body, gate("The hub isn't available", `${error.message} Trying again…`));
}

function refuse({ detail: error }) {
  signedIn.abort();
  const token = location.hash.match(/^#\/set-up\/(.+)/)?.[1];
  if (error.code === "not_admitted") fill(document.body, gate("You aren't signed in", error.message));
  else fill(document.body, token ? setUpPage(token) : signInPage());
  // Someone who was typing would go on into the form.
  if (!shell) document.querySelector("input")?.focus();
  addEventListener("hashchange", () => location.reload());
}

applyTheme();
access.addEventListener("refused", refuse, { once: true });
const refreshShell = poll(signedIn.signal, () => get("overview"), show, fail);
