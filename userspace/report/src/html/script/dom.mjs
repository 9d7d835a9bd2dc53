// Makes and finds elements. A string is always added as text, so no name from a trace becomes markup.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Record<string, string | number | boolean>} attributes @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children);
  return made;
}

/** @param {string} text @param {() => void} act @param {string} title */
export function button(text, act, title = '') {
  const made = element('button', { type: 'button', title }, text);
  made.addEventListener('click', act);
  return made;
}

/** @param {string} label @param {(text: string) => void} changed Gets the text in lower case. */
export function searchBox(label, changed) {
  const box = element('input', { type: 'search', placeholder: label, 'aria-label': label });
  box.addEventListener('input', () => changed(box.value.trim().toLowerCase()));
  return box;
}

/** @param {string} selector @param {ParentNode} within @returns {HTMLElement[]} */
export function all(selector, within = document) {
  return [.../** @type {NodeListOf<HTMLElement>} */ (within.querySelectorAll(selector))];
}

/** The nearest element around an event's target that matches. @param {Event} event @param {string} selector */
export function targetOf(event, selector) {
  return /** @type {HTMLElement | null} */ (/** @type {Element} */ (event.target).closest(selector));
}

/** Runs the function of each key that is pressed in `target`. @param {HTMLElement} target @param {Record<string, (event: KeyboardEvent) => void>} keys */
export function onKeys(target, keys) {
  target.addEventListener('keydown', (event) => {
    if (!Object.hasOwn(keys, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key](event);
  });
}

/** A bar with a part for each category, on a scale up to `whole`. @param {ArrayLike<number>} times @param {number} whole */
export function stackedBar(times, whole) {
  const parts = Array.from(times, (ns, category) => {
    return ns > 0 ? element('i', { class: `category-${category}`, style: `flex-basis:${(100 * ns) / whole}%` }) : '';
  });
  return element('span', { class: 'stack' }, ...parts);
}

/** A square in the colour of a category. @param {number} category */
export function swatch(category) {
  return element('i', { class: `swatch category-${category}` });
}
