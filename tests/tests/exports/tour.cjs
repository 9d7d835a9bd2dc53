// @ts-check
// Clicks through the HTML report, and returns what it shows. html.rs checks that.
'use strict';

/** @typedef {ReturnType<import('../../../tools/user.cjs').userOf>} User */

const FAULTS = `
  const outside = (text) => {
    const [inner, outer] = [text, text.ownerSVGElement].map((node) => node.getBoundingClientRect());
    return inner.left < outer.left - 1 || inner.right > outer.right + 1 || inner.bottom > outer.bottom + 1;
  };
  const { scrollWidth, clientWidth } = document.documentElement;
  return [
    ...[...document.querySelectorAll('section:not([hidden]) svg:not(.weft-graph) text')].filter(outside).map((text) => 'clipped: ' + text.textContent),
    ...(scrollWidth > clientWidth ? ['too wide'] : []),
    ...(document.querySelectorAll('img, script').length === 2 ? [] : ['injected']),
    ...(document.body.innerText.match(/.*(NaN|undefined|Infinity).*/) ?? []).slice(0, 1),
  ];`;
/** Each table in sight, by its first header. */
const TABLES = `return Object.fromEntries([...document.querySelectorAll('section:not([hidden]) table:not(.listing)')].reverse().map((table) => [
  table.tHead.rows[0].cells[0].textContent + ', ' + table.tHead.rows[0].cells[1].textContent,
  [...table.tBodies[0].rows].map((row) => [...row.cells].map((cell) => cell.textContent)),
]));`;
const CHOSEN = 'tr[aria-selected=true]';
const STATUS = '#timeline .status';

/** Every view with all the rows of its tables, and where each link of the first action leads. @param {User} user */
exports.everyView = async (user) => {
  const seen = {
    title: await user.run('return document.title;'),
    first: await user.texts('h2'),
    tiles: await user.texts('.tiles div'),
    actions: await user.texts('.finding summary span'),
  };
  /** @type {Record<string, object>[]} */
  const [views, evidence] = [{}, {}];
  const faults = [];
  for (const view of await user.texts('nav a')) {
    await user.click('nav a', view);
    while ((await user.texts('.tools button')).some((text) => text.startsWith('Show all')))
      await user.click('.tools button', 'Show all');
    faults.push(...(await user.run(FAULTS)).map((/** @type {string} */ fault) => `${view}: ${fault}`));
    views[view] = {
      ...(await user.run(TABLES)),
      findings: await user.texts('.finding summary span'),
      lines: await user.rows('.listing tbody tr'),
    };
  }
  await user.click('nav a', 'Flame graph');
  const measures = await user.run(
    `return [...document.querySelectorAll('option')].map((option) => option.textContent);`,
  );
  const flames = [];
  for (const measure of measures) {
    flames.push([measure, ...(await user.texts('#flame-graph .status'))]);
    await user.run(`document.querySelector('select').focus();`);
    await user.press('ArrowDown');
  }
  await user.click('nav a', 'Overview');
  for (const link of await user.texts('#action-1 .evidence a')) {
    await user.click('#action-1 .evidence a', link);
    const marked = await user.texts(
      `${CHOSEN} td:first-child span:last-child, #flame-graph .status, tr.target td:last-child, details.target summary span, #timeline.target .status b`,
    );
    evidence[link] = [...(await user.texts('nav [aria-current]')), ...marked];
    await user.run('history.back(); await new Promise((done) => addEventListener("hashchange", done));');
    await user.click('button', 'Reset');
  }
  return { ...seen, views, flames, evidence, faults };
};

/** The colour of the timeline's top strip at a share of its width, at its foot. @param {User} user @param {number} across */
const colourAt = (user, across) =>
  user.run(`const [canvas, pen] = [document.querySelector('canvas'), new OffscreenCanvas(1, 1).getContext('2d')];
    pen.drawImage(canvas, -Math.round(canvas.width * ${across}), -42);
    return [...pen.getImageData(0, 0, 1, 1).data].slice(0, 3).join(' ');`);

