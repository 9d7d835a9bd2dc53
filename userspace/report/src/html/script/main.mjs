// Brings the page to life.

import { loadData } from './data.mjs';
import { all } from './dom.mjs';
import { Flame, flameSources } from './flame.mjs';
import { showFunctions } from './functions.mjs';
import { Selection } from './profile.mjs';
import { offerThemes } from './theme.mjs';
import { Timeline } from './timeline.mjs';
import { Tree } from './tree.mjs';
import { followAddress } from './views.mjs';

/** The numbers of a list such as `0-3,7`, below `limit`. @param {string} list @param {number} limit */
function numbersIn(list, limit) {
  const ranges = list.split(',').map((range) => range.split('-').map(Number));
  return [...Array(limit).keys()].filter((number) =>
    ranges.some(([first, last = first]) => number >= first && number <= last),
  );
}

offerThemes();
const data = await loadData();
const selection = data.overview ? new Selection(data.overview, data.categories) : undefined;
const timeline = selection && new Timeline(all('#timeline')[0], selection);
if (selection) showFunctions(all('#profile')[0], selection);

// Each of these is made when it is first looked at.
/** @type {Tree | undefined} */
let tree;
/** @type {Flame | undefined} */
let flame;
followAddress((name, details) => {
  const [node, rows] = [details.get('node'), details.get('rows')];
  if (selection && rows) selection.set(numbersIn(rows, selection.overview.rows.length));
  // A link may lead to code that did not run in the selection.
  if (node && selection?.profile.total[Number(node)] === 0) selection.set([]);
  if (name === 'tree' && selection) {
    tree ??= new Tree(all('#call-tree')[0], selection, new Map(data.hotLines));
    if (node) tree.reveal(Number(node));
  }
  for (const host of name === 'flame' ? all('#flame-graph') : []) {
    flame ??= new Flame(host, flameSources(data, selection), selection);
    if (node) flame.reveal(Number(node));
    else flame.draw();
  }
  const hottest =
    name === 'source' ? document.getElementById(all('.source td a')[0]?.getAttribute('href')?.slice(1) ?? '') : null;
  hottest
    ?.closest('.files')
    ?.scrollTo(0, hottest.getBoundingClientRect().top - all('.listing')[0].getBoundingClientRect().top - 200);
  timeline?.fit();
});
document.documentElement.dataset.ready = String(performance.now());
