// The timeline's legend, and what the pointer and the keys do in it.

import { shortName } from './data.mjs';
import { button, element, onKeys, swatch } from './dom.mjs';
import { Picture } from './picture.mjs';
import { Profile } from './profile.mjs';
import { duration, percent, seconds } from './units.mjs';

/** @typedef {import('./profile.mjs').Range} Range */

const FEWEST_COLUMNS = 16;
/** A drag that is shorter than this many pixels is a click. */
const CLICK = 3;

export class Timeline {
  /** @param {HTMLElement} host @param {import('./profile.mjs').Selection} selection */
  constructor(host, selection) {
    this.selection = selection;
    this.overview = selection.overview;
    this.canvas = element('canvas', {
      tabindex: 0,
      role: 'application',
      'aria-label': 'Timeline',
      'aria-describedby': 'timeline-help',
    });
    this.picture = new Picture(this.canvas, selection);
    this.paintedWidth = 0;
    this.legend = element('div', { class: 'legend' });
    this.status = element('p', { class: 'status', 'aria-live': 'polite' });
    this.tip = element('div', { class: 'tip', hidden: true });
    const tools = [
      button('Zoom in', () => this.zoom(0.5)),
      button('Zoom out', () => this.zoom(2)),
      button('Zoom to selection', () => this.zoomToSelection()),
      button('Reset', () => this.reset()),
    ];
    host.append(
      element('div', { class: 'tools' }, this.legend, ...tools),
      element('div', { class: 'plot' }, this.canvas, this.tip),
      this.status,
    );
    this.listenToPointer();
    this.listenToKeys();
    selection.addEventListener('change', () => this.describe());
    new ResizeObserver(() => requestAnimationFrame(() => this.fit())).observe(host);
    document.addEventListener('theme', () => this.paint());
    this.describe();
  }

  /** Paints it, unless that has been done at its present width. */
  fit() {
    if (this.canvas.clientWidth !== this.paintedWidth) this.paint();
  }

  paint() {
    this.paintedWidth = this.canvas.clientWidth;
    if (this.paintedWidth > 0) this.picture.paint();
    this.canvas.dataset.columns = this.picture.columns.join(' ');
  }

  /** Brings the legend, the veil and the sentence below up to date. */
  describe() {
    const { categories, profile, rows, columns } = this.selection;
    const hadFocus = [...this.legend.children].indexOf(/** @type {Element} */ (document.activeElement));
    const chips = categories.flatMap((name, category) => {
      if (this.overview.rows.every((row) => row.shares[category].length === 0)) return [];
      const ns = profile.byCategory[category];
      const chip = button(
        ns > 0 ? `${name} ${percent(ns, profile.whole)}` : name,
        () => this.showOnly(category),
        `Show only ${name}`,
      );
      chip.prepend(swatch(category));
      chip.ariaPressed = String(this.picture.only === category);
      return [chip];
    });
    this.legend.replaceChildren(...chips);
    chips[hadFocus]?.focus();
    const labels = [...rows].sort((a, b) => a - b).map((row) => this.overview.rows[row].label);
    const who =
      labels.length === 0
        ? 'all rows'
        : labels.length <= 3
          ? labels.join('; ')
          : `${labels.length} rows, from ${labels[0]} to ${labels.at(-1)}`;
    const [from, to] = columns.map((column) =>
      seconds(this.overview.start_ns + column * this.overview.column_ns, this.overview.column_ns),
    );
    const step = Math.max(...profile.rows.map((row) => row.step_ns));
    const range = [
      element('code', {}, `--from ${from}s --to ${to}s`),
      `. Each row's times are rounded to ${duration(step)}.`,
    ];
    this.status.replaceChildren(
      'Selected: ',
      element('b', {}, who),
      ', ',
      ...(profile.isWhole ? ['from start to end.'] : range),
    );
    this.picture.overlay();
  }

  /** @param {number} category */
  showOnly(category) {
    this.picture.only = this.picture.only === category ? -1 : category;
    this.paint();
    this.describe();
  }

  /** Shows `count` columns from `first`, or the nearest to that which exists. @param {number} first @param {number} count */
  show(first, count) {
    const shown = Math.min(Math.max(Math.round(count), FEWEST_COLUMNS), this.overview.columns);
    const start = Math.min(Math.max(Math.round(first), 0), this.overview.columns - shown);
    this.picture.columns = [start, start + shown];
    this.paint();
  }

  /** @param {number} factor @param {number} [fixed] The column that stays where it is. */
  zoom(factor, fixed) {
    const [first, end] = this.picture.columns;
    const centre = fixed ?? (first + end) / 2;
    this.show(centre - (centre - first) * factor, (end - first) * factor);
  }

  /** @param {number} screens */
  pan(screens) {
    const [first, end] = this.picture.columns;
    this.show(first + screens * (end - first), end - first);
  }

  zoomToSelection() {
    const { rows, columns } = this.selection;
    this.picture.rows = rows.size > 0 ? [Math.min(...rows), Math.max(...rows) + 1] : [0, this.overview.rows.length];
    this.show(columns[0], columns[1] - columns[0]);
  }

