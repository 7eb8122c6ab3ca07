// Sagas, step by step.

import { get, order } from "./api.js";
import { actions, badge, h, note, render, time } from "./dom.js";

// A saga that needs an operator comes first.
const STATES = ["stuck", "compensating", "running", "compensated", "completed"];
const [FEW, MANY] = [3, 50];
let chosen;

export async function showSagas() {
  const pages = await Promise.all((chosen ? [chosen] : STATES).map((state) => get(`/v1/sagas?state=${state}&limit=${chosen ? MANY : FEW}`)));
  const filter = (state) => {
    const onclick = () => {
      chosen = state;
      dispatchEvent(new Event("refresh"));
    };
    return h("button", { type: "button", "aria-pressed": state === chosen, onclick }, state ?? "some of each");
  };
  const sagas = pages.flatMap((page) => page.sagas);
  render(
    "sagas",
    h("div", { class: "row filters" }, [undefined, ...STATES].map(filter)),
    sagas.length ? sagas.map(card) : note("There are none."),
    chosen && pages[0].next && note(`These are the first ${MANY} by id. “ringway saga list” shows more.`),
  );
}

function card({ id, state, paused, reason, started, steps }) {
  const [path, what] = [`/v1/sagas/${encodeURIComponent(id)}`, `the saga ${id}`];
  const step = ({ name, state, attempts }) => h("li", {}, badge(state, `${name}: ${state}${attempts > 1 ? `, ${attempts} attempts` : ""}`));
  const trouble = steps.find((step) => ["stuck", "compensating", "running"].includes(step.state));
  const error = trouble && (trouble.state === "running" ? trouble.errors : trouble.compensation_errors).at(-1);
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
        state === "stuck" && [order("Resume", what, `${path}/resume`), order("Skip", what, `${path}/resume`, skip)],
        paused && order("Resume", what, `${path}/resume`, { question: `Resume ${id}? It came from a backup, so it may repeat calls.` }),
        state === "running" && order("Cancel", what, `${path}/cancel`, { question: `Cancel ${id}? Its completed steps are compensated.` }),
      ),
    ),
    reason && note(`Turned back because ${reason}`),
    error && note(`${trouble.name}: ${error}`, trouble.state === "stuck" ? "bad" : "warn"),
  );
}
