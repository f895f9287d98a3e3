// The fleet's page.

import * as address from "./address.js";
import { roundsChart } from "./charts.js";
import { byId, fill, h, icon, pill, tinted } from "./dom.js";
import * as format from "./format.js";

const FILTERS = { all: "Devices", attention: "Need attention", connected: "Connected", opened: "Open to your key" };
let chart;

export const source = () => `api/fleet?${address.query()}`;

export function open() {
  byId("search").value = address.current().search ?? "";
}

export function show(view) {
  fill("filters", Object.entries(FILTERS).map(([key, label]) => filter(key, label, view.counts[key])));
  fill("found", view.loading && !view.cloud.fault ? "Checking for alerts…" : `${format.count(view.found)} of ${format.count(view.counts.all)}`);
  const columns = {
    name: "Device",
    state: "State",
    alerts: view.lookback ? `Alerts in ${view.lookback}` : "Alerts",
    contact: "Last contact",
    waiting: "Waiting",
    release: "Release",
  };
  const headings = Object.entries(columns).map(heading);
  fill(
    "devices",
    h("thead", {}, h("tr", {}, headings, h("th.opens", { scope: "col" }, "Your key opens"))),
    h("tbody", {}, view.rows.map(row)),
  );
  const nothing = view.counts.all ? "No device matches." : "This fleet has no devices yet.";
  fill("pager", !view.found && h("p.nothing", {}, nothing), view.pages > 1 && pager(view));
  showModel(view.model);
}

function filter(key, label, count) {
  const isCurrent = (address.current().show ?? "all") === key;
  return h(
    `a.tile.${key === "attention" && count ? "alert" : ""}`,
    { href: address.linkTo({ show: key, page: "" }), "aria-current": isCurrent },
    h("span.label", {}, label),
    h("strong", {}, format.count(count)),
  );
}

function heading([key, label]) {
  const { sort = "state", reverse } = address.current();
  const order = sort === key && (reverse ? "descending" : "ascending");
  const href = address.linkTo({ sort: key, reverse: order === "ascending" && "true", page: "" });
  return h(`th.${key}`, { scope: "col", "aria-sort": order }, h("a", { href }, label, icon("down")));
}

function row(device) {
  const contact = device.last_contact;
  const figure = (key, value) => h(`td.${key}.${value ? "" : "quiet"}`, {}, value === null ? "–" : format.count(value));
  return h(
    `tr.${device.opens ? "" : "locked"}`,
    {},
    h("th.name", { scope: "row" }, h("a", { href: address.linkToDevice(device.name) }, device.name)),
    h("td.state", {}, h("span", {}, pill(device.state)), h("span.quiet", {}, device.state.detail)),
    figure("alerts", device.alerts),
    h("td.contact", { title: contact && format.full(new Date(contact)) }, contact ? format.ago(contact) : "never"),
    figure("waiting", contact && device.waiting),
    figure("release", device.release || null),
    h("td.opens", {}, device.opens || [icon("lock"), "Nothing"]),
  );
}

function pager({ page, pages }) {
  const step = (to, label, direction) =>
    h("a.button", { href: to >= 1 && to <= pages && address.linkTo({ page: to }), "aria-label": label }, icon(direction));
  return h(
    "nav",
    { "aria-label": "Pages" },
    h("span.quiet", {}, `Page ${page} of ${pages}`),
    h("div.stepper.small", {}, step(page - 1, "Previous page", "left"), step(page + 1, "Next page", "right")),
  );
}

function showModel(model) {
  byId("model").hidden = !model;
  chart?.destroy();
  chart = undefined;
  if (!model) return;
  const key = (name, colour) => h("span.key", tinted(colour), name);
  const validation = `Validation ${model.measure} by round of training`;
  fill(
    "model-text",
    h("h2", {}, `Release ${model.version}`),
    h("p", {}, model.task),
    model.rounds.length > 1 && h("p.quiet", {}, validation, h("br"), key("device", "c0"), key("cloud", "c1")),
  );
  if (model.rounds.length > 1) chart = roundsChart(byId("model-chart"), model.rounds);
}

byId("search").addEventListener("input", ({ target }) => {
  location.replace(address.linkTo({ search: target.value, page: "" }));
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || byId("fleet").hidden || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").focus();
});
