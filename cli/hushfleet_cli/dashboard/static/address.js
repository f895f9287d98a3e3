// The view lives in the address, after the #, so it can be bookmarked and Back undoes a step.

export const current = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** The address of the present view with some changes. An empty value removes its key. */
export function linkTo(changes) {
  const entries = Object.entries({ ...current(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

export const linkToPeriod = (period) => linkTo({ span: "", on: "", from: "", to: "", ...period });

export const linkToDevice = (name) => `#${new URLSearchParams({ name })}`;

/** The address of the range between two times, which are in seconds since 1970. */
export function linkToRange(start, end) {
  const [from, to] = [start, end].map((seconds) => new Date(1000 * seconds).toISOString());
  return linkToPeriod({ from, to });
}

/** The query that asks the server for the present view. */
export function query(extra = {}) {
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  return new URLSearchParams({ ...current(), zone, ...extra });
}
