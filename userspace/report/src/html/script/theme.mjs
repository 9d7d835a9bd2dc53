// Light or dark: as the system has it, until the reader chooses.

import { all, button } from './dom.mjs';

/** Adds the switch. The document gets a `theme` event at each change. */
export function offerThemes() {
  const [system, root] = [matchMedia('(prefers-color-scheme: dark)'), document.documentElement];
  const use = (/** @type {boolean} */ isDark) => {
    root.dataset.theme = isDark ? 'dark' : 'light';
    toggle.textContent = isDark ? 'Light' : 'Dark';
    document.dispatchEvent(new Event('theme'));
  };
  const toggle = button('', () => use(root.dataset.theme !== 'dark'));
  all('nav')[0].append(toggle);
  system.addEventListener('change', () => use(system.matches));
  use(system.matches);
}
