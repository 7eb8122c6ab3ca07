// Members, roles and breakers.

import { order } from "./api.js";
import { actions, badge, h, note, render, table } from "./dom.js";
import { hue } from "./ring.js";

const named = (name) => [h("span", { class: `swatch ${hue(name)}` }), name];

export function showMembers(members, shares, store) {
  const row = ({ name, state, app, draining, retired, stuck, damped, gateway_address }) => {
    const isLive = state === "alive" || state === "suspect";
    const path = `/v1/members/${name}`;
    const seat = store.leader === name ? "leader" : store.voters.includes(name) ? "voter" : store.learners.includes(name) && "learner";
    const question = `Drain ${name}? Its keys and roles move to other members, and its readiness check fails.`;
    return [
      named(name),
      h("div", { class: "row" }, badge(state), draining && badge(retired ? "retired" : "draining"), stuck && badge("stuck"), damped && badge("damped")),
      isLive && badge(app),
      shares.has(name) && `${(shares.get(name) * 100).toFixed(1)}%`,
      seat,
      h("code", {}, gateway_address),
      actions(
        damped && order("Undamp", name, `${path}/undamp`),
        isLive && (draining ? order("Undrain", name, `${path}/undrain`) : order("Drain", name, `${path}/drain`, { question })),
      ),
    ];
  };
  render("members", table(["Name", "State", "App", "Share", "Store", "Gateway", ""], members.map(row)));
}

export function showRoles(roles) {
  const row = ({ name, state, holder, fence, gates, candidates }) => {
    const transfer = (to) =>
      order(`Transfer to ${to}`, `the role ${name}`, `/v1/roles/${name}/transfer`, {
        body: { to },
        question: `Hand the role ${name} to ${to}? Its leader's requests and commands end first.`,
      });
    const heirs = candidates.filter((candidate) => candidate !== holder).slice(0, 2);
    const gateStates = `input ${gates.input}, output ${gates.output}`;
    return [name, badge(state), holder && named(holder), h("code", {}, String(fence)), gateStates, actions(heirs.map(transfer))];
  };
  render("roles", table(["Name", "State", "Leader", "Fence", "Standbys' gates", ""], roles.map(row)));
}

export function showBreakers(breakers) {
  const pill = ({ kind, name, state, partial }) =>
    badge(state, `${kind} ${name}: ${state.replace("_", "-")}${partial ? " for some keys" : ""}`);
  render("breakers", breakers.length ? h("div", { class: "row" }, breakers.map(pill)) : note("It has nothing to call."));
}
