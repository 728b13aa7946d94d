// The list of sessions.

import { get, poll } from "../api.js";
import { h, icon, painter } from "../dom.js";
import { ago, cost, count, tokens } from "../format.js";
import { label } from "../text.js";
import {
  Pager,
  STATUSES,
  badge,
  empty,
  failureIn,
  heading,
  loading,
  menu,
  project,
  projectMenu,
} from "../widgets.js";

const SET_UP = `from agentdock_sdk import AgentDockHub

# agentdock-hub keys create PROJECT
hub = AgentDockHub(api_key=KEY, base_url="${new URL(".", location).href.slice(0, -1)}")
client = hub.wrap_anthropic(Anthropic())`;

export function sessionsPage({ query, signal, remember }) {
  const list = h("div.card", {}, loading());
  const pager = new Pager(() => reload());
  const paint = painter(list, ({ items, filtered, more }) =>
    items.length ? table(items) : nothing(filtered, more),
  );
  function show({ items, nextCursor }) {
    paint({ items, filtered: Object.values(query).some(Boolean), more: Boolean(nextCursor) });
    pager.update(nextCursor);
  }
  const reload = poll(
    signal,
    () => get("sessions", { ...query, cursor: pager.cursor }),
    show,
    failureIn(list),
  );
  const set = (name) => (value) => {
    query[name] = value;
    remember("sessions", query);
    pager.reset();
    reload();
  };
  return [
    heading("Sessions", "What your agents are doing, and what they have done."),
    filters(query, set),
    list,
    pager.element,
  ];
}

function filters(query, set) {
  const search = h("input", {
    type: "search",
    value: query.search,
    maxlength: 200,
    placeholder: "Name or id",
    "aria-label": "Search",
    "aria-keyshortcuts": "/",
    oninput: () => set("search")(search.value),
  });
  const agents = menu("Agent type", "All agents", query.agentType, set("agentType"));
  const models = menu("Model", "All models", query.model, set("model"));
  const projects = projectMenu(query.project, set("project"), (all) => {
    const choices = (field) =>
      all
        .flatMap((each) => each[field])
        .sort()
        .map((value) => [value, value]);
    agents.offer(choices("agentTypes"));
    models.offer(choices("models"));
  });
  const statuses = menu("Status", "Any status", query.status, set("status")).offer(Object.entries(STATUSES));
  return h(
    "div.toolbar",
    { role: "search" },
    h("div.search", {}, icon("search"), search),
    projects,
    statuses,
    agents,
    models,
  );
}

function table(sessions) {
  const head = [
    ["Session"],
    ["Status"],
    ["Project"],
    ["Model"],
    ["Tokens", ".number"],
    ["Cost", ".number"],
    ["Started", ".number"],
  ];
  const titles = h(
    "tr",
    {},
    head.map(([title, style = ""]) => h(`th${style}`, { scope: "col" }, title)),
  );
  return h("table.sessions", {}, h("thead", {}, titles), h("tbody", {}, sessions.map(row)));
}

function row(session) {
  const link = h(
    "a",
    { href: `#/sessions/${session.ref}`, "data-row": true },
    label(session.name || session.id),
  );
  return h(
    "tr",
    {},
    h("td.title", {}, link, session.agentType && h("small", {}, label(session.agentType))),
    h("td.state", {}, badge(session.status)),
    h("td.owner", {}, project(session.project)),
    h("td.model", {}, label(session.model ?? "–")),
    h("td.number.tokens", {}, session.usage.calls ? count(tokens(session.usage)) : "–"),
    h("td.number.cost", {}, cost(session.usage)),
    h("td.number.started", {}, ago(session.startedAt)),
  );
}

function nothing(filtered, more) {
  if (more) return empty("search", "No match among these sessions", h("p", {}, "Next searches older ones."));
  if (filtered) {
    const clear = h("a.button", { href: "#/sessions" }, "Clear the filters");
    return empty("search", "No sessions match", h("p", {}, "A search takes whole words."), clear);
  }
  const about = "Wrap an Anthropic client or attach an agent, and its sessions appear here as they happen.";
  return empty("sessions", "No sessions yet", h("p", {}, about), h("pre.snippet", {}, SET_UP));
}
