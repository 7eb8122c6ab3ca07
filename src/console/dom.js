// Builds and updates the page. A string only ever becomes a text node or an attribute's value, and never markup.

const SVG_TAGS = new Set(["svg", "g", "circle", "text", "title", "polygon", "polyline"]);
// The states that get each colour of badge. Any other state is grey.
const TONES = {
  good: ["alive", "healthy", "closed", "leading", "completed"],
  warn: ["suspect", "half_open", "pausing", "paused", "draining", "damped", "compensating", "skipped", "stopped"],
  bad: ["faulty", "unhealthy", "open", "vacant", "stuck", "failed"],
};

export const byId = (id) => document.getElementById(id);
export const number = (value) => Math.round(value).toLocaleString("en");
export const time = (text) => new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

// Creates an element. Nested arrays of children are flattened, and falsy children other than 0 are skipped.
export function h(tag, { onclick, ...attributes } = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.onclick = onclick ?? null;
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function badge(state, text = state.replace("_", "-"), tone) {
  tone ??= Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "quiet";
  return h("span", { class: `badge ${tone}` }, text);
}

export function table(headings, rows) {
  const head = h("tr", {}, headings.map((heading) => h("th", {}, heading)));
  // A narrow page shows each cell below its own heading.
  const line = (row) => h("tr", {}, row.map((cell, column) => h("td", { "data-heading": headings[column] }, cell)));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows.map(line)));
}

export const note = (text, tone = "quiet") => h("p", { class: tone }, text);
export const actions = (...buttons) => h("div", { class: "actions" }, buttons);

// Replaces the children of the element `id`. Only the nodes that differ are changed, so that focus and selection
// survive an update.
export function render(id, ...children) {
  patch(byId(id), h("div", {}, children));
}

function patch(shown, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    // A button that now does something else must not inherit the focus.
    const isAlike = old?.nodeName === child.nodeName && old.ariaLabel === child.ariaLabel;
    if (!old) shown.append(child);
    else if (!isAlike) old.replaceWith(child);
    else if (child.nodeType === Node.TEXT_NODE) old.data === child.data || (old.data = child.data);
    else {
      for (const name of old.getAttributeNames()) child.hasAttribute(name) || old.removeAttribute(name);
      for (const { name, value } of child.attributes) old.getAttribute(name) === value || old.setAttribute(name, value);
      old.onclick = child.onclick;
      patch(old, child);
    }
  });
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
}

// Opens a dialog, and resolves with the value of the button that closed it.
export function prompt(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}
