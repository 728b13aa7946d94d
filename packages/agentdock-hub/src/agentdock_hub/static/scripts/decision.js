// The reason, Reject and Approve. Nothing that is typed can press either button but Tab and then Enter.

import { h, icon } from "./dom.js";

/** Approve and "Next change" replace each other, so a double click on one ends on the other. */
export const single = (action) => (event) => event.detail < 2 && action();

const REASON = "agentdock-reason-";

export function forgetReasons() {
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(REASON)) sessionStorage.removeItem(key);
}

export class DecisionForm {
  #key;
  #reason;
  #reject;
  #approve;
  #hint = h("p.muted", { hidden: true }, "Show the rest of this call to approve it.");

  constructor(ref, decide) {
    // Kept for the tab, so that it is still there after another change, a reload or a new sign-in.
    this.#key = REASON + ref;
    this.#reason = h("input", {
      value: sessionStorage.getItem(this.#key),
      maxlength: 2000,
      placeholder: "Reason (optional)",
      "aria-label": "Reason",
      "aria-keyshortcuts": "r",
      oninput: () => sessionStorage.setItem(this.#key, this.#reason.value),
    });
    const button = (tag, approved, ...content) => {
      const press = () => element.ariaDisabled !== "true" && decide(approved, this.#reason.value);
      const onkeydown = (event) => this.#redirect(event);
      const element = h(tag, { type: "button", onclick: single(press), onkeydown }, content);
      return element;
    };
    this.#reject = button("button.danger", false, icon("cross"), "Reject");
    this.#approve = button("button.primary", true, icon("check"), "Approve");
    const controls = [this.#hint, this.#reason, this.#reject, this.#approve];
    this.element = h("fieldset", { "aria-label": "Decision" }, controls);
  }

  get focused() {
    return this.element.contains(document.activeElement);
  }

  /** Whether taking the form away would cost the reviewer their place or their words. */
  get inUse() {
    return this.focused || this.#reason.value !== "";
  }

  /** The buttons are never `disabled`, which would drop the focus. */
  allow({ open, whole }) {
    this.#reject.ariaDisabled = !open;
    this.#approve.ariaDisabled = !(open && whole);
    this.#hint.hidden = whole || !open;
  }

  remove() {
    sessionStorage.removeItem(this.#key);
    this.element.remove();
  }

  /** A space would press the button, so a character that is typed on one goes to the reason. */
  #redirect(event) {
    if (event.key.length !== 1 || event.ctrlKey || event.metaKey) return;
    event.stopPropagation();
    this.#reason.focus();
    this.#reason.selectionStart = this.#reason.value.length;
  }
}
