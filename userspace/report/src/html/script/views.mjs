// Shows one view at a time. The address says which, so links and the browser's Back button work.

import { all, targetOf } from './dom.mjs';
import { Table } from './tables.mjs';

/** @param {string} view */
function showView(view) {
  document.documentElement.dataset.view = view;
  for (const section of all('section')) section.hidden = !section.dataset.views?.split(' ').includes(view);
  for (const table of all('section:not([hidden]) > .scroll > table, section:not([hidden]) .source .scroll > table')) {
    if (!table.querySelector('th button')) new Table(/** @type {HTMLTableElement} */ (table));
  }
  for (const tab of all('nav a')) tab.ariaCurrent = tab.getAttribute('href') === `#${view}` ? 'page' : null;
}

/**
 * Follows addresses such as `#tree?node=3`, which names a view, and `#finding-2`, which names an element.
 * @param {(name: string, details: URLSearchParams) => void} shown Is told of each, once its view is in sight.
 */
export function followAddress(shown) {
  const follow = () => {
    const [name, details] = location.hash.slice(1).split('?');
    const isView = all('nav a').some((tab) => tab.getAttribute('href') === `#${name}`);
    const target = isView ? null : document.getElementById(name);
    showView(isView ? name : (target?.closest('section')?.dataset.views?.split(' ')[0] ?? 'overview'));
    for (const marked of all('.target')) marked.classList.remove('target');
    if (target instanceof HTMLDetailsElement) target.open = true;
    target?.classList.add('target');
    if (target) target.scrollIntoView({ block: 'center' });
    else scrollTo(0, 0);
    shown(name, new URLSearchParams(details));
  };
  addEventListener('hashchange', follow);
  // A link to the present address changes nothing, so it sends no event.
  addEventListener(
    'click',
    (event) => targetOf(event, 'a')?.getAttribute('href') === location.hash && setTimeout(follow),
  );
  follow();
}