  reset() {
    this.selection.set([]);
    this.zoomToSelection();
  }

  /** Says what the row at a point was doing there. @param {number} x @param {number} y */
  showTip(x, y) {
    const { picture, overview } = this;
    this.tip.hidden = x < picture.left || y < picture.top || y > picture.bottom;
    if (this.tip.hidden) return;
    const [row, first] = [
      overview.rows[picture.bandAt(y).row],
      Math.min(Math.floor(picture.columnAt(x)), overview.columns - 1),
    ];
    const end = Math.max(Math.ceil(picture.columnAt(x + 2)), first + 1);
    // The profile can be coarser than the picture, so it only supplies the names.
    const reach = Math.ceil((2 * row.step_ns) / overview.column_ns) - 1;
    const { ofParts } = new Profile(overview, this.selection.categories.length, [row], [first - reach, end + reach]);
    const largest = [...ofParts.keys()].filter((part) => ofParts[part] > 0).sort((a, b) => ofParts[b] - ofParts[a]);
    const lines = row.shares.flatMap((shares, category) => {
      const share = shares.slice(first, end).reduce((sum, share) => sum + share, 0);
      const part = largest
        .map((part) => overview.parts[part])
        .find(([, state]) => overview.states[state][0] === category);
      const [name, place] = part
        ? [overview.states[part[1]][1], shortName(overview.nodes[part[0]].function)]
        : [this.selection.categories[category], ''];
      const text = `${percent(share, 100 * (end - first))} ${place.includes(name) ? place : [name, place].filter(Boolean).join(': ')}`;
      return share > 0 ? [element('div', {}, swatch(category), text)] : [];
    });
    this.tip.replaceChildren(
      element(
        'b',
        {},
        `${row.label} at ${seconds(overview.start_ns + first * overview.column_ns, overview.column_ns)} s`,
      ),
      ...lines,
    );
    this.tip.style.left = `${Math.max(x + 14 + this.tip.offsetWidth > this.canvas.clientWidth ? x - 14 - this.tip.offsetWidth : x + 14, 0)}px`;
    this.tip.style.top = `${y + 14}px`;
  }

  listenToPointer() {
    const { canvas, picture, selection } = this;
    /** Where the drag began. @type {PointerEvent | undefined} */
    let start;
    /** @param {PointerEvent} from @param {PointerEvent} to @returns {Range} */
    const dragged = (from, to) => {
      const [first, end] = [from, to].map((event) => picture.columnAt(event.offsetX)).sort((a, b) => a - b);
      return end > first && Math.abs(from.offsetX - to.offsetX) >= CLICK
        ? [Math.floor(first), Math.ceil(end)]
        : [0, this.overview.columns];
    };
    canvas.addEventListener('pointerdown', (event) => {
      start = event.button === 0 ? event : undefined;
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener('pointermove', (event) => {
      canvas.style.cursor = event.offsetX < picture.left ? 'pointer' : 'crosshair';
      if (start && start.offsetX >= picture.left) picture.overlay(dragged(start, event));
      this.showTip(start ? 0 : event.offsetX, event.offsetY);
    });
    canvas.addEventListener('pointerup', (event) => {
      if (start && start.offsetX >= picture.left) selection.set(selection.rows, dragged(start, event));
      else if (start && start.offsetY < picture.top) selection.set([], selection.columns);
      else if (start) selection.set(picture.rowsBetween([start.offsetY, event.offsetY]), selection.columns);
      start = undefined;
    });
    canvas.addEventListener('pointerleave', () => (this.tip.hidden = true));
    // The plain wheel is left to scroll the page.
    const turn = (/** @type {WheelEvent} */ event) => {
      if (event.ctrlKey || event.metaKey) this.zoom(event.deltaY > 0 ? 1.25 : 0.8, picture.columnAt(event.offsetX));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY) || event.shiftKey)
        this.pan((event.deltaX || event.deltaY) / picture.width);
      else return;
      event.preventDefault();
    };
    canvas.addEventListener('wheel', turn, { passive: false });
  }

  listenToKeys() {
    const { selection, picture } = this;
    /** @param {number} step @returns {(event: KeyboardEvent) => void} */
    const moveRow = (step) => (event) => {
      const edge =
        selection.rows.size === 0 ? picture.rows[0] - step : (step > 0 ? Math.max : Math.min)(...selection.rows);
      const row = Math.min(Math.max(edge + step, picture.rows[0]), picture.rows[1] - 1);
      selection.set(event.shiftKey ? [...selection.rows, row] : [row], selection.columns);
    };
    onKeys(this.canvas, {
      '+': () => this.zoom(0.5),
      '=': () => this.zoom(0.5),
      '-': () => this.zoom(2),
      ArrowLeft: () => this.pan(-0.25),
      ArrowRight: () => this.pan(0.25),
      ArrowUp: moveRow(-1),
      ArrowDown: moveRow(1),
      Enter: () => selection.set(selection.rows, picture.columns),
      Escape: () => this.reset(),
    });
  }
}
