// The flat profile: each function's own time in the selection.

import { WAITING, shortName } from './data.mjs';
import { element, stackedBar } from './dom.mjs';
import { Table, addTable, figureCell } from './tables.mjs';
import { duration, percent } from './units.mjs';

/** @param {import('./profile.mjs').Profile} profile @returns {HTMLTableRowElement[]} */
function functionRows({ overview, ofParts, own, whole, categories }) {
  /** Each with its heaviest node. @type {Map<string, {node: number, ns: number, split: Float64Array, states: Float64Array}>} */
  const functions = new Map();
  overview.parts.forEach(([node, state], part) => {
    if (ofParts[part] === 0) return;
    const name = overview.nodes[node].function;
    const sums = functions.get(name) ?? {
      node,
      ns: 0,
      split: new Float64Array(categories),
      states: new Float64Array(overview.states.length),
    };
    sums.node = own[node] > own[sums.node] ? node : sums.node;
    sums.ns += ofParts[part];
    sums.split[overview.states[state][0]] += ofParts[part];
    sums.states[state] += ofParts[part];
    functions.set(name, sums);
  });
  const sorted = [...functions].sort(([, a], [, b]) => b.ns - a.ns);
  return sorted.map(([name, { node, ns, split, states }]) => {
    const main = [...states.keys()].filter((state) => states[state] >= ns / 20).sort((a, b) => states[b] - states[a]);
    const spent = main.map(
      (state) => overview.states[state][1] + (main.length > 1 ? ` ${percent(states[state], ns)}` : ''),
    );
    return element(
      'tr',
      {},
      element('td', {}, element('a', { href: `#tree?node=${node}`, title: name }, shortName(name))),
      figureCell(duration(ns)),
      figureCell(percent(ns, whole)),
      element('td', { class: 'bar' }, stackedBar(split, sorted[0][1].ns)),
      figureCell(split[WAITING] > 0 ? duration(split[WAITING]) : ''),
      element('td', {}, spent.join(', ')),
    );
  });
}

/** @param {HTMLElement} host @param {import('./profile.mjs').Selection} selection */
export function showFunctions(host, selection) {
  const table = new Table(addTable(host, ['Function', '>Own time', '>Share', '', '>Waiting', 'Spent as']));
  const update = () => table.show(functionRows(selection.profile));
  selection.addEventListener('change', update);
  update();
}
