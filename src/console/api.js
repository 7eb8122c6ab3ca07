// Calls the node that served the page. The token is kept only as long as the tab.

import { byId, h, prompt } from "./dom.js";

const READ_TIMEOUT = 5000;
let login, toastTimer;

// A whole number that JavaScript would round is shown as it was written.
const exact = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;

async function send(path, options) {
  for (;;) {
    await login;
    const token = sessionStorage.getItem("token");
    const reply = await fetch(path, { ...options(), headers: token ? { authorization: `Bearer ${token}` } : {} });
    if (reply.ok) return reply;
    if (reply.status !== 401) throw new Error((await reply.json()).detail);
    if (token === sessionStorage.getItem("token")) login ??= askForToken(token);
  }
}

async function askForToken(refused) {
  byId("login-text").textContent = refused ? "That token was refused. Enter another." : "This node needs its API token.";
  await prompt(byId("login"));
  // A header carries bytes, so other text goes as UTF-8.
  sessionStorage.setItem("token", String.fromCharCode(...new TextEncoder().encode(byId("token").value.trim())));
  byId("token").value = "";
  login = undefined;
}

export async function get(path) {
  const reply = await send(path, () => ({ signal: AbortSignal.timeout(READ_TIMEOUT) }));
  return JSON.parse(await reply.text(), exact);
}

// Calls `onEvent` whenever the control stream has something, until that ends.
export async function follow(onEvent) {
  const stream = (await send("/v1/events", () => ({}))).body.getReader();
  while (!(await stream.read()).done) onEvent();
}

function toast(text) {
  byId("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").textContent = ""), 6000);
}

// A button that posts an order. With a `question`, it asks first.
export function order(verb, what, path, { body, question } = {}) {
  async function onclick() {
    if (question) {
      byId("question-text").textContent = question;
      byId("yes").textContent = verb;
      if (!(await prompt(byId("question")))) return;
    }
    toast(`${verb} ${what}…`);
    try {
      const reply = await send(path, () => ({ method: "POST", body: JSON.stringify(body) }));
      toast(`${verb} ${what}: ${reply.status === 202 ? "under way" : "done"}`);
    } catch (error) {
      toast(`${verb} ${what} failed: ${error.message}`);
    }
    dispatchEvent(new Event("refresh"));
  }
  return h("button", { type: "button", "aria-label": `${verb} ${what}`, onclick }, verb);
}
