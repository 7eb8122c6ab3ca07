// Keeps the page current. The page refreshes when the control stream reports a change. It also refreshes every
// second, because counters such as a queue's depth change without an event.

import { follow, get } from "./api.js";
import { showBreakers, showMembers, showRoles } from "./cluster.js";
import { byId, note, render } from "./dom.js";
import { showQueues } from "./queues.js";
import { showRing } from "./ring.js";
import { showSagas } from "./sagas.js";

const INTERVAL = 1000;
const MIN_INTERVAL = 100;
const main = document.querySelector("main");
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
// Ends the wait before the next refresh.
let wake = () => {};

// Redraws the page, and returns the alert to show, if any. Rejects if the node does not answer.
async function refresh() {
  const [cluster, { members }, { breakers }] = await Promise.all(["cluster", "members", "breakers"].map((noun) => get(`/v1/${noun}`)));
  const { name, node, store } = cluster;
  showMembers(members, await showRing(members), store);
  showBreakers(breakers);
  document.title = `${name} · Ringway`;
  render("identity", `cluster ${name}, as ${node} sees it`);
  main.hidden = false;
  if (!store.available) {
    for (const id of ["roles", "queues", "sagas"]) render(id, note("This section needs the store, which is unavailable."));
    return note(`The store is unavailable: ${store.problem}.`, "bad");
  }
  const stored = await Promise.allSettled([get("/v1/roles").then(({ roles }) => showRoles(roles)), showQueues(), showSagas()]);
  const failure = stored.find((result) => result.reason);
  if (failure) return note(`Part of this page is out of date: ${failure.reason.message}`, "warn");
  return store.problem && note(`The store works, but ${store.problem}.`, "warn");
}

function showConnection(isLive, alert) {
  byId("link").textContent = isLive ? "live" : "lost";
  byId("link").className = `badge ${isLive ? "good" : "bad"}`;
  main.classList.toggle("stale", !isLive);
  render("alerts", alert);
}

async function keepRefreshing() {
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    if (!document.hidden) {
      const lost = note("This page has lost its node, so its data is out of date. The page keeps trying to reconnect. You can also open the console on any other node.", "bad");
      await refresh().then((alert) => showConnection(true, alert), () => showConnection(false, lost));
    }
    await sleep(MIN_INTERVAL);
    await Promise.race([woken, sleep(INTERVAL)]);
  }
}

async function keepFollowing() {
  for (;;) {
    // If the stream fails, a refresh finds out whether the node is still reachable.
    await follow(() => wake()).catch(() => wake());
    await sleep(INTERVAL);
  }
}

const theme = document.documentElement.dataset;
theme.theme = localStorage.getItem("theme") ?? "";
byId("theme").onclick = () => {
  const isDark = theme.theme ? theme.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (theme.theme = isDark ? "light" : "dark"));
};
addEventListener("refresh", () => wake());
keepRefreshing();
keepFollowing();
