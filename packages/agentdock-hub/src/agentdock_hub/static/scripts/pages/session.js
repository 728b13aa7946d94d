// One session: its summary, Stop, and its live timeline.

import { follow, get, poll, post } from "../api.js";
import { fill, h, icon, painter } from "../dom.js";
import { ago, cost, count, tokens } from "../format.js";
import { openDialog } from "../keyboard.js";
import { label } from "../text.js";
import { Timeline } from "../timeline.js";
import { badge, facts, failureIn, loading, notice, project } from "../widgets.js";

export function sessionPage({ ref, signal, refreshShell }) {
  const page = h("div", {}, loading());
  const [title, details, problem, ending] = [
    h("div.session-title"),
    h("aside.card"),
    h("div"),
    h("div.ending"),
  ];
  const stop = h("button.danger", { type: "button", onclick: confirmStop }, icon("stop"), "Stop");
  const timeline = new Timeline();
  const paints = [painter(title, titleOf), painter(details, detailsOf), painter(ending, endingOf)];

  function show(session) {
    if (!title.isConnected) {
      const body = h(
        "div.session",
        {},
        details,
        h("section", { "aria-label": "Timeline" }, timeline.element, ending),
      );
      fill(page, h("header.session-head", {}, title, stop), problem, body);
      follow(signal, `sessions/${ref}/timeline`, {
        onopen: () => timeline.dropDrafts(),
        onmessage: (entries) => timeline.add(entries),
      });
    }
    stop.hidden = !["running", "waiting", "idle", "orphaned"].includes(session.status);
    for (const paint of paints) paint(session);
  }

  async function confirmStop() {
    const about =
      "Its pending changes are rejected, and it makes no further model call. This can't be undone.";
    if (!(await openDialog("Stop this session?", h("p.muted", {}, about), "Cancel", "Stop session"))) return;
    stop.disabled = true;
    await post(`review/sessions/${ref}/stop`).then(
      () => fill(problem),
      (error) => fill(problem, notice("bad", error.message)),
    );
    stop.disabled = false;
    reload();
    refreshShell();
  }

  const reload = poll(signal, () => get(`sessions/${ref}`), show, failureIn(page));
  return [h("a.back", { href: "#/sessions" }, icon("back"), "Sessions"), page];
}

function titleOf(session) {
  return [h("h1", {}, label(session.name || session.id)), badge(session.status)];
}

function detailsOf({ usage, ...session }) {
  return [
    facts([
      ["Project", project(session.project)],
      session.agentType && ["Agent", label(session.agentType)],
      session.model && ["Model", label(session.model)],
      ["Started", ago(session.startedAt)],
      ["Last active", ago(session.updatedAt)],
      ["Id", h("code", { title: session.id }, label(session.id))],
    ]),
    facts([
      ["Cost", h("strong", {}, cost(usage))],
      ["Model calls", usage.calls.toLocaleString("en")],
      ["Tokens", count(tokens(usage))],
      ["Input", count(usage.inputTokens)],
      ["Output", count(usage.outputTokens)],
      ["Cache read", count(usage.cacheReadTokens)],
      ["Cache write", count(usage.cacheWriteTokens)],
    ]),
  ];
}

function endingOf({ status, stoppedBy }) {
  if (status === "running") return h("p.live", {}, "Live");
  if (status === "idle") return h("p", {}, "Its client has gone quiet. It may be waiting, or have died.");
  if (status === "orphaned")
    return notice("caution", "The run's process died. The application can recover it, or you can stop it.");
  return stoppedBy && h("p", {}, "Stopped by ", label(stoppedBy), ".");
}
