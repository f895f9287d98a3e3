// The figures and lists around a device's timeline.

import { linkToPeriod } from "./address.js";
import { byId, fill, h, icon, tinted } from "./dom.js";
import * as format from "./format.js";

const header = (title, aside) => h("header", {}, h("h2", {}, title), h("span.quiet", {}, aside));
const nothing = (text) => h("p.nothing", {}, text);

export function show(view) {
  fill("tiles", view.tiles.map((each) => tile(each, view.partial && each.is_total)));
  fill("days", view.days.has_values ? dailyValues(view.days) : dailyBars(view.days));
  fill("alerts", list("Alerts", view.alerts, view.partial ? "No alerts so far." : "No alerts in this period."));
  fill("episodes", view.episodes && list("Episodes", view.episodes, "No episodes in this period."));
  byId("episodes").hidden = !view.episodes;
  fill("quality", quality(view.quality));
}

function tile({ label, value, hint, tone, link }, isPartial) {
  return h(
    `${link ? "a" : "div"}.tile.${tone}`,
    { href: link && linkToPeriod(link) },
    h("span.label", {}, label, isPartial && h("span.badge", { title: "Records are missing, so this may be too low" }, "partial")),
    h("strong", {}, value),
    h("span.hint", {}, hint, link && icon("right")),
  );
}

function dailyBars({ title, series, rows }) {
  if (!series.length) return [header(title), nothing("None in this period.")];
  if (rows.length === 1) return [header("Totals", format.day(format.fromDay(rows[0].day))), totals(series, rows[0].minutes)];
  const sum = (row) => row.minutes.reduce((a, b) => a + b, 0);
  const most = Math.max(...rows.map(sum));
  const isRoomy = rows.length <= 7;
  const labelEvery = Math.ceil(rows.length / 5);

  function bar(row, index) {
    const when = format.fromDay(row.day);
    const parts = series.map((each, place) => ({ ...each, minutes: row.minutes[place] })).filter((part) => part.minutes);
    const lines = [`${format.day(when)}: ${row.total}`, ...parts.map((part) => `${part.name}: ${part.minutes.toFixed(1)} min`)];
    const label = isRoomy ? [format.weekday(when), h("small", {}, format.date(when))] : index % labelEvery === 0 && format.date(when);
    return h(
      "a.day",
      { href: row.link && linkToPeriod(row.link), title: lines.join("\n"), "aria-label": lines.join(", ") },
      h(
        "span.plot",
        {},
        isRoomy && sum(row) > 0 && h("small", {}, row.total),
        h("span.stack", { "--share": sum(row) / most }, parts.map((part) => h("i", { ...tinted(part.colour), "--share": part.minutes / sum(row) }))),
      ),
      h("span.when", {}, label),
    );
  }

  const legend = series.map(({ name, colour }) => h("li.key", tinted(colour), name));
  return [header(title), h(`div.bars.${isRoomy ? "roomy" : ""}`, {}, rows.map(bar)), h("ul.legend", {}, legend)];
}

function totals(series, minutes) {
  const line = ({ name, colour, total }, index) =>
    h("li", tinted(colour), h("span", {}, name), h("i", { "--share": minutes[index] / Math.max(...minutes) }), h("span", {}, total));
  return h("ul.totals", {}, series.map(line));
}

function dailyValues({ rows }) {
  const headings = ["Day", "Lowest", "Mean", "Highest"].map((text) => h("th", { scope: "col" }, text));
  const line = ({ day, link, values }) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, h("a", { href: linkToPeriod(link) }, format.day(format.fromDay(day)))),
      values.map((value) => h("td", {}, value)),
    );
  const lines = rows.filter((row) => row.values).reverse().map(line);
  return [header("By day"), h("div.scroll", {}, h("table.values", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, lines)))];
}

function list(title, { total, rows }, ifNone) {
  const item = ({ title, colour, start, length, detail, link }) =>
    h(
      "li",
      {},
      h(
        "a",
        { href: linkToPeriod(link), ...tinted(colour) },
        h("span.what", {}, h("b", {}, title), detail && h("span.quiet", {}, detail)),
        h("time.quiet", { datetime: start }, format.moment(new Date(start))),
        h("span.length", {}, length),
        icon("right"),
      ),
    );
  const aside = total > rows.length ? `The last ${rows.length} of ${format.count(total)}` : total > 0 && format.count(total);
  return [header(title, aside), total ? h("ol.list.scroll", {}, rows.map(item)) : nothing(ifNone)];
}

function quality(rows) {
  if (!rows.length) return [header("Sensor quality"), nothing("No readings in this period.")];
  const found = ({ title, colour, share, length, channels }) =>
    h("li.key", tinted(colour), h("span", {}, title, h("span.quiet", {}, channels.join(", "))), h("span.quiet", {}, length), h("b", {}, share));
  const line = (row) => (row.fraction ? found(row) : h("li.key.none", {}, h("span", {}, row.title), "none"));
  const part = ({ colour, fraction }) => fraction > 0 && h("i", { ...tinted(colour), "--share": fraction });
  return [
    header("Sensor quality"),
    h("div.meter", {}, rows.map(part)),
    h("ul.shares", {}, rows.map(line)),
  ];
}
