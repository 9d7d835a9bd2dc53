// Writes numbers as the rest of the report does, and reads them back to sort a table.

/** Three significant digits, such as `1.25 ms`. @param {number} ns @returns {string} */
export function duration(ns) {
  const units = ['ns', 'µs', 'ms', 's'];
  let [shown, unit] = [ns, 0];
  while (shown >= 999.5 && unit + 1 < units.length) [shown, unit] = [shown / 1000, unit + 1];
  const decimals = unit === 0 || shown >= 99.95 ? 0 : shown >= 9.995 ? 1 : 2;
  return `${shown.toFixed(decimals)} ${units[unit]}`;
}

/** Such as `31%` or `0.4%`. @param {number} part @param {number} whole @returns {string} */
export function percent(part, whole) {
  const value = whole > 0 ? (100 * part) / whole : 0;
  return `${value.toFixed(value !== 0 && value < 9.95 ? 1 : 0)}%`;
}

/** A time in seconds, with the decimals that tell it from one `stepNs` away. @param {number} ns @param {number} stepNs */
export function seconds(ns, stepNs) {
  return (ns / 1e9).toFixed(Math.min(Math.max(9 - Math.floor(Math.log10(stepNs)), 0), 9));
}

/** @type {Record<string, number>} */
const SCALES = { µs: 1e3, ms: 1e6, s: 1e9, kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12, PB: 1e15 };

/** The first figure in `text`, in its base unit, or -1. @param {string} text @returns {number} */
export function figureIn(text) {
  const [, digits, unit] = /(\d[\d,]*(?:\.\d+)?)(?: (µs|ms|s|[kMGTP]B)\b)?/.exec(text) ?? [];
  return digits ? Number(digits.replaceAll(',', '')) * (SCALES[unit] ?? 1) : -1;
}
