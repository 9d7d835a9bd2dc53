// The call tree of the selection, with time, waiting and imbalance.

import { WAITING, ancestry, childrenOf, shortName } from './data.mjs';
import { all, element, onKeys, searchBox, stackedBar, targetOf } from './dom.mjs';
import { showSpread } from './spread.mjs';
import { addTable, figureCell, sortByHeaders } from './tables.mjs';
import { duration, percent } from './units.mjs';

/** A node with this share of the time starts open. */
const OPEN_SHARE = 0.1;
/** A search lists the heaviest of its matches, up to this many. */
const MOST_MATCHES = 100;

export class Tree {
  /** @param {HTMLElement} host @param {import('./profile.mjs').Selection} selection @param {Map<string, string>} hotLines */
  constructor(host, selection, hotLines) {
    this.selection = selection;
    this.hotLines = hotLines;
    this.nodes = selection.overview.nodes;
    this.children = childrenOf(this.nodes);
    const { total, own, whole } = selection.profile;
    this.open = new Set([...total.keys()].filter((node) => total[node] >= OPEN_SHARE * whole));
    this.imbalance = selection.profile.imbalance();
    this.chosen = own.indexOf(Math.max(...own));
    ancestry(this.nodes, this.chosen).forEach((node) => this.open.add(node));
    this.search = '';
    this.sorting = { column: 1, sign: -1 };
    this.box = searchBox('Search', (text) => {
      this.search = text;
      this.found()?.forEach((node) => this.open.add(node));
      this.draw();
    });
    this.cut = element('small', { 'aria-live': 'polite' });
    const left = element('div', {}, element('div', { class: 'tools end' }, this.cut, this.box));
    this.spread = element('aside', { 'aria-live': 'polite' });
    host.append(left, this.spread);
    const table = addTable(left, ['Function', '>Time', '>Share', '', '>Own', '>Waiting', '>Imbalance']);
    table.role = 'treegrid';
    this.body = table.tBodies[0];
    sortByHeaders(table, (column, sign) => {
      this.sorting = { column, sign };
      this.draw();
    });
    this.listen();
    selection.addEventListener('change', () => {
      this.imbalance = selection.profile.imbalance();
      this.draw();
    });
    this.draw();
  }

  /** A node's time, own time, waiting and imbalance. @param {number} node */
  figures(node) {
    const { profile } = this.selection;
    return [profile.total[node], profile.own[node], profile.splitOf(node)[WAITING], this.imbalance[node]];
  }

  /** @param {number} a @param {number} b */
  compare(a, b) {
    const { column, sign } = this.sorting;
    if (column === 0) return sign * shortName(this.nodes[a].function).localeCompare(shortName(this.nodes[b].function));
    const figure = Math.max(column - 3, 0);
    return sign * (this.figures(a)[figure] - this.figures(b)[figure]);
  }

  /** The nodes on the way to those that match the search, or none if there is no search. */
  found() {
    this.cut.textContent = '';
    if (!this.search) return undefined;
    const { total } = this.selection.profile;
    const matches = [...total.keys()].filter(
      (node) => total[node] > 0 && this.nodes[node].function.toLowerCase().includes(this.search),
    );
    if (matches.length > MOST_MATCHES)
      this.cut.textContent = `The ${MOST_MATCHES} largest of ${matches.length} matches`;
    return new Set(
      matches
        .sort((a, b) => total[b] - total[a])
        .slice(0, MOST_MATCHES)
        .flatMap((node) => ancestry(this.nodes, node)),
    );
  }

  /** @param {number} node @param {number} depth @param {boolean | undefined} isOpen Undefined for a leaf. */
  row(node, depth, isOpen) {
    const [{ profile }, name] = [this.selection, this.nodes[node].function];
    const [total, ...others] = this.figures(node);
    const twist = element(
      'span',
      { class: 'twist', 'aria-hidden': true },
      isOpen === undefined ? '' : isOpen ? '▾' : '▸',
    );
    const row = element(
      'tr',
      { 'data-node': node, 'aria-level': depth + 1, 'aria-selected': node === this.chosen, tabindex: -1 },
      element('td', { style: `--depth:${depth}`, title: name }, twist, element('span', {}, shortName(name))),
      figureCell(duration(total)),
      figureCell(percent(total, profile.whole)),
      element('td', { class: 'bar' }, stackedBar(profile.splitOf(node), profile.whole)),
      ...others.map((ns) => figureCell(ns >= 1 ? duration(ns) : '')),
    );
    row.ariaExpanded = isOpen === undefined ? null : String(isOpen);
    return row;
  }

  draw() {
    const [{ profile }, found, hadFocus] = [this.selection, this.found(), this.body.contains(document.activeElement)];
    /** @type {HTMLElement[]} */
    const rows = [];
    const shown = (/** @type {number} */ parent) =>
      this.children[parent].filter((node) => profile.total[node] > 0 && (!found || found.has(node)));
    /** @param {number} parent @param {number} depth */
    const list = (parent, depth) => {
      for (const node of shown(parent).sort((a, b) => this.compare(a, b))) {
        const isOpen = shown(node).length === 0 ? undefined : this.open.has(node);
        rows.push(this.row(node, depth, isOpen));
        if (isOpen) list(node, depth + 1);
      }
    };
    list(this.nodes.length, 0);
    this.body.replaceChildren(...rows);
    const current = this.chosenRow() ?? rows[0];
    if (current) current.tabIndex = 0;
    if (hadFocus) current?.focus();
    showSpread(this.spread, profile, this.chosen, this.hotLines.get(this.nodes[this.chosen].function));
  }

  /** @returns {HTMLElement | undefined} */
  chosenRow() {
    return all('[aria-selected=true]', this.body)[0];
  }

  /** @param {Element | null | undefined} row @param {boolean} [opens] Whether to open or shut it too. */
  choose(row, opens) {
    if (!(row instanceof HTMLElement)) return;
    this.chosen = Number(row.dataset.node);
    if (opens !== undefined) this.open[opens ? 'add' : 'delete'](this.chosen);
    this.draw();
  }

  /** Opens the way to `node`, and chooses it. @param {number} node */
  reveal(node) {
    if (!(node in this.nodes)) return;
    ancestry(this.nodes, node).forEach((caller) => this.open.add(caller));
    [this.chosen, this.search, this.box.value] = [node, '', ''];
    this.draw();
    this.chosenRow()?.focus({ preventScroll: true });
    this.chosenRow()?.scrollIntoView({ block: 'center' });
  }

  listen() {
    this.body.addEventListener('click', (event) => {
      const row = targetOf(event, 'tr');
      const toggles = targetOf(event, '.twist') !== null || row?.ariaSelected === 'true';
      this.choose(row, toggles ? row?.ariaExpanded === 'false' : undefined);
    });
    const focused = () => /** @type {HTMLElement} */ (document.activeElement);
    const caller = () => all(`[data-node="${this.nodes[Number(focused().dataset.node)].parent}"]`, this.body)[0];
    onKeys(this.body, {
      ArrowDown: () => this.choose(focused().nextElementSibling),
      ArrowUp: () => this.choose(focused().previousElementSibling),
      ArrowRight: () => this.choose(focused(), true),
      ArrowLeft: () => (focused().ariaExpanded === 'true' ? this.choose(focused(), false) : this.choose(caller())),
      Enter: () => this.choose(focused(), focused().ariaExpanded === 'false'),
    });
  }
}
