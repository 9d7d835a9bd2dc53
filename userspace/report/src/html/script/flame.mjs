// A flame graph that zooms and searches, with its roots on top.

import { ancestry, childrenOf, shortName } from './data.mjs';
import { all, button, element, onKeys, searchBox, targetOf } from './dom.mjs';
import { duration, percent } from './units.mjs';

/**
 * @typedef {object} Source One measure of time by call path.
 * @property {string} name
 * @property {import('./data.mjs').Frame[]} nodes
 * @property {(node: number) => number} total
 * @property {(node: number) => string} tone A variable of the style sheet.
 */

const [FRAME_HEIGHT, LETTER_WIDTH, THINNEST_FRAME] = [19, 6.7, 2];
/** A narrower frame is drawn without what it calls, which would be a tall, empty spike. */
const THINNEST_CALLER = 12;

/** `name` in `letters`. It loses its middle, since similar names differ at either end. @param {string} name @param {number} letters */
function squeezed(name, letters) {
  if (name.length <= letters) return name;
  return letters < 5 ? '' : `${name.slice(0, (letters - 1) >> 1)}…${name.slice(-(letters >> 1))}`;
}

/** @param {import('./data.mjs').Data} data @param {import('./profile.mjs').Selection | undefined} selection @returns {Source[]} */
export function flameSources(data, selection) {
  /** @param {string} name @param {import('./data.mjs').Frame[]} nodes @param {string} tone @returns {Source} */
  const ofRun = (name, nodes, tone) => ({
    name,
    nodes,
    total: (node) => nodes[node].total_ns ?? 0,
    tone: (node) => (nodes[node].in_kernel ? '--kernel' : tone),
  });
  const sources = [
    ofRun('On a CPU, whole run', data.sampled, '--category-0'),
    ofRun('Asleep, whole run', data.asleep, '--category-7'),
  ];
  if (selection) {
    const tone = (/** @type {number} */ node) => {
      const split = selection.profile.splitOf(node);
      return `--category-${split.indexOf(Math.max(...split))}`;
    };
    sources.unshift({
      name: 'All time in the selection',
      nodes: selection.overview.nodes,
      total: (node) => selection.profile.total[node],
      tone,
    });
  }
  return sources.filter((source) => source.nodes.length > 0);
}

export class Flame {
  /** @param {HTMLElement} host @param {Source[]} sources @param {EventTarget | undefined} selection */
  constructor(host, sources, selection) {
    this.sources = sources;
    this.source = sources[0];
    this.children = childrenOf(this.source.nodes);
    /** The node that fills the width. @type {number | null} */
    this.root = null;
    this.search = '';
    this.measure = element(
      'select',
      { 'aria-label': 'Measure' },
      ...sources.map((source) => element('option', {}, source.name)),
    );
    this.measure.addEventListener('change', () => this.reveal(null, this.measure.selectedIndex));
    this.matched = element('span', { class: 'matched', 'aria-live': 'polite' });
    const box = searchBox('Search', (text) => {
      this.search = text;
      this.draw();
    });
    this.graph = element('div', { class: 'flame' });
    this.status = element('p', { class: 'status', 'aria-live': 'polite' });
    host.append(
      element(
        'div',
        { class: 'tools' },
        this.measure,
        button('Reset zoom', () => this.zoom(null)),
        this.matched,
        box,
      ),
      this.status,
      this.graph,
    );
    this.listen();
    selection?.addEventListener('change', () => this.draw());
    new ResizeObserver(() => requestAnimationFrame(() => this.draw())).observe(host);
  }

  get whole() {
    return this.children[this.source.nodes.length].reduce((sum, node) => sum + this.source.total(node), 0);
  }

  /** @param {number} node */
  isMatch(node) {
    return this.search !== '' && this.source.nodes[node].function.toLowerCase().includes(this.search);
  }

  /** @param {number} node */
  describe(node) {
    const ns = this.source.total(node);
    return `${duration(ns)} (${percent(ns, this.whole)}) in ${this.source.nodes[node].function}`;
  }