/**
 * Points at the lines of pixels near a `share` of the timeline's rows, and clicks the label of each whose tip names `label`.
 * @param {User} user @param {string} label @param {number} share
 */
async function pointAtRow(user, label, share) {
  const [top, rows, height] = [52, 336, await user.run(`return document.querySelector('canvas').clientHeight;`)];
  const seen = { tips: 0, clicked: /** @type {string[]} */ ([]) };
  for (const offset of [-1, 0, 1]) {
    const down = (Math.round(top + share * rows) + offset + 0.5) / height;
    await user.drag('canvas', [0.5, down]);
    if (!(await user.texts('.tip b'))[0].startsWith(`${label} at`)) continue;
    await user.drag('canvas', [0.01, down], [0.01, down]);
    [seen.tips, seen.clicked] = [seen.tips + 1, await user.texts(`${STATUS} b`)];
  }
  return seen;
}

/** Selects, zooms, searches, sorts and filters in the page of the thousand ranks. @param {User} user */
exports.everyControl = async (user) => {
  const profile = async () => (await user.rows('#profile tbody tr')).map((cells) => [cells[0], cells[1], cells[4]]);
  const sight = () => user.run(`return document.querySelector('canvas').dataset.columns;`);
  /** @type {Record<string, unknown>} */
  const seen = { legend: await user.texts('.legend button'), light: await colourAt(user, 0.18) };
  await user.click('nav button', 'Dark');
  seen.dark = await colourAt(user, 0.18);
  await user.click('.legend button', 'waiting');
  seen.onlyWaiting = [await colourAt(user, 0.18), await colourAt(user, 0.48)];
  await user.click('.legend button', 'waiting');

  await user.drag('canvas', [0.62, 0.5], [0.999, 0.5]);
  seen.dragged = { range: await user.texts(`${STATUS} code`), profile: await profile() };
  await user.click('button', 'Zoom to selection');
  seen.zoomed = await sight();
  await user.drag('canvas', [0.7, 0.2]);
  seen.tip = await user.texts('.tip div');
  await user.click('button', 'Reset');
  // The devices' rows follow those of the ranks.
  seen.thinRow = await pointAtRow(user, 'rank 617', 617 / 2000);
  await user.click('#action-1 a', 'timeline');
  seen.lateRank = { who: await user.texts(`${STATUS} b`), profile: await profile() };

  await user.run(`document.querySelector('canvas').focus();`);
  await user.press('Escape', 'ArrowDown', 'ArrowDown', '+', 'ArrowLeft', 'Enter');
  seen.keys = { who: await user.texts(`${STATUS} b`), sight: await sight(), profile: await profile() };
  await user.press('Escape');

  await user.click('nav a', 'Call tree');
  seen.tree = await user.rows('#call-tree tbody tr');
  await user.click('#call-tree tbody tr', 'alert');
  seen.spread = {
    extremes: await user.texts('aside .extremes'),
    tallest: await user.run(`return document.querySelector('.columns [title*="170 ms"]').title;`),
  };
  await user.press('ArrowLeft', 'ArrowLeft');
  seen.shut = await user.rows(CHOSEN);
  seen.shutRows = (await user.rows('#call-tree tbody tr')).length;
  await user.type('#call-tree input', 'allred');
  seen.searched = await user.texts('#call-tree td:first-child span:last-child');

  await user.click('nav a', 'Flame graph');
  await user.type('#flame-graph input', 'mpi_');
  seen.matched = [...(await user.texts('.matched')), ...(await user.texts('.flame .match'))];
  await user.press('Tab', 'ArrowDown', 'Enter');
  seen.flame = [...(await user.texts('.flame button')), ...(await user.texts('#flame-graph .status'))];

  await user.click('nav a', 'Messages');
  const pairs = () => user.texts('section td:first-child');
  await user.click('th button', 'Pair');
  await user.click('th button', 'Pair');
  seen.sorted = (await pairs()).slice(0, 2);
  await user.type('input', 'rank 617');
  seen.filtered = await pairs();
  return seen;
};
