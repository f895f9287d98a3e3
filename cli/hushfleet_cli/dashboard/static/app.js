// Asks this machine's server for the view in the address, on every change and on a beat.

import * as address from "./address.js";
import * as device from "./device.js";
import { byId, fill, h } from "./dom.js";
import * as fleet from "./fleet.js";
import * as format from "./format.js";

const WHILE_LOADING_S = 0.5;
const RETRY_S = 5;
let request = new AbortController();
let timer;
let shown; // a device's name, or "" for the fleet

async function refresh() {
  clearTimeout(timer);
  request.abort();
  const { signal } = (request = new AbortController());
  const { hash } = location;
  const name = address.current().name ?? "";
  const page = name ? device : fleet;
  if (name !== shown) open(page, name);
  const { view, refusal } = await ask(page.source(), signal);
  if (signal.aborted) return;
  const isLoading = view?.loading && !view.cloud.fault;
  timer = setTimeout(refresh, 1000 * (isLoading ? WHILE_LOADING_S : (view?.cloud.beat ?? RETRY_S)));
  if (view) {
    showCloud(view.cloud);
    page.show(view);
  } else if (refusal) {
    const restart = h("a", { href: name ? address.linkToDevice(name) : "#" }, "Start again");
    fill("trouble", h("p.notice.warning", {}, refusal, " ", restart));
  } else {
    fill("heard", h("span.pill.alert", {}, "Stopped"));
    fill("trouble", h("p.notice.alert", {}, "The dashboard's command has stopped, so this page is not being updated."));
  }
  document.body.dataset.shown = hash;
}

/** Return the view, or why the server refuses it, or neither if the server does not answer. */
async function ask(url, signal) {
  try {
    const response = await fetch(url, { signal });
    return response.ok ? { view: await response.json() } : { refusal: await response.text() };
  } catch {
    return {};
  }
}

function open(page, name) {
  const section = byId(name ? "device" : "fleet");
  for (const each of document.querySelectorAll("main > section")) each.hidden = each !== section;
  document.title = `${name || "Fleet"} · Hushfleet`;
  page.open(name);
  if (shown !== undefined) section.querySelector("h1").focus({ preventScroll: true });
  scrollTo(0, 0);
  shown = name;
}

function showCloud({ reader, beat, heard, fault, refused }) {
  const isLate = heard && Date.now() - new Date(heard) > Math.max(30_000, 4000 * beat);
  const tone = fault ? "alert" : isLate || !heard ? "warning" : "good";
  const text = heard ? `Heard from the cloud ${format.ago(heard)}` : "Waiting for the cloud";
  fill("reader", ` for ${reader}`);
  fill("heard", h(`span.pill.bare.${tone}`, { title: heard && format.full(new Date(heard)) }, text));
  const summary = refused ? "The cloud has refused this key." : "The cloud is not answering.";
  const since = heard ? ` This is what it had sent by ${format.full(new Date(heard))}.` : "";
  fill("trouble", fault && h("details.notice.alert", {}, h("summary", {}, summary + since), fault));
}

function closeMenus(keep) {
  for (const menu of document.querySelectorAll("details.menu[open]")) {
    if (menu === keep) continue;
    menu.open = false;
    if (menu.contains(document.activeElement)) menu.firstElementChild.focus();
  }
}

addEventListener("click", ({ target }) => closeMenus(target.closest("a") ? null : target.closest("details")));
addEventListener("keydown", ({ key }) => key === "Escape" && closeMenus());
addEventListener("hashchange", () => closeMenus());
addEventListener("hashchange", refresh);
addEventListener("resize", refresh);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refresh);
refresh();
