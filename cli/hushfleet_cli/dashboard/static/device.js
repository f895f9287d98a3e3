// A device's page: its heading, its controls, and what it says when there is nothing to show.

import * as address from "./address.js";
import { byId, fill, h, icon, pill } from "./dom.js";
import * as format from "./format.js";
import * as panels from "./panels.js";
import * as timeline from "./timeline.js";

const SPANS = { hour: "Hour", day: "Day", week: "Week", month: "Month", all: "All" };
const EXPORTS = { minutes: "Minutes by day", episodes: "Episodes", alerts: "Alerts", windows: "Every window" };
const form = byId("range-form");

export const source = () => `api/device?${address.query({ pixels: Math.min(innerWidth, 8000) })}`;

export function open(name) {
  fill("name", name);
  for (const id of ["state", "facts", "notices", "empty"]) fill(id);
  byId("history").hidden = true;
}

export function show(view) {
  fill("state", view.device && pill(view.device.state));
  fill("facts", view.device && facts(view).map((fact) => fact && h("span", {}, fact)));
  fill("notices", view.notices.map(notice));
  const symbol = icon(view.device?.opens === "" ? "lock" : "pulse");
  fill("empty", view.empty && h(`div.card.empty.${view.loading ? "loading" : ""}`, { role: "status" }, symbol, h("p", {}, view.empty)));
  byId("history").hidden = Boolean(view.empty);
  if (view.empty) return;
  showControls(view);
  panels.show(view);
  timeline.show(view);
}

function facts({ device, complete_until }) {
  const meaning = "The device's own signatures show that no record before this time is missing.";
  return [
    complete_until && h("span.proven", { title: meaning }, icon("check"), `Complete until ${format.full(new Date(complete_until))}`),
    device.last_contact && `Last contact ${format.ago(device.last_contact)}`,
    device.release && `Release ${device.release}`,
    `Times in ${address.query().get("zone").replaceAll("_", " ")}`,
  ];
}

function notice({ tone, text, details, link }) {
  if (details.length) {
    return h(`details.notice.${tone}`, {}, h("summary", {}, text), h("ul", {}, details.map((line) => h("li", {}, line))));
  }
  return h(`p.notice.${tone}`, {}, text, link && [" ", h("a", { href: address.linkToPeriod(link) }, "Show them")]);
}

function showControls({ period, lanes, lane, episodes, name }) {
  const choice = (label, href, isCurrent) => h("a", { href, "aria-current": isCurrent }, label);
  const { on } = address.current();
  fill("spans", Object.entries(SPANS).map(([span, label]) => choice(label, address.linkToPeriod({ span, on }), span === period.span)));
  fill("lanes", lanes.length > 1 && lanes.map(({ key, title }) => choice(title, address.linkTo({ lane: key }), key === lane)));
  fill("period", format.period(period.start, period.end));
  byId("earlier").href = address.linkToPeriod(period.earlier);
  byId("later").href = address.linkToPeriod(period.later);
  byId("fit").href = address.linkToPeriod(period.fitted ?? { span: "all" });
  if (!byId("range").open) {
    form.from.value = format.forInput(period.start);
    form.to.value = format.forInput(period.end);
  }
  const tables = Object.keys(EXPORTS).slice(episodes ? 0 : 2);
  const link = (table) => ({ href: `export/${table}.csv?${address.query()}`, download: `${name}-${table}.csv` });
  fill("exports", tables.map((table) => h("a", link(table), EXPORTS[table], h("span.quiet", {}, "CSV"))));
}

form.addEventListener("input", () => {
  const isBackwards = new Date(form.to.value) <= new Date(form.from.value);
  form.to.setCustomValidity(isBackwards ? "The end must be after the start." : "");
});

form.addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = address.linkToRange(new Date(form.from.value) / 1000, new Date(form.to.value) / 1000);
});

// A link below the timeline changes what it shows, so bring it into view.
document.querySelector(".columns").addEventListener("click", ({ target }) => {
  if (target.closest("a")) byId("timeline-card").scrollIntoView({ block: "start" });
});
