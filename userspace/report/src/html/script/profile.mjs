// The rows and the time that are selected, and their profile.

import { WAITING } from './data.mjs';

/** @typedef {import('./data.mjs').Row} Row */
/** @typedef {[number, number]} Range The first index, and the one after the last. */

/** The time of the selection, by call path. */
export class Profile {
  /** @param {import('./data.mjs').Overview} overview @param {number} categories @param {Row[]} rows @param {Range} columns */
  constructor(overview, categories, rows, columns) {
    this.overview = overview;
    this.categories = categories;
    // A device works beside its host, so their times do not add up.
    this.rows = rows.every((row) => row.is_device) ? rows : rows.filter((row) => !row.is_device);
    this.columns = columns;
    this.isWhole = columns[0] === 0 && columns[1] === overview.columns;
    this.ofParts = new Float64Array(overview.parts.length);
    this.eachPart(this.rows, (part, ns) => (this.ofParts[part] += ns));
    /** By node and category, with its callees. */
    this.split = new Float64Array(overview.nodes.length * categories);
    this.own = new Float64Array(overview.nodes.length);
    this.total = new Float64Array(overview.nodes.length);
    this.byCategory = new Float64Array(categories);
    overview.parts.forEach(([node, state], part) => {
      const [category, ns] = [overview.states[state][0], this.ofParts[part]];
      this.own[node] += ns;
      this.byCategory[category] += ns;
      for (let at = /** @type {number | null} */ (node); ns > 0 && at !== null; at = overview.nodes[at].parent) {
        this.total[at] += ns;
        this.split[at * categories + category] += ns;
      }
    });
    this.whole = this.byCategory.reduce((sum, ns) => sum + ns, 0);
  }

  /** @param {Row[]} rows @param {(part: number, ns: number) => void} each */
  eachPart(rows, each) {
    const [first, end] = this.columns;
    for (const row of rows) {
      if (this.isWhole) for (const [part, ns] of row.totals) each(part, ns);
      else
        for (const [column, part, steps] of row.course)
          if (column >= first && column < end) each(part, steps * row.step_ns);
    }
  }

  /** A node's time by category. @param {number} node */
  splitOf(node) {
    return this.split.subarray(node * this.categories, (node + 1) * this.categories);
  }

  /** The time of each state in the nodes that are `wanted`, longest first. @param {(node: number) => boolean} wanted */
  statesIn(wanted) {
    const times = this.overview.states.map(([category, name]) => ({ category, name, ns: 0 }));
    this.overview.parts.forEach(([node, state], part) => (times[state].ns += wanted(node) ? this.ofParts[part] : 0));
    return times.filter((state) => state.ns > 0).sort((a, b) => b.ns - a.ns);
  }

  /** For each job, the rows of each of its ranks, or of each thread where it has one process. @returns {Row[][][]} */
  peers() {
    /** @param {Row[]} rows @param {(row: Row) => unknown} key @returns {Row[][]} */
    const grouped = (rows, key) => {
      const groups = new Map();
      for (const row of rows) {
        if (!groups.has(key(row))) groups.set(key(row), []);
        groups.get(key(row)).push(row);
      }
      return [...groups.values()];
    };
    return grouped(
      this.rows.filter((row) => !row.is_brief),
      (row) => row.job,
    ).map((job) => {
      const processes = grouped(job, (row) => row.process);
      return processes.length > 1 ? processes : job.map((row) => [row]);
    });
  }

  /** For each node, how much longer than the mean its busiest peer takes in it, without waits. */
  imbalance() {
    const { nodes, parts, states } = this.overview;
    const excess = new Float64Array(nodes.length);
    for (const job of this.peers()) {
      const [most, sum, times] = [0, 1, 2].map(() => new Float64Array(nodes.length));
      let members = 0;
      for (const rows of job) {
        times.fill(0);
        this.eachPart(rows, (part, ns) => (times[parts[part][0]] += states[parts[part][1]][0] === WAITING ? 0 : ns));
        for (let node = nodes.length - 1; node >= 0; node--) {
          const parent = nodes[node].parent;
          if (parent !== null) times[parent] += times[node];
          most[node] = Math.max(most[node], times[node] / rows[0].processes);
          sum[node] += times[node];
        }
        members += rows[0].processes;
      }
      most.forEach((ns, node) => (excess[node] = Math.max(excess[node], ns - sum[node] / members)));
    }
    return excess;
  }
}

/** What is selected in the timeline. It sends `change`. */
export class Selection extends EventTarget {
  /** @param {import('./data.mjs').Overview} overview @param {string[]} categories */
  constructor(overview, categories) {
    super();
    this.overview = overview;
    this.categories = categories;
    /** None stands for all. @type {Set<number>} */
    this.rows = new Set();
    /** @type {Range} */
    this.columns = [0, overview.columns];
    this.profile = new Profile(overview, categories.length, overview.rows, this.columns);
  }

  /** @param {Iterable<number>} rows @param {Range} columns */
  set(rows, columns = [0, this.overview.columns]) {
    this.rows = new Set([...rows].filter((row) => row in this.overview.rows));
    this.columns = columns;
    const chosen = this.overview.rows.filter((_, row) => this.hasRow(row));
    this.profile = new Profile(this.overview, this.categories.length, chosen, columns);
    this.dispatchEvent(new Event('change'));
  }

  /** @param {number} row */
  hasRow(row) {
    return this.rows.size === 0 || this.rows.has(row);
  }
}
