// Draws the ring. The outer circle shows each member's total share of the keys. The inner circle shows the owners of
// evenly spaced positions, in their real order.

import { get } from "./api.js";
import { byId, h, render } from "./dom.js";

const MAX_LABELS = 12;
let hues = new Map();
let key = "";

export const hue = (name) => hues.get(name) ?? "";

// Returns the point on a circle. `turn` is the fraction of a full turn, clockwise from the top.
const at = (radius, turn) => [radius * Math.sin(turn * 2 * Math.PI), -radius * Math.cos(turn * 2 * Math.PI)];

function arc(radius, width, from, length, classes, ...children) {
  const dashes = { pathLength: 1000, "stroke-dasharray": `${length * 1000} 1000`, "stroke-dashoffset": -from * 1000 };
  return h("circle", { class: `arc ${classes}`, r: radius, "stroke-width": width, transform: "rotate(-90)", ...dashes }, children);
}

// Draws the ring, and returns each member's share by name.
export async function showRing(members) {
  const [ring, found] = await Promise.all([get("/v1/ring"), key && find()]);
  hues = new Map(members.map(({ name }, index) => [name, `hue-${index % 8}`]));
  let start = 0;
  const shares = ring.members.map(({ name, share }) => {
    const { state } = members.find((member) => member.name === name) ?? {};
    const [x, y] = at(148, start + share / 2);
    const drawn = [
      arc(116, 24, start + 0.003, share - 0.006, `${hue(name)} ${state}`, h("title", {}, `${name}: ${state}`)),
      ring.members.length <= MAX_LABELS && h("text", { x, y }, name.length > 7 ? `…${name.slice(-6)}` : name),
    ];
    start += share;
    return drawn;
  });
  const step = 1 / ring.samples.length;
  const positions = ring.samples.map((owner, index) => arc(90, 12, index * step, step * 0.7, hue(ring.members[owner].name)));
  const [cx, cy] = at(90, found?.position / 2 ** 32);
  const count = ring.members.length;
  render(
    "ring",
    h(
      "svg",
      { viewBox: "-176 -164 352 328", role: "img", "aria-label": `A ring of ${count} members` },
      count ? [shares, positions] : arc(116, 24, 0, 1, ""),
      found?.owners?.length > 0 && h("circle", { class: `pin ${hue(found.owners[0])}`, cx, cy, r: 9 }),
      h("text", { class: "count", y: -8 }, count),
      h("text", { class: "quiet", y: 24 }, count === 1 ? "member owns keys" : "members own keys"),
    ),
  );
  render("found", found ? found.text : "");
  return new Map(ring.members.map(({ name, share }) => [name, share]));
}

// Looks up the owners of the key that the user entered, and describes the result in `text`.
async function find() {
  try {
    const found = await get(`/v1/owners?n=3&key=${encodeURIComponent(key)}`);
    const [owner, ...successors] = found.owners;
    const next = successors.length ? `. The key would move to ${successors.join(", and then to ")}` : "";
    return { ...found, text: owner ? `“${key}” belongs to ${owner}${next}.` : "No member owns keys." };
  } catch (error) {
    return { text: error.message };
  }
}

byId("finder").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value;
  dispatchEvent(new Event("refresh"));
};
