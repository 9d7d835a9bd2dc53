// Draws the timeline: a strip that sums all threads, then the rows, then the axis of time.

import { meansOf, standout } from './data.mjs';
import { seconds } from './units.mjs';

/** @typedef {import('./profile.mjs').Range} Range */
/** @typedef {{ rows: Range, row: number, top: number, bottom: number }} Band Lines of the image, which show one `row` of their `rows`. */

const [STRIP, GAP, AXIS] = [44, 8, 22];
const [TALLEST_ROW, ALL_ROWS] = [30, 336];
/** A row that is at least this tall stacks its categories. A thinner one blends their colours. */
const STACKED_ROW = 7;
const LABEL_ROW = 13;
const FONT = '12px system-ui, sans-serif';

/** `text` without as much of its middle as it takes to fit. @param {CanvasRenderingContext2D} pen @param {string} text @param {number} width */
function fitted(pen, text, width) {
  let shown = text;
  for (let kept = Math.min(text.length, 60) >> 1; kept > 1 && pen.measureText(shown).width > width; kept--) {
    shown = `${text.slice(0, kept - 1)}…${text.slice(-kept)}`;
  }
  return shown;
}

/**
 * Paints the line `y`, which shows one `layer`, counted from the bottom, of the stacks of `shares`.
 * @param {ImageData} image @param {number} y @param {Float32Array[]} shares By category, and empty where it has none.
 * @param {number[][]} colours The ground's, and then each category's. @param {number} layer @param {number} layers
 */
function paintLine({ data, width }, y, shares, [ground, ...colours], layer, layers) {
  const below = new Float32Array(width).fill(-layer);
  const line = data.subarray(4 * y * width, 4 * (y + 1) * width);
  for (let at = 0; at < line.length; at++) line[at] = at % 4 === 3 ? 255 : ground[at % 4];
  shares.forEach((means, category) => {
    const change = colours[category].map((channel, index) => channel - ground[index]);
    for (let x = 0; x < means.length; x++) {
      const above = below[x] + means[x] * layers;
      const part = Math.min(above, 1) - Math.max(below[x], 0);
      below[x] = above;
      for (let channel = 0; part > 0 && channel < 3; channel++) line[4 * x + channel] += part * change[channel];
    }
  });
}

