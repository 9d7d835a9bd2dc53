#!/usr/bin/env node
// @ts-check
// Usage: page-shot PAGE.html OUT.png [SCRIPT]
//
// Opens PAGE from its file in headless Chromium and saves a screenshot of all of it.
// SCRIPT is JavaScript that runs here first, and what it returns is printed as JSON.
// It drives the page as a user would, through `user`: see user.cjs.
// Exits 1 if the page logs an error or asks for any other file, 2 on bad usage.
// Needs Node 20 and `chromium` on PATH.
'use strict';
const { pathToFileURL } = require('node:url');
const { withPage } = require('./chromium.cjs');
const { userOf } = require('./user.cjs');

const [WIDTH, HEIGHT, MAX_HEIGHT] = [1400, 900, 8000];
// A page with a script says when that has set it up.
const LOAD = `const isReady = () => location.protocol === 'file:' && document.readyState === 'complete'
    && (document.scripts.length === 0 || 'ready' in document.documentElement.dataset);
  return isReady() || new Promise((done) => setTimeout(() => done(false), 20));`;

/** @param {string} file @param {string} out @param {string} script */
async function main(file, out, script) {
  const url = pathToFileURL(file).href;
  /** @type {string[]} */
  const faults = [];
  /** @param {import('./chromium.cjs').Page} page */
  const use = async (page) => {
    page.on('Runtime.exceptionThrown', ({ exceptionDetails: it }) => faults.push(it.exception?.description ?? it.text));
    page.on('Runtime.consoleAPICalled', ({ args }) => faults.push(`it logged ${JSON.stringify(args)}`));
    page.on('Log.entryAdded', ({ entry }) => faults.push(entry.text));
    page.on(
      'Network.requestWillBeSent',
      ({ request }) => request.url === url || faults.push(`it asked for ${request.url}`),
    );
    for (const domain of ['Runtime', 'Log', 'Network']) await page.send(`${domain}.enable`, {});
    await page.resize(WIDTH, HEIGHT);
    await page.send('Page.navigate', { url });
    while (faults.length === 0 && !(await page.run(LOAD)));
    if (faults.length > 0) return;
    const user = userOf(page);
    console.log(
      JSON.stringify(
        (await new Function('user', 'require', `return (async () => {${script}\n})();`)(user, require)) ?? null,
      ),
    );
    await page.resize(WIDTH, Math.min(await page.run('return document.documentElement.scrollHeight;'), MAX_HEIGHT));
    await user.screenshot(out);
  };
  await withPage((_, response) => response.writeHead(404).end(), use);
  if (faults.length > 0) throw new Error(faults.join('\n'));
}

const [file, out, script = '', ...extra] = process.argv.slice(2);
if (!out || extra.length > 0) {
  console.error('usage: page-shot PAGE.html OUT.png [SCRIPT]');
  process.exit(2);
}
main(file, out, script).catch((error) => {
  console.error(`page-shot: ${error.message}`);
  process.exitCode = 1;
});
