// Shows each queue, with its depth over time, its holds and its dead letters.

import { actionButton, get } from "./api.js";
import { actions, badge, h, note, number, render, table, time } from "./dom.js";

// How far back the chart of a queue's depth goes, in milliseconds.
const HISTORY = 120_000;
const MAX_QUEUES = 50;
const MAX_DEAD_LETTERS = 5;
const histories = new Map();

export async function showQueues() {
  const { queues, next } = await get(`/v1/queues?limit=${MAX_QUEUES}`);
  const cards = await Promise.all(queues.map(card));
  const more = next && note(`The console shows the first ${MAX_QUEUES} queues. Run “ringway queue list” to see them all.`);
  render("queues", cards.length ? cards : note("There are no queues. An app creates a queue with PUT /v1/queues/NAME."), more);
}

async function card(queue) {
  const { name, state, settings, head } = queue;
  const path = `/v1/queues/${name}`;
  const question = `Pause ${name} on every member? The queue will still accept events.`;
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
      actions(state === "running" ? actionButton("Pause", name, `${path}/pause`, { question }) : actionButton("Resume", name, `${path}/resume`)),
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
        kind === "node" && actionButton("Resume", `${name} on ${node}`, `${path}/resume?node=${node}`),
      ),
    ),
    head && queue.last_error && note(`The last delivery failed: ${queue.last_error}. The event at the head is ${head.seq}, with the key “${head.key}”.`, "warn"),
    queue.dead_letters > 0 && (await deadLetters(name, path)),
  );
}

function history({ name, depth }) {
  const now = Date.now();
  const samples = [...(histories.get(name) ?? []).filter(([at]) => at > now - HISTORY), [now, depth]];
  histories.set(name, samples);
  const peak = Math.max(1, ...samples.map(([, depth]) => depth));
  // The time axis starts at 10 s, and grows to `HISTORY` while the page stays open.
  const span = Math.max(10_000, now - samples[0][0]);
  const points = samples.map(([at, depth]) => [100 - ((now - at) / span) * 100, 99 - (depth / peak) * 96]);
  return h(
    "svg",
    { class: "history", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" },
    h("title", {}, `Depth over the last ${number(span / 1000)} s, with a peak of ${number(peak)}`),
    h("polygon", { points: [[points[0][0], 100], ...points, [100, 100]].join(" ") }),
    h("polyline", { points: points.join(" ") }),
  );
}

async function deadLetters(name, path) {
  const { events } = await get(`${path}/dead-letters?limit=${MAX_DEAD_LETTERS}`);
  const row = ({ seq, key, data, error }) => {
    const what = `event ${seq} of ${name}`;
    const body = { seqs: [seq] };
    const question = `Discard ${what}? The event will never be delivered. You cannot undo this.`;
    const buttons = actions(actionButton("Retry", what, `${path}/dead-letters/retry`, { body }), actionButton("Discard", what, `${path}/dead-letters/discard`, { body, question }));
    return [seq, h("code", {}, key), h("code", {}, JSON.stringify(data).slice(0, 200)), h("span", { class: "bad" }, error), buttons];
  };
  return table(["Dead letter", "Key", "Data", "Last error", ""], events.map(row));
}
