// Whether a call was released to run, which is told apart from what a person decided.

import { h } from "./dom.js";
import { label } from "./text.js";

const CAUSES = {
  approved: "it was approved",
  edited: "the application edited its arguments and approved it",
  allowed: "the agent is set to go ahead when it gets no decision",
  rejected: "it was rejected",
  expired: "its time ran out before the agent could go on",
  other_call: "another call in the same answer was withheld",
  stopped: "the session was stopped",
  abandoned: "the agent stopped waiting",
  unreachable: "the agent couldn't reach the hub",
  too_large: "it is too large to show",
  decided_elsewhere: "it was decided outside the hub",
};

const verb = (release) => (release.released ? "Released" : "Withheld");
/** A release that a reader wouldn't guess from the decision. */
const isSurprising = ({ status, release }) => release.released !== (status === "approved");

export const releaseWord = (outcome) =>
  outcome.release && h(isSurprising(outcome) ? "b.surprising" : "span", {}, verb(outcome.release));

export function releaseSentence(outcome) {
  const { release } = outcome;
  if (!release) return h("span.release", {}, "The agent hasn't said whether the call was released.");
  const by = release.by && [" by ", label(release.by)];
  return h("span.release", {}, releaseWord(outcome), `, because ${CAUSES[release.cause]}`, by, ".");
}
