// Queues: depth over time, holds and dead letters.

import { get, order } from "./api.js";
import { actions, badge, h, note, number, render, table, time } from "./dom.js";

const HISTORY = 120_000;
const MOST_QUEUES = 50;
const MOST_DEAD_LETTERS = 5;
const histories = new Map();

export async function showQueues() {
  const { queues, next } = await get(`/v1/queues?limit=${MOST_QUEUES}`);
  const cards = await Promise.all(queues.map(card));
  const more = next && note(`These are the first ${MOST_QUEUES}. “ringway queue list” shows all.`);
  render("queues", cards.length ? cards : note("There are none. An app declares one with PUT /v1/queues/NAME."), more);
}

async function card(queue) {
  const { name, state, settings, head } = queue;
  const path = `/v1/queues/${name}`;
  const question = `Pause ${name} on every member? It goes on accepting events.`;
  const figure = (label, value, tone = "") => h("dl", {}, h("dt", {}, label), h("dd", { class: tone }, value));
  return h(
    "article",
    { "aria-label": name },
    h(
      "div",
      { class: "row" },
      h("h3", {}, name),
      badge(state, state, state === "running" ? "good" : "warn"),
      h("span", { class: "quiet" }, `${settings.order} order, to `, h("code", {}, settings.path)),
      actions(state === "running" ? order("Pause", name, `${path}/pause`, { question }) : order("Resume", name, `${path}/resume`)),
    ),
    h(
      "div",
      { class: "figures" },
      figure("Depth", number(queue.depth)),
      figure("Oldest", head ? queue.oldest_age.split(" ")[0] : "–"),
      figure("Published/s", number(queue.publish_rate)),
      figure("Delivered/s", number(queue.delivery_rate)),
      figure("Delayed", number(queue.delayed)),
      figure("Dead letters", number(queue.dead_letters), queue.dead_letters ? "bad" : ""),
      history(queue),
    ),
    queue.holds.map(({ kind, node, since }) =>
      h(
        "div",
        { class: "row holds" },
        badge("paused", `${kind} hold${node ? ` on ${node}` : ""}`),
        h("span", { class: "quiet" }, `since ${time(since)}`),
        kind === "node" && order("Resume", `${name} on ${node}`, `${path}/resume?node=${node}`),
      ),
    ),
    head && queue.last_error && note(`The last delivery failed: ${queue.last_error}. At the head is event ${head.seq}, for “${head.key}”.`, "warn"),
    queue.dead_letters > 0 && (await deadLetters(name, path)),
  );
}

function history({ name, depth }) {
  const now = Date.now();
  const samples = [...(histories.get(name) ?? []).filter(([at]) => at > now - HISTORY), [now, depth]];
  histories.set(name, samples);
  const peak = Math.max(1, ...samples.map(([, depth]) => depth));
  // The scale grows with the time that the page has been open.
  const span = Math.max(10_000, now - samples[0][0]);
  const points = samples.map(([at, depth]) => [100 - ((now - at) / span) * 100, 99 - (depth / peak) * 96]);
  return h(
    "svg",
    { class: "history", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" },
    h("title", {}, `Depth over the last ${number(span / 1000)} s; at most ${number(peak)}`),
    h("polygon", { points: [[points[0][0], 100], ...points, [100, 100]].join(" ") }),
    h("polyline", { points: points.join(" ") }),
  );
}

async function deadLetters(name, path) {
  const { events } = await get(`${path}/dead-letters?limit=${MOST_DEAD_LETTERS}`);
  const row = ({ seq, key, data, error }) => {
    const [what, body] = [`event ${seq} of ${name}`, { seqs: [seq] }];
    const question = `Discard ${what}? It is never delivered, and this cannot be undone.`;
    const buttons = actions(order("Retry", what, `${path}/dead-letters/retry`, { body }), order("Discard", what, `${path}/dead-letters/discard`, { body, question }));
    return [seq, h("code", {}, key), h("code", {}, JSON.stringify(data).slice(0, 200)), h("span", { class: "bad" }, error), buttons];
  };
  return table(["Dead letter", "Key", "Data", "Last error", ""], events.map(row));
}
