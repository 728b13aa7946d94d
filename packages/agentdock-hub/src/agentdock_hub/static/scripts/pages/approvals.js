// The inbox and the history, beside the change that is open.

import { get, poll, withQuery } from "../api.js";
import { changeView } from "../change.js";
import { fill, h, painter } from "../dom.js";
import { ago } from "../format.js";
import { releaseWord } from "../outcome.js";
import { label } from "../text.js";
import {
  Pager,
  badge,
  empty,
  failureIn,
  heading,
  loading,
  project,
  projectMenu,
  segments,
} from "../widgets.js";

export function approvalsPage({ ref, query, signal, remember, refreshShell }) {
  const [list, detail] = [h("div.card.inbox", {}, loading()), h("div.detail")];
  const pager = new Pager(() => reload());
  const layout = h("div.approvals", {}, h("div.queue", {}, list, pager.element), detail);
  const paint = painter(list, ({ items, state }) =>
    items.length ? h("ul", {}, items.map(row)) : nothing(state),
  );
  let changes = [];
  let viewing;

  function show({ items, nextCursor }) {
    changes = withFocusedRow(items);
    // The open change is never replaced unasked: a click that was meant for one must not approve another.
    if (!ref && items.length && matchMedia("(min-width: 900px)").matches) open(items[0].ref);
    paint({ items: changes, ref, state: query.state });
    pager.update(nextCursor);
  }

  /** A row that has left the list stays until the focus leaves it. */
  function withFocusedRow(items) {
    const at = [...list.querySelectorAll("[data-row]")].indexOf(document.activeElement);
    if (at < 0 || items.some((each) => each.ref === changes[at].ref)) return items;
    return items.toSpliced(at, 0, { ...changes[at], gone: true });
  }

  function open(chosen) {
    ref = chosen;
    viewing?.abort();
    viewing = new AbortController();
    remember(ref ? `approvals/${ref}` : "approvals", query);
    layout.classList.toggle("reading", Boolean(ref));
    const options = {
      signal: AbortSignal.any([signal, viewing.signal]),
      ondecided: () => (reload(), refreshShell()),
      onleave: () => choose(null),
      onnext: () => choose(changes.find((each) => each.ref !== ref && isPending(each))?.ref),
    };
    fill(detail, Boolean(ref) && changeView(ref, options));
  }

  function choose(chosen) {
    open(chosen);
    paint({ items: changes, ref, state: query.state });
    scrollTo(0, 0);
  }

  function row(change) {
    const onclick = (event) => event.metaKey || event.ctrlKey || (event.preventDefault(), choose(change.ref));
    const href = withQuery(`#/approvals/${change.ref}`, query);
    const pending = change.status === "pending";
    const link = h(
      "a",
      { href, onclick, "data-row": "opens", "aria-current": change.ref === ref && "true" },
      h(
        "div",
        {},
        h("strong", {}, label(change.tool)),
        standing(change),
      ),
      h("code", {}, label(change.summary)),
      h(
        "small",
        {},
        project(change.project),
        change.decidedBy && [" · ", label(change.decidedBy)],
        !pending && [" · ", ago(change.decidedAt)],
      ),
    );
    return h("li", {}, link);
  }

  const set = (name) => (value) => {
    query[name] = value;
    pager.reset();
    open(null);
    reload();
  };
  const reload = poll(
    signal,
    () => get("changes", { ...query, cursor: pager.cursor }),
    show,
    failureIn(list),
  );
  if (ref) open(ref);
  const states = segments(
    "Which changes",
    { pending: "Pending", decided: "History" },
    query.state ?? "pending",
    set("state"),
  );
  const toolbar = h("div.toolbar", {}, states, projectMenu(query.project, set("project")));
  return [heading("Approvals", "Tool calls that wait for a person before they run."), toolbar, layout];
}

const isPending = (change) => change.status === "pending" && !change.gone;

function standing(change) {
  if (change.status !== "pending") return [h("small", {}, releaseWord(change)), badge(change.status)];
  return change.gone ? h("small", {}, "No longer listed") : ago(change.createdAt);
}

function nothing(state) {
  if (state === "decided")
    return empty(
      "approvals",
      "No decisions yet",
      h("p", {}, "Each is kept here, with who made it and when."),
    );
  return empty(
    "check",
    "Nothing to review",
    h("p", {}, "When an agent asks for approval, its change appears here."),
  );
}
