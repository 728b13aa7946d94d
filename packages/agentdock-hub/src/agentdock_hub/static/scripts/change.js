// One change: everything that it would do, and the decision on it.

import { get, poll, post } from "./api.js";
import { blocks } from "./blocks.js";
import { DecisionForm, single } from "./decision.js";
import { fill, h, icon, painter } from "./dom.js";
import { ago, moment } from "./format.js";
import { releaseSentence } from "./outcome.js";
import { hasUnseen, label, prose } from "./text.js";
import { badge, facts, failureIn, loading, notice, project } from "./widgets.js";

export function changeView(ref, { signal, ondecided, onleave, onnext }) {
  const card = h("article.card.change", {}, loading());
  const [state, problem, said] = [h("span"), h("div"), h("div", { role: "status" })];
  const form = new DecisionForm(ref, decide);
  const next = h("button", { type: "button", onclick: single(onnext) }, "Next change");
  const result = h("div.outcome", { hidden: true }, said, next);
  const footer = h("footer", {}, result, form.element);
  const paintOutcome = painter(said, outcome);
  let shown;
  let sending = false;

  function show(change) {
    // A poll that was sent before the decision may be answered after it.
    if (change.status === "pending" && shown && shown.status !== "pending") return;
    if (!shown) {
      fill(card, head(change, state), body(change, updateForm), problem, footer);
      next.hidden = change.status !== "pending";
    }
    if (change.status !== shown?.status) fill(state, badge(change.status));
    shown = change;
    updateForm();
    if (change.status === "pending") return;
    paintOutcome(change);
    result.hidden = false;
    // A colleague's decision or an expiry must not take the form from under someone who is typing.
    if (!form.inUse) form.remove();
  }

  function updateForm() {
    form.allow({ open: shown.status === "pending" && !sending, whole: !card.querySelector(".more") });
  }

  async function decide(approved, reason) {
    sending = true;
    updateForm();
    fill(problem);
    try {
      show({ ...shown, ...(await post(`review/changes/${ref}/decision`, { approved, reason })) });
      if (form.focused) next.focus({ preventScroll: true });
      form.remove();
    } catch (error) {
      fill(problem, notice("bad", error.message));
    }
    sending = false;
    updateForm();
    reload();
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

function body(change, onwhole) {
  const unseen = change.blocks.some(({ label, text }) => hasUnseen(label) || hasUnseen(text));
  return h(
    "div.arguments",
    {},
    change.warning && notice("caution", prose(change.warning)),
    unseen &&
      notice("caution", "This call has invisible or control characters. Each is shown by its code point."),
    (change.blocks.length > 0 || !change.warning) && blocks(change.blocks, onwhole),
  );
}

function outcome(change) {
  const { status, decidedBy, decidedAt, reason } = change;
  const verb = { approved: "Approved", rejected: "Rejected", expired: "Expired" }[status];
  const who = [verb, decidedBy && [" by ", h("strong", {}, label(decidedBy))], ` on ${moment(decidedAt)}`];
  return [
    h("p", {}, who),
    reason && h("p.muted", { dir: "auto" }, prose(reason)),
    h("p.muted", {}, releaseSentence(change)),
  ];
}
