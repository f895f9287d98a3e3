// The timeline: a chart for each track, what is under the pointer, and zooming and panning.

import { linkToRange } from "./address.js";
import * as charts from "./charts.js";
import { byId, fill, h, tinted } from "./dom.js";
import * as format from "./format.js";
import { listen } from "./gestures.js";

const SETTLE_MS = 150; // from the last move of a gesture until its range is fetched
const LENGTHS_S = [0.2, 20 * 365 * 86400]; // the shortest and the longest range
const PICK_REACH = 8; // pixels
const area = byId("timeline");
let rows = []; // the ruler's first, and then each track's
let range;
let drawn;
let settling;

export function show({ tracks, period, windows, signal_note }) {
  fill("timeline-note", windows ? signal_note : "There are no readings in this period.");
  const picture = JSON.stringify([tracks, period.start, period.end, area.clientWidth, charts.colour("grid")]);
  if (picture === drawn || settling) return;
  drawn = picture;
  range = { start: period.start, end: period.end };
  for (const { chart } of rows) chart.destroy();
  rows = [undefined, ...tracks].map((track) => ({ track, plot: h("div.canvas"), summary: h("span.quiet", {}, track?.summary) }));
  byId("tracks").replaceChildren(...rows.flatMap(elements));
  const alerts = tracks.filter((track) => track.group === "Alerts" && track.spans);
  for (const row of rows) {
    const draw = !row.track ? charts.ruler : row.track.spans ? charts.spansChart : charts.linesChart;
    row.chart = draw(row.plot, range, row.track, alerts);
  }
}

function elements({ track, plot, summary }, index) {
  if (!track) return [h("div.track.ruler", {}, h("div"), plot)];
  const label = h("div.name", {}, h("span.key", { ...tinted(track.colour), title: track.title }, h("span", {}, track.title)), summary);
  if (track.lines.length > 1) {
    label.append(h("span.legend", {}, track.lines.map((line) => h("span.key", tinted(line.colour), line.name))));
  }
  const heading = track.group !== rows[index - 1].track?.group && h("h3", {}, track.group);
  return [heading, h(`div.track.${track.spans ? "spans" : "lines"}`, {}, label, plot)].filter(Boolean);
}

function timeAt(clientX) {
  const { left, width } = rows[0].chart.over.getBoundingClientRect();
  return range.start + ((clientX - left) / width) * (range.end - range.start);
}

/** Move the charts at once, with the data that they have, and fetch the range once it settles. */
function moveTo(start, end) {
  if (end - start < LENGTHS_S[0] || end - start > LENGTHS_S[1]) return;
  range = { start, end };
  for (const { chart } of rows) chart.setScale("x", { min: start, max: end });
  clearTimeout(settling);
  settling = setTimeout(() => {
    settling = drawn = undefined;
    location.hash = linkToRange(start, end);
  }, SETTLE_MS);
}

function zoom(factor, clientX) {
  const centre = clientX === undefined ? (range.start + range.end) / 2 : timeAt(clientX);
  moveTo(centre + factor * (range.start - centre), centre + factor * (range.end - centre));
}

function pan(shiftInPixels) {
  const shift = timeAt(shiftInPixels) - timeAt(0);
  moveTo(range.start + shift, range.end + shift);
}

/** Zoom in on the bars at a place, if any are there. */
function pick(clientX) {
  const [from, to] = [clientX - PICK_REACH, clientX + PICK_REACH].map(timeAt);
  const near = rows.flatMap(({ track }) => track?.spans ?? []).filter(([start, end]) => start <= to && end >= from);
  const [start, end] = [Math.min(...near.flat()), Math.max(...near.flat())];
  const room = Math.max((end - start) / 10, 5);
  if (near.length && end - start + 2 * room < range.end - range.start) moveTo(start - room, end + room);
}

/** Show the time under the pointer, and each chart's value there in place of its summary. */
function point(clientX) {
  const time = timeAt(clientX);
  const isInside = time >= range.start && time <= range.end;
  cover("crosshair", isInside ? [clientX, clientX] : undefined);
  fill("moment", isInside && format.moment(format.fromSeconds(time)));
  for (const { track, summary } of rows.slice(1)) {
    const values = track.lines.map((line) => valueAt(line.points, time, timeAt(6) - timeAt(0)));
    summary.textContent = isInside && values.length ? values.join(" · ") : track.summary;
  }
}

function valueAt([times, lows, highs], time, reach) {
  const distance = (index) => Math.abs(times[index] - time);
  const nearest = times.reduce((best, _, index) => (distance(index) < distance(best) ? index : best), 0);
  const isJoined = (lows[nearest + Math.sign(time - times[nearest])] ?? null) !== null;
  if ((lows[nearest] ?? null) === null || !(isJoined || distance(nearest) <= reach)) return "–";
  return [...new Set([lows[nearest], highs[nearest]].map(format.number))].join(" to ");
}

/** Lay an element over the tracks between two places, or hide it. */
function cover(id, places) {
  const element = byId(id);
  element.hidden = !places;
  if (!places) return;
  element.style.left = `${Math.min(...places) - area.getBoundingClientRect().left}px`;
  element.style.width = `${Math.abs(places[1] - places[0])}px`;
}

listen(area, {
  point,
  pan,
  zoom,
  pick,
  brush: (places) => cover("brush", places),
  select: (places) => moveTo(timeAt(Math.min(...places)), timeAt(Math.max(...places))),
});
byId("zoom-in").addEventListener("click", () => zoom(1 / 2));
byId("zoom-out").addEventListener("click", () => zoom(2));
