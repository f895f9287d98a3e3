// Dates and numbers, in the browser's language and time zone.

const formatter = (options) => new Intl.DateTimeFormat(undefined, options);
const DATE = { day: "numeric", month: "short" };
const MINUTE = { hour: "numeric", minute: "2-digit" };
const SECOND = { ...MINUTE, second: "2-digit" };
const DAY_S = 86400;

export const fromSeconds = (seconds) => new Date(1000 * seconds);
export const fromDay = (day) => new Date(`${day}T12:00`);

export const date = formatter(DATE).format;
export const weekday = formatter({ weekday: "short" }).format;
export const day = formatter({ weekday: "short", ...DATE }).format;
export const moment = formatter({ weekday: "short", ...DATE, ...SECOND }).format;
export const full = formatter({ dateStyle: "medium", timeStyle: "short" }).format;
export const count = new Intl.NumberFormat().format;
export const number = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 4 }).format;
export const brief = (value) =>
  value.toLocaleString(undefined, { maximumSignificantDigits: 4, notation: Math.abs(value) < 1e4 ? "standard" : "compact" });

const isMidnight = (when) => when.toTimeString().startsWith("00:00:00") && !when.getMilliseconds();

export function period(start, end) {
  const [from, to] = [start, end].map(fromSeconds);
  if (isMidnight(from) && isMidnight(to)) {
    const weekdays = end - start < 1.5 * DAY_S ? { weekday: "long" } : {};
    return formatter({ ...weekdays, ...DATE, year: "numeric" }).formatRange(from, to - 1);
  }
  const year = from.getFullYear() === new Date().getFullYear() ? {} : { year: "numeric" };
  const time = end - start > 14 * DAY_S ? {} : end - start > 600 ? MINUTE : SECOND;
  return formatter({ ...DATE, ...year, ...time }).formatRange(from, to);
}

/** Label the ticks of a time axis, which are `step` seconds apart. */
export function ticks(times, step) {
  const fractions = step < 1 ? { fractionalSecondDigits: step < 0.1 ? 2 : 1 } : {};
  const clock = formatter(step < 60 ? { ...SECOND, ...fractions } : MINUTE).format;
  const month = formatter({ month: "short", year: "numeric" }).format;
  const label = (when) => (step > 27 * DAY_S ? month : step >= DAY_S || isMidnight(when) ? date : clock)(when);
  return times.map(fromSeconds).map(label);
}

export function ago(text) {
  const seconds = (Date.now() - new Date(text)) / 1000;
  if (seconds < 15) return "just now";
  const units = [["days", DAY_S], ["h", 3600], ["min", 60], ["s", 1]];
  const [unit, size] = units.find(([, size]) => seconds >= (size === DAY_S ? 2 : 1) * size);
  return `${Math.floor(seconds / size)} ${unit} ago`;
}

/** A time as the value of a datetime-local input. */
export function forInput(seconds) {
  const offset = 60 * fromSeconds(seconds).getTimezoneOffset();
  return fromSeconds(seconds - offset).toISOString().slice(0, 19);
}
