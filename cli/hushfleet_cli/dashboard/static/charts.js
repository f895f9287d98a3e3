// Drawing with uPlot. Every chart of the timeline has the same gutter, so that their times line up.

import * as format from "./format.js";

const GUTTER = 40;
const HEIGHTS = { ruler: 26, spans: 26, lines: 64, tall: 180 };
const NARROWEST_SPAN = 4;
const TICK_STEPS_S = [
  ...[0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30],
  ...[1, 2, 5, 10, 15, 30].map((minutes) => 60 * minutes),
  ...[1, 2, 3, 6, 12].map((hours) => 3600 * hours),
  ...[1, 2, 3, 7, 14, 30, 60, 90, 180, 365, 730, 1825, 36500].map((days) => 86400 * days),
];

export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function axis(options) {
  const font = `11px ${getComputedStyle(document.body).fontFamily}`;
  const grid = { stroke: colour("grid"), width: 1 };
  return { font, stroke: colour("muted"), ticks: { show: false }, gap: 4, grid, ...options };
}

function timeChart(element, range, height, { data = [[], []], x, y, scale, series = [{}], hooks }) {
  const options = {
    width: element.clientWidth,
    height,
    padding: [y ? 7 : 0, 0, y ? 7 : 0, y ? 0 : GUTTER],
    cursor: { show: false },
    legend: { show: false },
    scales: { x: { min: range.start, max: range.end }, y: scale ?? { range: [0, 1] } },
    axes: [axis({ size: 0, space: 68, incrs: TICK_STEPS_S, values: () => [], ...x }), y ? axis({ size: GUTTER, ...y }) : { show: false }],
    series: [{}, ...series],
    hooks,
  };
  return new uPlot(options, data, element);
}

/** The time axis, which stands above the tracks. */
export function ruler(element, range) {
  const values = (chart, times, _, space, step) => {
    const fits = (time) => chart.bbox.width / uPlot.pxRatio - chart.valToPos(time, "x") > 34;
    return format.ticks(times, step).map((label, index) => (fits(times[index]) ? label : ""));
  };
  return timeChart(element, range, HEIGHTS.ruler, { x: { side: 0, size: HEIGHTS.ruler - 4, values } });
}

/** A row of bars. None is ever too narrow to see. */
export function spansChart(element, range, track) {
  const draw = (chart) => {
    paintSpans(chart, [[chart.scales.x.min, chart.scales.x.max]], track.colour, { inset: 4, opacity: 0.06 });
    paintSpans(chart, track.spans, track.colour, { inset: 4 });
  };
  return timeChart(element, range, HEIGHTS.spans, { hooks: { draw: [draw] } });
}

/** Lines, each as wide as its least and most at every time, over shading for the alerts' tracks. */
export function linesChart(element, range, track, alerts) {
  const values = track.lines.flatMap(({ points: [, lows, highs] }) => [...lows, ...highs]).filter((value) => value !== null);
  const isLog = track.threshold !== null;
  if (isLog || !values.length) values.push(track.threshold ?? 1);
  const [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const room = (high - low) / 20 || Math.abs(high) / 10 || 1;
  const scale = isLog ? { distr: 3, range: [Math.max(low, 1e-4) / 1.3, 1.5 * high] } : { range: [low - room, high + room] };
  const powers = [1e-3, 1e-2, 0.1, 1, 10, 100, 1e3, 1e4, 1e5].filter((v) => v >= scale.range[0] && v <= scale.range[1]);
  const splits = isLog ? () => powers.filter((v) => track.tall || powers.length < 4 || Math.log10(v) % 2 === 0) : undefined;
  const draw = (chart) => {
    for (const alert of alerts) paintSpans(chart, alert.spans, alert.colour, { opacity: 0.14 });
    if (isLog) paintThreshold(chart, track.threshold);
    for (const line of track.lines) paintEnvelope(chart, line);
  };
  return timeChart(element, range, track.tall ? HEIGHTS.tall : HEIGHTS.lines, {
    y: { space: track.tall ? 32 : 18, splits, filter: (_, all) => all, values: (_, all) => all.map(format.brief) },
    scale,
    hooks: { draw: [draw] },
  });
}

/** The device's and the cloud's validation, from rows of [round, device, cloud]. */
export function roundsChart(element, rounds) {
  const line = (name) => ({ stroke: colour(name), width: 2, points: { show: false } });
  const options = {
    width: element.clientWidth,
    height: 130,
    cursor: { show: false },
    legend: { show: false },
    scales: { x: { time: false } },
    axes: [axis({ size: 22, grid: { show: false }, incrs: [1, 2, 5, 10, 20, 50, 100, 500, 2000] }), axis({ size: GUTTER })],
    series: [{}, line("c0"), line("c1")],
  };
  return new uPlot(options, [0, 1, 2].map((column) => rounds.map((row) => row[column])), element);
}

/** Paint inside a chart's plotting area. `paint` is given the canvas, and the scales' functions. */
function painting(chart, paint) {
  const { ctx, bbox } = chart;
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  ctx.beginPath();
  paint(ctx, (time) => chart.valToPos(time, "x", true), (value) => chart.valToPos(value, "y", true));
  ctx.restore();
}

function paintSpans(chart, spans, name, { inset = 0, opacity = 1 }) {
  const { bbox } = chart;
  const pixel = uPlot.pxRatio;
  painting(chart, (ctx, x) => {
    for (const [start, end] of spans) {
      const left = Math.max(x(start), bbox.left - 9 * pixel);
      const right = Math.min(x(end), bbox.left + bbox.width + 9 * pixel);
      const width = Math.max(right - left, NARROWEST_SPAN * pixel);
      ctx.roundRect((left + right - width) / 2, bbox.top + inset * pixel, width, bbox.height - 2 * inset * pixel, inset && 3 * pixel);
    }
    Object.assign(ctx, { fillStyle: colour(name), globalAlpha: opacity });
    ctx.fill();
  });
}

function paintThreshold(chart, value) {
  painting(chart, (ctx, _, y) => {
    ctx.moveTo(chart.bbox.left, y(value));
    ctx.lineTo(chart.bbox.left + chart.bbox.width, y(value));
    ctx.setLineDash([4 * uPlot.pxRatio]);
    Object.assign(ctx, { strokeStyle: colour("alert"), lineWidth: uPlot.pxRatio, globalAlpha: 0.6 });
    ctx.stroke();
  });
}

/** Go out along the highs and back along the lows, for each stretch between breaks. */
function paintEnvelope(chart, { points: [times, lows, highs], colour: name }) {
  painting(chart, (ctx, x, y) => {
    for (let first = 0; first < times.length; first++) {
      if (lows[first] === null) continue;
      let last = first;
      while (last + 1 < times.length && lows[last + 1] !== null) last++;
      ctx.moveTo(x(times[first]) - 0.1, y(highs[first]));
      for (let at = first; at <= last; at++) ctx.lineTo(x(times[at]), y(highs[at]));
      for (let at = last; at >= first; at--) ctx.lineTo(x(times[at]), y(lows[at]));
      ctx.closePath();
      first = last;
    }
    const tint = colour(name);
    Object.assign(ctx, { strokeStyle: tint, fillStyle: tint, lineJoin: "round", lineWidth: 1.3 * uPlot.pxRatio });
    ctx.stroke();
    ctx.globalAlpha = 0.35;
    ctx.fill();
  });
}
