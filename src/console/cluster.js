// Shows the members, roles and breakers.

import { actionButton } from "./api.js";
import { actions, badge, h, note, render, table } from "./dom.js";
import { hue } from "./ring.js";

const nameWithSwatch = (name) => [h("span", { class: `swatch ${hue(name)}` }), name];

export function showMembers(members, shares, store) {
  const row = ({ name, state, app, draining, retired, stuck, damped, gateway_address }) => {
    const isLive = state === "alive" || state === "suspect";
    const path = `/v1/members/${name}`;
    const storeRole = store.leader === name ? "leader" : store.voters.includes(name) ? "voter" : store.learners.includes(name) && "learner";
    const question = `Drain ${name}? Its keys and roles move to other members, and its readiness check fails.`;
    return [
      nameWithSwatch(name),
      h("div", { class: "row" }, badge(state), draining && badge(retired ? "retired" : "draining"), stuck && badge("stuck"), damped && badge("damped")),
      isLive && badge(app),
      shares.has(name) && `${(shares.get(name) * 100).toFixed(1)}%`,
      storeRole,
      h("code", {}, gateway_address),
      actions(
        damped && actionButton("Undamp", name, `${path}/undamp`),
        isLive && (draining ? actionButton("Undrain", name, `${path}/undrain`) : actionButton("Drain", name, `${path}/drain`, { question })),
      ),
    ];
  };
  render("members", table(["Name", "State", "App", "Share", "Store", "Gateway", ""], members.map(row)));
}

export function showRoles(roles) {
  const row = ({ name, state, holder, fence, gates, candidates }) => {
    const transfer = (to) =>
      actionButton(`Transfer to ${to}`, `the role ${name}`, `/v1/roles/${name}/transfer`, {
        body: { to },
        question: `Transfer the role ${name} to ${to}? The transfer waits for the current leader's requests and commands to end.`,
      });
    const standbys = candidates.filter((candidate) => candidate !== holder).slice(0, 2);
    const gateStates = `input ${gates.input}, output ${gates.output}`;
    return [name, badge(state), holder && nameWithSwatch(holder), h("code", {}, String(fence)), gateStates, actions(standbys.map(transfer))];
  };
  render("roles", table(["Name", "State", "Leader", "Fence", "Standbys' gates", ""], roles.map(row)));
}

export function showBreakers(breakers) {
  const pill = ({ kind, name, state, partial }) =>
    badge(state, `${kind} ${name}: ${state.replace("_", "-")}${partial ? " for some keys" : ""}`);
  render("breakers", breakers.length ? h("div", { class: "row" }, breakers.map(pill)) : note("This node has no app, peer or service to call."));
}
