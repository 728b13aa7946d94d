// One change: everything that it would do, and the decision on it.

import { get, poll, post } from "./api.js";
import { blocks } from "./blocks.js";
import { fill, h, icon } from "./dom.js";
import { ago, moment } from "./format.js";
import { hasUnseen, label, prose } from "./text.js";
import { badge, facts, failureIn, loading, notice, project } from "./widgets.js";

export function changeView(ref, { signal, ondecided, onleave, onnext }) {
  const card = h("article.card.change", {}, loading());
  const [state, problem, footer] = [h("span"), h("div"), h("footer")];
  let shown;

  function show(change) {
    if (!shown) fill(card, head(change, state), body(change), problem, footer);
    if (change.status !== shown?.status) {
      fill(state, badge(change.status));
      fill(footer, change.status === "pending" ? form(decide) : outcome(change, shown && onnext));
    }
    shown = change;
  }

  async function decide(approved, reason) {
    const controls = footer.querySelector("fieldset");
    controls.disabled = true;
    fill(problem);
    await post(`review/changes/${ref}/decision`, { approved, reason }).catch((error) =>
      fill(problem, notice("bad", error.message)),
    );
    await reload();
    controls.disabled = false;
    footer.querySelector(".outcome button")?.focus();
    ondecided();
  }

  // Arguments can be large and never change, so they are fetched once.
  const load = () => get(`changes/${ref}`, shown ? { blocks: "false" } : {});
  const reload = poll(signal, load, show, failureIn(card));
  return [h("button.back", { type: "button", onclick: onleave }, icon("back"), "All changes"), card];
}

function head(change, state) {
  const session = h(
    "a",
    { href: `#/sessions/${change.sessionRef}` },
    label(change.sessionName || change.sessionId),
  );
  return h(
    "header",
    {},
    h("div.session-title", {}, h("h2", {}, label(change.tool)), state),
    facts([
      ["Session", session],
      ["Project", project(change.project)],
      change.principal && ["On behalf of", label(change.principal)],
      ["Asked", ago(change.createdAt)],
      change.status === "pending" && change.expiresAt && ["Expires", ago(change.expiresAt)],
    ]),
  );
}

function body(change) {
  const unseen = change.blocks.some(({ label, text }) => hasUnseen(label) || hasUnseen(text));
  return h(
    "div.arguments",
    {},
    change.warning && notice("caution", prose(change.warning)),
    unseen &&
      notice("caution", "This call has invisible or control characters. Each is shown by its code point."),
    (change.blocks.length > 0 || !change.warning) && blocks(change.blocks),
  );
}

/** Approve and "Next change" replace each other, so a double click on one ends on the other. */
const single = (action) => (event) => event.detail < 2 && action();

function form(decide) {
  const reason = h("input", {
    maxlength: 2000,
    placeholder: "Reason (optional)",
    "aria-label": "Reason",
    "aria-keyshortcuts": "r",
  });
  const button = (approved) => ({ type: "button", onclick: single(() => decide(approved, reason.value)) });
  return h(
    "fieldset",
    { "aria-label": "Decision" },
    reason,
    h("button.danger", button(false), icon("cross"), "Reject"),
    h("button.primary", { ...button(true), "aria-keyshortcuts": "a" }, icon("check"), "Approve"),
  );
}

function outcome({ status, decidedBy, decidedAt, reason }, onnext) {
  const verb = { approved: "Approved", rejected: "Rejected", expired: "Expired" }[status];
  const who = [verb, decidedBy && [" by ", h("strong", {}, label(decidedBy))], ` on ${moment(decidedAt)}`];
  const said = h(
    "div",
    { role: "status" },
    h("p", {}, who),
    reason && h("p.muted", { dir: "auto" }, prose(reason)),
  );
  const onclick = single(onnext);
  return h("div.outcome", {}, said, onnext && h("button", { type: "button", onclick }, "Next change"));
}
