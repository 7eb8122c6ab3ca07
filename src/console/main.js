// Keeps the page current: at once when the control stream has news, and each second for what is only counted.

import { follow, get } from "./api.js";
import { showBreakers, showMembers, showRoles } from "./cluster.js";
import { byId, note, render } from "./dom.js";
import { showQueues } from "./queues.js";
import { showRing } from "./ring.js";
import { showSagas } from "./sagas.js";

const [INTERVAL, LEAST_INTERVAL] = [1000, 100];
const main = document.querySelector("main");
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
let wake = () => {};

async function refresh() {
  const [cluster, { members }, { breakers }] = await Promise.all(["cluster", "members", "breakers"].map((noun) => get(`/v1/${noun}`)));
  const { name, node, store } = cluster;
  showMembers(members, await showRing(members), store);
  showBreakers(breakers);
  document.title = `${name} · Ringway`;
  render("identity", `cluster ${name}, as ${node} sees it`);
  main.hidden = false;
  if (!store.available) {
    for (const id of ["roles", "queues", "sagas"]) render(id, note("This needs the store."));
    return note(`The store is unavailable: ${store.problem}.`, "bad");
  }
  const stored = await Promise.allSettled([get("/v1/roles").then(({ roles }) => showRoles(roles)), showQueues(), showSagas()]);
  const failure = stored.find((result) => result.reason);
  if (failure) return note(`Part of this page is out of date: ${failure.reason.message}`, "warn");
  return store.problem && note(`The store works, but ${store.problem}.`, "warn");
}

function showLink(isLive, alert) {
  byId("link").textContent = isLive ? "live" : "lost";
  byId("link").className = `badge ${isLive ? "good" : "bad"}`;
  main.classList.toggle("stale", !isLive);
  render("alerts", alert);
}

async function keepRefreshing() {
  for (;;) {
    const news = new Promise((resolve) => (wake = resolve));
    if (!document.hidden) {
      const lost = note("This page has lost its node, so what it shows is out of date. It keeps trying; any other node serves the same page.", "bad");
      await refresh().then((alert) => showLink(true, alert), () => showLink(false, lost));
    }
    await sleep(LEAST_INTERVAL);
    await Promise.race([news, sleep(INTERVAL)]);
  }
}

async function keepFollowing() {
  for (;;) {
    // A refresh finds out what an error means.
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
