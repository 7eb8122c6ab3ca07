// Shows the sagas and their steps.

import { actionButton, get } from "./api.js";
import { actions, badge, h, note, render, time } from "./dom.js";

// The states in display order. Stuck sagas come first, because they need an operator.
const STATES = ["stuck", "compensating", "running", "compensated", "completed"];
const MAX_PER_STATE = 3;
const MAX_FILTERED = 50;
// The state that the user filters by, or undefined to show a few sagas of each state.
let chosen;

export async function showSagas() {
  const pages = await Promise.all((chosen ? [chosen] : STATES).map((state) => get(`/v1/sagas?state=${state}&limit=${chosen ? MAX_FILTERED : MAX_PER_STATE}`)));
  const filter = (state) => {
    const onclick = () => {
      chosen = state;
      dispatchEvent(new Event("refresh"));
    };
    return h("button", { type: "button", "aria-pressed": state === chosen, onclick }, state ?? "a few of each state");
  };
  const sagas = pages.flatMap((page) => page.sagas);
  render(
    "sagas",
    h("div", { class: "row filters" }, [undefined, ...STATES].map(filter)),
    sagas.length ? sagas.map(card) : note("There are no sagas to show."),
    chosen && pages[0].next && note(`The console shows the first ${MAX_FILTERED} sagas by id. Run “ringway saga list” to see more.`),
  );
}

function card({ id, state, paused, reason, started, steps }) {
  const path = `/v1/sagas/${encodeURIComponent(id)}`;
  const what = `the saga ${id}`;
  const step = ({ name, state, attempts }) => h("li", {}, badge(state, `${name}: ${state}${attempts > 1 ? `, ${attempts} attempts` : ""}`));
  const currentStep = steps.find((step) => ["stuck", "compensating", "running"].includes(step.state));
  const error = currentStep && (currentStep.state === "running" ? currentStep.errors : currentStep.compensation_errors).at(-1);
  const skip = { body: { skip: true }, question: `Skip the stuck compensation of ${id}? That step stays done, unless you undo it yourself.` };
  return h(
    "article",
    { class: "saga", "aria-label": id },
    h(
      "div",
      { class: "row" },
      h("h3", {}, id),
      h("span", { class: "state" }, badge(paused ? "paused" : state)),
      h("ol", { class: "steps" }, steps.map(step)),
      actions(
        h("span", { class: "quiet" }, time(started)),
        state === "stuck" && [actionButton("Resume", what, `${path}/resume`), actionButton("Skip", what, `${path}/resume`, skip)],
        paused && actionButton("Resume", what, `${path}/resume`, { question: `Resume ${id}? The saga was restored from a backup, so it may repeat calls.` }),
        state === "running" && actionButton("Cancel", what, `${path}/cancel`, { question: `Cancel ${id}? The saga's completed steps will be compensated.` }),
      ),
    ),
    reason && note(`The saga began compensating because ${reason}`),
    error && note(`${currentStep.name}: ${error}`, currentStep.state === "stuck" ? "bad" : "warn"),
  );
}
