// How one call path's time is spread over the ranks, or over the threads of one process.

import { WAITING, ancestry, meansOf, shortName, standout } from './data.mjs';
import { element, stackedBar, swatch } from './dom.mjs';
import { duration, percent } from './units.mjs';

/** With more peers than this, each is a column instead of a labelled bar. */
const MOST_BARS = 16;
const MOST_COLUMNS = 128;

/** @typedef {{label: string, split: Float64Array, ns: number, members: number}} Peer */

/** The peers in the job that spends most time in the nodes that are `inside`. @param {import('./profile.mjs').Profile} profile @param {boolean[]} inside @returns {Peer[]} */
function peersIn(profile, inside) {
  const { parts, states } = profile.overview;
  const jobs = profile.peers().map((job) =>
    job.map((rows) => {
      const [split, members] = [new Float64Array(profile.categories), rows[0].processes];
      profile.eachPart(
        rows,
        (part, ns) => (split[states[parts[part][1]][0]] += inside[parts[part][0]] ? ns / members : 0),
      );
      const label = rows.length > 1 ? rows[0].label.replace(/, [^,]*$/, '') : rows[0].label;
      return { label, split, ns: split.reduce((sum, ns) => sum + ns, 0), members };
    }),
  );
  const sum = (/** @type {Peer[]} */ job) => job.reduce((sum, peer) => sum + peer.ns * peer.members, 0);
  return jobs.sort((a, b) => sum(b) - sum(a))[0] ?? [];
}

/** @param {Peer[]} peers */
function spreadChart(peers) {
  const most = Math.max(...peers.map((peer) => peer.ns));
  if (peers.length <= MOST_BARS) {
    const cells = peers.flatMap(({ label, split, ns }) => [
      element('span', {}, label),
      stackedBar(split, most),
      element('span', { class: 'figure' }, duration(ns)),
    ]);
    return [element('div', { class: 'bars' }, ...cells)];
  }
  const [block, usual] = [Math.ceil(peers.length / MOST_COLUMNS), meansOf(peers.map((peer) => peer.split))];
  const shown = peers.flatMap((_, first) =>
    first % block === 0 ? [standout(peers.slice(first, first + block), (peer) => peer.split, usual)] : [],
  );
  const columns = shown.map(({ label, split, ns }) =>
    Object.assign(stackedBar(split, most), { title: `${label}: ${duration(ns)}` }),
  );
  const ends = [peers[0], peers[peers.length - 1]].map((peer) => element('span', {}, peer.label));
  return [
    element('small', {}, duration(most)),
    element('div', { class: 'columns' }, ...columns),
    element('small', { class: 'ends' }, ...ends),
  ];
}

/** @param {Peer[]} peers @param {string} title @param {(peer: Peer) => number} time */
function extremes(peers, title, time) {
  const sorted = [...peers].sort((a, b) => time(a) - time(b));
  const [least, most] = [sorted[0], sorted[sorted.length - 1]];
  const mean =
    peers.reduce((sum, peer) => sum + time(peer) * peer.members, 0) /
    peers.reduce((sum, peer) => sum + peer.members, 0);
  const text = `least ${duration(time(least))} (${least.label}), mean ${duration(mean)}, most ${duration(time(most))} (${most.label})`;
  return time(most) > 0 ? element('p', { class: 'extremes' }, element('b', {}, `${title}: `), text) : '';
}

/** @param {HTMLElement} host @param {import('./profile.mjs').Profile} profile @param {number} node @param {string | undefined} line The id of its source line. */
export function showSpread(host, profile, node, line) {
  const { nodes } = profile.overview;
  const inside = nodes.map(() => false);
  nodes.forEach(({ parent }, index) => (inside[index] = index === node || (parent !== null && inside[parent])));
  const [name, peers] = [nodes[node].function, peersIn(profile, inside)];
  const states = profile
    .statesIn((index) => inside[index])
    .slice(0, 6)
    .map(({ category, name, ns }) => {
      return element('span', {}, swatch(category), `${name} ${duration(ns)} (${percent(ns, profile.total[node])})`);
    });
  const callers = ancestry(nodes, node)
    .slice(1, 4)
    .map((caller) => ` ← ${shortName(nodes[caller].function)}`);
  const links = [
    element('a', { href: `#flame?node=${node}` }, 'flame graph'),
    line ? element('a', { href: `#${line}` }, 'source') : '',
  ];
  host.replaceChildren(
    element('h3', {}, name),
    element('small', {}, ...callers),
    element('p', { class: 'facts' }, ...states),
    element('p', { class: 'facts' }, ...links),
  );
  if (peers.length > 1 && profile.total[node] > 0) {
    host.append(
      ...spreadChart(peers),
      extremes(peers, 'Without waits', (peer) => peer.ns - peer.split[WAITING]),
      extremes(peers, 'Waiting', (peer) => peer.split[WAITING]),
      peers[0].members > 1 ? element('small', {}, `Each figure is the mean of ${peers[0].members} ranks.`) : '',
    );
  }
}
