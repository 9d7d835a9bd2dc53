// @ts-check
// What a user can do to a page, through the browser's own mouse and keyboard events.
'use strict';

/** The Windows key codes that Chromium needs to give these keys their usual effect. @type {Record<string, number>} */
const KEY_CODES = { Tab: 9, Enter: 13, Escape: 27, ArrowLeft: 37, ArrowUp: 38, ArrowRight: 39, ArrowDown: 40 };

/** @param {import('./chromium.cjs').Page} page */
exports.userOf = (page) => {
  const settle = () => page.run('for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame);');
  /** Statements that set `found` to the visible elements that match, and that have `text` in them. @param {string} selector @param {string} text */
  const find = (selector, text = '') => `const found = [...document.querySelectorAll(${JSON.stringify(selector)})]
    .filter((it) => it.checkVisibility() && it.textContent.includes(${JSON.stringify(text)}));`;
  /** Scrolls to the first such element. @param {string} selector @param {string} [text] @returns {Promise<DOMRect>} */
  const box = (selector, text) =>
    page.run(`${find(selector, text)}
      if (!found[0]) throw new Error(${JSON.stringify(`nothing visible matches ${selector} ${text ?? ''}`)});
      found[0].scrollIntoView({ block: 'center' });
      return found[0].getClientRects()[0].toJSON();`);
  /** @param {string} type @param {number} x @param {number} y */
  const mouse = (type, x, y) =>
    page.send('Input.dispatchMouseEvent', {
      type,
      x,
      y,
      button: type === 'mouseMoved' ? 'none' : 'left',
      clickCount: 1,
    });
  const user = {
    /** Runs statements in the page. */
    run: page.run,
    send: page.send,
    resize: page.resize,
    /** The text of each visible element that matches. @param {string} selector @returns {Promise<string[]>} */
    texts: (selector) => page.run(`${find(selector)} return found.map((it) => it.textContent);`),
    /** The cells of each visible row that matches. @param {string} selector @returns {Promise<string[][]>} */
    rows: (selector) =>
      page.run(`${find(selector)} return found.map((row) => [...row.cells].map((it) => it.textContent));`),
    /** @param {string} selector @param {string} [text] */
    async click(selector, text) {
      const { x, y, width, height } = await box(selector, text);
      for (const type of ['mousePressed', 'mouseReleased']) await mouse(type, x + width / 2, y + height / 2);
      await settle();
    },
    /** Drags, or only points, between places in an element, given as shares of its size. @param {string} selector @param {number[]} from @param {number[]} [to] */
    async drag(selector, from, to) {
      const { x, y, width, height } = await box(selector);
      const steps = to ? { mousePressed: from, mouseMoved: to, mouseReleased: to } : { mouseMoved: from };
      for (const [type, [across, down]] of Object.entries(steps))
        await mouse(type, x + across * width, y + down * height);
      await settle();
    },
    /** @param {string[]} keys */
    async press(...keys) {
      for (const key of keys) {
        const text = key === 'Enter' ? '\r' : key.length === 1 ? key : undefined;
        await page.send('Input.dispatchKeyEvent', {
          type: text ? 'keyDown' : 'rawKeyDown',
          key,
          text,
          windowsVirtualKeyCode: KEY_CODES[key],
        });
        await page.send('Input.dispatchKeyEvent', { type: 'keyUp', key, windowsVirtualKeyCode: KEY_CODES[key] });
      }
      await settle();
    },
    /** Clicks a field, and types. @param {string} selector @param {string} text */
    async type(selector, text) {
      await user.click(selector);
      await user.press(...text);
    },
    /** @param {string} out */
    async screenshot(out) {
      await settle();
      await page.screenshot(out);
    },
  };
  return user;
};
