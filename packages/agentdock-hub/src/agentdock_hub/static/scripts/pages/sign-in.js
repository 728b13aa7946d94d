// The pages for someone who isn't signed in.

import { post } from "../api.js";
import { fill, h } from "../dom.js";
import { brand } from "../shell.js";
import { notice } from "../widgets.js";

export function gate(title, about, ...content) {
  document.title = `${title} · Agentdock`;
  return h("main.gate", {}, brand(), h("div.card", {}, h("h1", {}, title), h("p.muted", {}, about), content));
}

export function signInPage() {
  const help = h("p.help", {}, "Accounts are made with ", h("code", {}, "agentdock-hub reviewers add"), ".");
  const fields = form("Sign in", { autocomplete: "current-password" }, (values) => post("sign-in", values));
  return gate("Sign in", "Review your agents' sessions, changes and spending.", fields, help);
}

export function setUpPage(token) {
  const password = { autocomplete: "new-password", minlength: 10, placeholder: "At least 10 characters" };
  const fields = form("Create account", password, async (values) => {
    await post("set-up", { ...values, token });
    history.replaceState(null, "", "#/sessions");
  });
  return gate(
    "Create the first account",
    "It sees every project. Its name is recorded with each decision.",
    fields,
  );
}

function form(action, password, submit) {
  const problem = h("div");
  const button = h("button.primary", {}, action);
  async function onsubmit(event) {
    event.preventDefault();
    button.disabled = true;
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
      location.reload();
    } catch (error) {
      fill(problem, notice("bad", error.message));
      button.disabled = false;
    }
  }
  const field = (title, attributes) => h("label", {}, title, h("input", { required: true, ...attributes }));
  return h(
    "form",
    { onsubmit },
    field("Name", { name: "name", autocomplete: "username", autocapitalize: "none", maxlength: 100 }),
    field("Password", { name: "password", type: "password", maxlength: 1000, ...password }),
    problem,
    button,
  );
}
