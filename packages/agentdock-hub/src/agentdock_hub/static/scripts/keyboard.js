// Shortcuts. None of them decides anything, or moves the focus to a button, which a space would then press.

import { h } from "./dom.js";

const SHORTCUTS = {
  "1 2 3": "Go to sessions, approvals or usage",
  "j k": "Move to the next or previous row",
  "/": "Search sessions",
  r: "Move to the reason",
  "?": "Show these shortcuts",
};

export function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.target.matches("input, textarea, select"))
    return void (event.key === "Escape" && event.target.blur());
  const target = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (target) target.matches("a") ? target.click() : target.focus();
  else if (event.key === "j" || event.key === "k") step(event.key === "j" ? 1 : -1);
  else if (event.key === "?") showShortcuts();
  else return;
  event.preventDefault();
}

function step(by) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const from = rows.includes(document.activeElement)
    ? document.activeElement
    : rows.find((row) => row.ariaCurrent);
  const row = rows[from ? rows.indexOf(from) + by : 0];
  row?.focus();
  if (row?.dataset.row === "opens") row.click();
}

export function showShortcuts() {
  const rows = Object.entries(SHORTCUTS).map(([keys, action]) => [
    h(
      "dt",
      {},
      keys.split(" ").map((key) => h("kbd", {}, key)),
    ),
    h("dd", {}, action),
  ]);
  openDialog("Keyboard shortcuts", h("dl.shortcuts", {}, rows), "Close");
}

/** Resolves to whether the reviewer chose `action`. */
export function openDialog(title, content, dismissal, action) {
  const button = (tag, text, value) => h(tag, { type: "button", onclick: () => dialog.close(value) }, text);
  const buttons = h(
    "div.actions",
    {},
    button("button", dismissal, ""),
    action && button("button.danger", action, "yes"),
  );
  const dialog = h("dialog", { "aria-label": title }, h("h2", {}, title), content, buttons);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