  draw() {
    const [{ nodes, total, tone }, pixels] = [this.source, this.graph.clientWidth];
    const focused = this.graph.contains(document.activeElement)
      ? /** @type {HTMLElement} */ (document.activeElement).dataset.node
      : undefined;
    /** @type {HTMLElement[]} */
    const frames = [];
    /** @param {number} node @param {number} depth @param {number} left @param {number} width */
    const frame = (node, depth, left, width) => {
      const style = `top:${depth * FRAME_HEIGHT}px;left:${left}px;width:${width}px;--tone:var(${tone(node)})`;
      const kind = this.isMatch(node) ? 'match' : this.search ? 'faded' : '';
      const text = squeezed(shortName(nodes[node].function), Math.floor((width - 7) / LETTER_WIDTH));
      frames.push(
        element(
          'button',
          {
            style,
            class: kind,
            tabindex: -1,
            'data-node': node,
            'data-depth': depth,
            'aria-label': this.describe(node),
          },
          text,
        ),
      );
    };
    const callers = ancestry(nodes, this.root).reverse();
    const scale = pixels / (this.root === null ? this.whole : total(this.root));
    /** @param {number} parent @param {number} depth @param {number} left */
    const below = (parent, depth, left) => {
      for (const node of this.children[parent]
        .filter((node) => total(node) * scale >= THINNEST_FRAME)
        .sort((a, b) => total(b) - total(a))) {
        frame(node, depth, left, total(node) * scale);
        if (total(node) * scale >= THINNEST_CALLER) below(node, depth + 1, left);
        left += total(node) * scale;
      }
    };
    callers.forEach((node, depth) => frame(node, depth, 0, pixels));
    below(this.root ?? nodes.length, callers.length, 0);
    this.graph.replaceChildren(...frames);
    this.graph.style.height = `${FRAME_HEIGHT * (1 + Math.max(0, ...frames.map((it) => Number(it.dataset.depth))))}px`;
    if (frames[0]) frames[0].tabIndex = 0;
    if (focused !== undefined) this.frameOf(Number(focused))?.focus({ preventScroll: true });
    // A match inside another counts once.
    /** @param {number} parent @returns {number} */
    const matched = (parent) =>
      this.children[parent].reduce((sum, node) => sum + (this.isMatch(node) ? total(node) : matched(node)), 0);
    const ns = this.search ? matched(nodes.length) : 0;
    this.matched.textContent = this.search ? `Matches: ${duration(ns)} (${percent(ns, this.whole)})` : '';
    this.status.textContent = this.root === null ? `${duration(this.whole)} in all` : this.describe(this.root);
  }

  /** @param {number | null} node @returns {HTMLElement | undefined} */
  frameOf(node) {
    return all(`[data-node="${node}"]`, this.graph)[0];
  }

  /** @param {number | null} node */
  zoom(node) {
    this.root = node !== null && node in this.source.nodes ? node : null;
    this.draw();
  }

  /** Zooms to `node` of a source. @param {number | null} node @param {number} source */
  reveal(node, source = 0) {
    [this.source, this.measure.selectedIndex] = [this.sources[source], source];
    this.children = childrenOf(this.source.nodes);
    this.zoom(node);
    this.frameOf(this.root)?.scrollIntoView({ block: 'center' });
  }

  listen() {
    /** @param {string} type @param {(node: number) => void} act */
    const onFrame = (type, act) =>
      this.graph.addEventListener(type, (event) => {
        const frame = targetOf(event, 'button');
        if (frame) act(Number(frame.dataset.node));
      });
    onFrame('click', (node) => this.zoom(node));
    for (const type of ['pointerover', 'focusin'])
      onFrame(type, (node) => (this.status.textContent = this.describe(node)));
    const focused = () => /** @type {HTMLElement} */ (document.activeElement);
    const sideways = (/** @type {number} */ step) => () => {
      const level = all(`[data-depth="${focused().dataset.depth}"]`, this.graph);
      level[level.indexOf(focused()) + step]?.focus();
    };
    onKeys(this.graph, {
      ArrowLeft: sideways(-1),
      ArrowRight: sideways(1),
      ArrowUp: () => this.frameOf(this.source.nodes[Number(focused().dataset.node)].parent)?.focus(),
      ArrowDown: () => {
        const next = focused().nextElementSibling;
        if (next instanceof HTMLElement && Number(next.dataset.depth) > Number(focused().dataset.depth)) next.focus();
      },
      Escape: () => this.zoom(null),
    });
  }
}