export class Picture {
  /** @param {HTMLCanvasElement} canvas @param {import('./profile.mjs').Selection} selection */
  constructor(canvas, selection) {
    this.canvas = canvas;
    this.pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext('2d'));
    this.selection = selection;
    this.overview = selection.overview;
    /** The part that is in sight. @type {Range} */
    this.columns = [0, this.overview.columns];
    /** @type {Range} */
    this.rows = [0, this.overview.rows.length];
    /** The one category that is shown, or -1. */
    this.only = -1;
    this.pen.font = FONT;
    const widest = Math.max(...this.overview.rows.map((row) => this.pen.measureText(row.label).width));
    this.left = Math.ceil(Math.min(Math.max(widest, 64), 230)) + 12;
    this.top = STRIP + GAP;
    /** @type {ImageData | undefined} */
    this.image = undefined;
    /** What is drawn of the rows, from the top down. @type {Band[]} */
    this.bands = [];
  }

  get width() {
    return Math.max(this.canvas.clientWidth - this.left, 1);
  }

  get rowHeight() {
    const rows = this.rows[1] - this.rows[0];
    const height = Math.min(TALLEST_ROW, ALL_ROWS / rows);
    return height >= STACKED_ROW ? Math.floor(height) : height;
  }

  get bottom() {
    return this.top + Math.round(this.rowHeight * (this.rows[1] - this.rows[0]));
  }

  /** The column at `x`, with its fraction. @param {number} x */
  columnAt(x) {
    const [first, end] = this.columns;
    return first + (end - first) * Math.min(Math.max((x - this.left) / this.width, 0), 1);
  }

  /** @param {number} column */
  xOf(column) {
    const [first, end] = this.columns;
    return this.left + this.width * Math.min(Math.max((column - first) / (end - first), 0), 1);
  }

  /** The band at `y`, or nearest to it. @param {number} y */
  bandAt(y) {
    return this.bands.findLast((band) => band.top <= y * devicePixelRatio) ?? this.bands[0];
  }

  /** All rows of the bands from one `y` to the other. Within one band, only the row that is drawn. @param {number[]} ys */
  rowsBetween(ys) {
    const [first, last] = ys.map((y) => this.bandAt(y)).sort((a, b) => a.top - b.top);
    const [from, end] = first === last ? [first.row, first.row + 1] : [first.rows[0], last.rows[1]];
    return Array.from({ length: end - from }, (_, index) => from + index);
  }

  /** The colour that a variable of the style sheet has in the present theme, as `#rrggbb`. @param {string} name */
  colour(name) {
    this.canvas.style.color = `var(${name})`;
    this.pen.strokeStyle = getComputedStyle(this.canvas).color;
    return this.pen.strokeStyle;
  }

  /** The mean share of each category in each of `pixels`, over `rows`. @param {import('./data.mjs').Row[]} rows @param {number} pixels */
  shares(rows, pixels) {
    const [first, end] = this.columns;
    const width = end - first;
    return this.selection.categories.map((_, category) => {
      const used = rows.map((row) => row.shares[category]).filter((columns) => columns.length > 0);
      if (used.length === 0 || (this.only >= 0 && this.only !== category)) return new Float32Array(0);
      const sums = new Float32Array(width);
      for (const columns of used)
        for (let column = 0; column < width; column++) sums[column] += columns[first + column];
      const means = new Float32Array(pixels);
      for (let x = 0; x < pixels; x++) {
        const from = Math.floor((x * width) / pixels);
        const to = Math.max(Math.floor(((x + 1) * width) / pixels), from + 1);
        for (let column = from; column < to; column++) means[x] += sums[column] / (100 * rows.length * (to - from));
      }
      return means;
    });
  }

  /** The shares of all threads in sight. Unless one category is shown alone, the fullest of `pixels` is full. @param {number} pixels */
  strip(pixels) {
    const threads = this.overview.rows.slice(...this.rows).filter((row) => !row.is_device);
    const means = this.shares(threads, pixels);
    const total = (/** @type {number} */ x) => means.reduce((sum, mean) => sum + (mean[x] ?? 0), 0);
    const peak = this.only < 0 ? Math.max(...Array.from({ length: pixels }, (_, x) => total(x))) : 1;
    return means.map((mean) => mean.map((share) => share / (peak || 1)));
  }

  /** Gives each row in sight its lines. Of rows that share a line, the one that stands out gets it. @returns {Band[]} */
  layOut() {
    const { rowHeight } = this;
    const rows = this.overview.rows.slice(...this.rows).map((row, index) => ({
      index: this.rows[0] + index,
      isDevice: row.is_device,
      sums: row.shares.map((shares) => shares.slice(...this.columns).reduce((sum, share) => sum + share, 0)),
    }));
    const usual = [false, true].map((isDevice) =>
      meansOf(rows.filter((row) => row.isDevice === isDevice).map((row) => row.sums)),
    );
    const lineOf = (/** @type {number} */ row) => Math.round((this.top + row * rowHeight) * devicePixelRatio);
    const gap = rowHeight >= STACKED_ROW ? Math.round(devicePixelRatio * Math.ceil(rowHeight / 12)) : 0;
    /** @type {Band[]} */
    const bands = [];
    for (let first = 0, end = 1; end <= rows.length; end++) {
      const [top, bottom] = [lineOf(first), lineOf(end) - gap];
      // The last line also takes the rows that begin below its middle.
      if (bottom <= top || (end < rows.length && lineOf(end) === lineOf(rows.length))) continue;
      const drawn = standout(rows.slice(first, end), (row) => row.sums, usual[Number(rows[first].isDevice)]);
      bands.push({ rows: [rows[first].index, this.rows[0] + end], row: drawn.index, top, bottom });
      first = end;
    }
    return bands;
  }

  /** Draws it anew, after a change of size, zoom or colours. */
  paint() {
    const scale = devicePixelRatio;
    this.canvas.style.height = `${this.bottom + AXIS}px`;
    [this.canvas.width, this.canvas.height] = [this.canvas.clientWidth * scale, (this.bottom + AXIS) * scale];
    const image = new ImageData(Math.ceil(this.width * scale), Math.ceil(this.bottom * scale));
    const colours = ['--wash', ...this.selection.categories.map((_, category) => `--category-${category}`)]
      .map((name) => this.colour(name))
      .map((colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16)));
    /** @param {Float32Array[]} shares @param {number} top @param {number} bottom @param {boolean} isStacked */
    const paintBand = (shares, top, bottom, isStacked) => {
      for (let y = top; y < bottom; y++)
        paintLine(image, y, shares, colours, isStacked ? bottom - 1 - y : 0, isStacked ? bottom - top : 1);
    };
    paintBand(this.strip(image.width), 0, Math.round(STRIP * scale), true);
    this.bands = this.layOut();
    for (const { row, top, bottom } of this.bands)
      paintBand(this.shares([this.overview.rows[row]], image.width), top, bottom, this.rowHeight >= STACKED_ROW);
    this.image = image;
    this.overlay();
  }

  /** Draws the labels and the axis, and veils what is outside `columns` and the selected rows. @param {Range} columns */
  overlay(columns = this.selection.columns) {
    const { pen, left, top, bottom, rowHeight } = this;
    pen.reset();
    if (this.image) pen.putImageData(this.image, left * devicePixelRatio, 0);
    pen.scale(devicePixelRatio, devicePixelRatio);
    const [from, to] = columns.map((column) => this.xOf(column));
    pen.fillStyle = `${this.colour('--paper')}b8`;
    pen.fillRect(left, 0, from - left, bottom);
    pen.fillRect(to, 0, left + this.width - to, bottom);
    for (let row = this.rows[0]; row < this.rows[1]; row++) {
      if (!this.selection.hasRow(row)) pen.fillRect(from, top + (row - this.rows[0]) * rowHeight, to - from, rowHeight);
    }
    pen.fillStyle = this.colour('--ink');
    if (columns[0] > 0 || columns[1] < this.overview.columns)
      for (const x of [from, to - 1]) pen.fillRect(x, 0, 1, bottom);
    Object.assign(pen, { font: FONT, textAlign: 'right', textBaseline: 'middle' });
    pen.fillText('all', left - 8, STRIP / 2);
    const every = 2 ** Math.max(Math.ceil(Math.log2(LABEL_ROW / rowHeight)), 0);
    for (let row = this.rows[0]; row < this.rows[1]; row++) {
      const y = top + (row - this.rows[0]) * rowHeight;
      if (this.selection.rows.has(row)) pen.fillRect(left - 5, y, 3, Math.max(rowHeight, 3));
      if (row % every === 0)
        pen.fillText(fitted(pen, this.overview.rows[row].label, left - 12), left - 8, y + rowHeight / 2);
    }
    this.axis();
  }

  axis() {
    const { pen, bottom } = this;
    const { start_ns, column_ns } = this.overview;
    const [from, to] = this.columns.map((column) => start_ns + column * column_ns);
    const rough = ((to - from) * 110) / this.width;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
    Object.assign(pen, { fillStyle: this.colour('--soft'), textAlign: 'center' });
    for (let tick = Math.ceil(from / step) * step; tick <= to; tick += step) {
      const [x, text] = [this.xOf((tick - start_ns) / column_ns), `${seconds(tick, step)} s`];
      pen.fillRect(x, bottom, 1, 4);
      pen.fillText(text, Math.min(x, this.canvas.clientWidth - pen.measureText(text).width / 2), bottom + 13);
    }
  }
}
