// Calls the API of the node that served the page. The token is kept only until the tab closes.

import { byId, h, prompt } from "./dom.js";

const READ_TIMEOUT = 5000;
// While the login dialog is open, this promise makes every request wait for the new token.
let login;
let toastTimer;

// A JSON reviver that keeps the original text of an integer which JavaScript would round.
const keepLargeIntegers = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;

// Sends a request. After a 401, asks for the token and tries again. `options` is a function, so that each attempt
// gets a new timeout.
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
  byId("login-text").textContent = refused ? "That token was refused. Enter another token." : "This node needs its API token.";
  await prompt(byId("login"));
  // A header's value consists of bytes, so the token is encoded as UTF-8.
  sessionStorage.setItem("token", String.fromCharCode(...new TextEncoder().encode(byId("token").value.trim())));
  byId("token").value = "";
  login = undefined;
}

export async function get(path) {
  const reply = await send(path, () => ({ signal: AbortSignal.timeout(READ_TIMEOUT) }));
  return JSON.parse(await reply.text(), keepLargeIntegers);
}

// Calls `onEvent` whenever data arrives on the control stream, until the stream ends.
export async function follow(onEvent) {
  const stream = (await send("/v1/events", () => ({}))).body.getReader();
  while (!(await stream.read()).done) onEvent();
}

function toast(text) {
  byId("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").textContent = ""), 6000);
}

// Returns a button that sends a POST to `path`. If `question` is set, the button asks for confirmation first.
export function actionButton(verb, what, path, { body, question } = {}) {
  async function onclick() {
    if (question) {
      byId("question-text").textContent = question;
      byId("yes").textContent = verb;
      if (!(await prompt(byId("question")))) return;
    }
    toast(`${verb} ${what}…`);
    try {
      const reply = await send(path, () => ({ method: "POST", body: JSON.stringify(body) }));
      toast(`${verb} ${what}: ${reply.status === 202 ? "in progress" : "done"}`);
    } catch (error) {
      toast(`${verb} ${what} failed: ${error.message}`);
    }
    dispatchEvent(new Event("refresh"));
  }
  return h("button", { type: "button", "aria-label": `${verb} ${what}`, onclick }, verb);
}
