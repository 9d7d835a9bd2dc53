// The figures that the page carries. `Overview` is described in weft-analysis, in `states/overview.rs`.

/**
 * @typedef {object} Row
 * @property {string} label
 * @property {number} process
 * @property {number} processes
 * @property {number} job
 * @property {boolean} is_device
 * @property {boolean} is_brief
 * @property {number[][]} shares By category and column, in percent.
 * @property {[number, number][]} totals A part and its time.
 * @property {[number, number, number][]} course A column, a part and its steps.
 * @property {number} step_ns
 */

/**
 * @typedef {object} Frame
 * @property {number | null} parent
 * @property {string} function
 * @property {number} [total_ns] Only in a tree of samples or of sleeps, like `in_kernel`.
 * @property {boolean} [in_kernel]
 */

/**
 * @typedef {object} Overview
 * @property {number} start_ns
 * @property {number} column_ns
 * @property {number} columns
 * @property {Row[]} rows
 * @property {Frame[]} nodes
 * @property {[number, string][]} states A category and a name.
 * @property {[number, number][]} parts A node and a state.
 */

/**
 * @typedef {object} Data
 * @property {Overview | null} overview
 * @property {string[]} categories
 * @property {Frame[]} sampled
 * @property {Frame[]} asleep
 * @property {[string, string][]} shortNames
 * @property {[string, string][]} hotLines A function, and the id of its hottest line in the source view.
 */

export const WAITING = 1;

/** @type {Map<string, string>} */
const shortNames = new Map();

/** `name` without the clutter that is not needed to tell it from the others. @param {string} name */
export function shortName(name) {
  return shortNames.get(name) ?? name;
}

/** @returns {Promise<Data>} */
export async function loadData() {
  const text = atob(document.getElementById('data')?.textContent ?? '');
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  /** @type {Data} */
  const data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream('gzip'))).json();
  for (const [name, short] of data.shortNames) shortNames.set(name, short);
  return data;
}

/** The children of each node, and last the roots. @param {Frame[]} nodes @returns {number[][]} */
export function childrenOf(nodes) {
  const children = Array.from({ length: nodes.length + 1 }, () => /** @type {number[]} */ ([]));
  nodes.forEach((node, index) => children[node.parent ?? nodes.length].push(index));
  return children;
}

/** A node and its callers, innermost first. @param {Frame[]} nodes @param {number | null} node @returns {number[]} */
export function ancestry(nodes, node) {
  const path = [];
  for (let at = node; at !== null; at = nodes[at].parent) path.push(at);
  return path;
}

/**
 * The one of `items` whose figures are farthest from `usual`. Where several share a pixel it stands for them, since
 * their mean would hide the one slow rank in a thousand.
 * @template Item @param {Item[]} items @param {(item: Item) => ArrayLike<number>} figures @param {number[]} usual
 */
export function standout(items, figures, usual) {
  const distances = items
    .map(figures)
    .map((own) => usual.reduce((sum, mean, index) => sum + Math.abs(own[index] - mean), 0));
  return items[distances.indexOf(Math.max(...distances))];
}

/** The mean of each place in `lists`. @param {ArrayLike<number>[]} lists @returns {number[]} */
export function meansOf(lists) {
  return Array.from(lists[0] ?? [], (_, index) => lists.reduce((sum, list) => sum + list[index], 0) / lists.length);
}
