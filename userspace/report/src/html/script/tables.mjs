// Lets the reader sort and filter a table, and shows only the first rows of a long one.

import { all, button, element, searchBox } from './dom.mjs';
import { figureIn } from './units.mjs';

const FIRST_ROWS = 15;
/** A table with no more rows than this has no filter. */
const FEW_ROWS = 6;
const ALPHABET = new Intl.Collator('en', { numeric: true });

/**
 * Makes a table's headers into buttons. Figures start with the largest, and names with the first.
 * @param {HTMLTableElement} table @param {(column: number, sign: number, isFigure: boolean) => void} sort
 */
export function sortByHeaders(table, sort) {
  const headers = all('th', table);
  headers.forEach((header, column) => {
    const isFigure = header.classList.contains('figure');
    const choose = () => {
      const rises = header.ariaSort ? header.ariaSort === 'descending' : !isFigure;
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = rises ? 'ascending' : 'descending';
      sort(column, rises ? 1 : -1, isFigure);
    };
    if (header.textContent) header.replaceChildren(button(header.textContent, choose));
  });
}

export class Table {
  /** @param {HTMLTableElement} table */
  constructor(table) {
    this.body = table.tBodies[0];
    this.rows = [...this.body.rows];
    this.filter = '';
    this.showsAll = false;
    /** @type {(a: HTMLTableRowElement, b: HTMLTableRowElement) => number} */
    this.order = () => 0;
    this.more = button('', () => {
      this.showsAll = !this.showsAll;
      this.show();
    });
    this.box = searchBox('Filter', (text) => {
      this.filter = text;
      this.show();
    });
    this.tools = element('div', { class: 'tools end' }, this.more, this.box);
    table.parentElement?.before(this.tools);
    sortByHeaders(table, (column, sign, isFigure) => {
      const text = (/** @type {HTMLTableRowElement} */ row) => row.cells[column]?.textContent ?? '';
      this.order = (a, b) =>
        sign * (isFigure ? figureIn(text(a)) - figureIn(text(b)) : ALPHABET.compare(text(a), text(b)));
      this.show();
    });
    this.show();
  }

  /** @param {HTMLTableRowElement[]} rows Those that it has from now on. */
  show(rows = this.rows) {
    this.rows = rows;
    /** A name that is shown short has all of it as its title. @param {HTMLTableRowElement} row */
    const texts = (row) => [
      ...[...row.cells].map((cell) => cell.textContent),
      ...all('[title]', row).map((name) => name.title),
    ];
    const matches = (/** @type {HTMLTableRowElement} */ row) =>
      texts(row).some((text) => text?.toLowerCase().includes(this.filter));
    const found = (this.filter ? rows.filter(matches) : [...rows]).sort(this.order);
    this.body.replaceChildren(...(this.showsAll ? found : found.slice(0, FIRST_ROWS)));
    this.more.textContent = this.showsAll
      ? `Show the first ${FIRST_ROWS}`
      : `Show all ${found.length.toLocaleString('en')}`;
    this.more.hidden = found.length <= FIRST_ROWS;
    this.tools.hidden = rows.length <= FEW_ROWS && !this.filter;
  }
}

/** An empty table in its scrolling frame. A header that starts with `>` heads figures. @param {HTMLElement} host @param {string[]} headers */
export function addTable(host, headers) {
  const cells = headers.map((header) =>
    element('th', header.startsWith('>') ? { class: 'figure' } : {}, header.replace(/^>/, '')),
  );
  const table = element('table', {}, element('thead', {}, element('tr', {}, ...cells)), element('tbody'));
  host.append(element('div', { class: 'scroll' }, table));
  return table;
}

/** @param {string} text */
export function figureCell(text) {
  return element('td', { class: 'figure' }, text);
}
