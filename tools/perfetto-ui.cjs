// @ts-check
// Serves Perfetto's UI to headless Chromium, and waits for it.
'use strict';
const fs = require('node:fs');
const path = require('node:path');
const { perfettoDist } = require('./perfetto-dist.cjs');

const [WIDTH, HEIGHT] = [1600, 1000];
const MAX_HEIGHT = 4000; // The viewport grows up to this to fit the tracks.
/** @type {Record<string, string>} */
const MIME = { '.html': 'text/html', '.js': 'text/javascript', '.css': 'text/css' };

// These run in the page. The UI reports load errors and crashes in a dialog.
const CHECK = `{ const dialog = document.querySelector('.pf-modal-dialog'); if (dialog) throw dialog.innerText; }`;
const LOAD = `while (!window.app?.trace || app.isLoadingTrace) { await new Promise((r) => setTimeout(r, 100)); ${CHECK} }`;
const SETTLE = `raf.scheduleFullRedraw(); await waitForPerfettoIdle(500); ${CHECK}`;
const HIDDEN_HEIGHT = `const tracks = document.querySelector('[class*=scrolling-track-tree]');
  return tracks ? tracks.scrollHeight - tracks.clientHeight : 0;`;

/** The address of the UI on its server, with no analytics or cookie notice. */
exports.INDEX = '/index.html?testing=1';

/** Serves the UI, which then opens `trace` by itself if there is one. @param {string} [trace] @returns {import('./chromium.cjs').Handler} */
exports.serveUi = (trace) => {
  const dist = perfettoDist();
  return (name, response) => {
    // This build of the UI opens /localtrace if /vizviewer_info answers.
    if (trace && name === '/vizviewer_info') return response.end('{}');
    const file = trace && name === '/localtrace' ? trace : path.join(dist, name === '/' ? 'index.html' : name);
    response.setHeader('Content-Type', MIME[path.extname(file)] ?? 'application/octet-stream');
    fs.createReadStream(file)
      .on('error', () => response.writeHead(404).end())
      .pipe(response);
  };
};

/**
 * Opens `address`, runs `script` once the trace has loaded, prints what that returns as JSON, and saves a screenshot.
 * @param {import('./chromium.cjs').Page} page @param {string} address @param {string} script @param {string} out
 */
exports.show = async (page, address, script, out) => {
  await page.resize(WIDTH, HEIGHT);
  await page.open(address);
  for (const step of [LOAD, SETTLE]) await page.run(step);
  console.log(JSON.stringify((await page.run(script)) ?? null));
  await page.run(SETTLE);
  await page.resize(WIDTH, Math.min(HEIGHT + (await page.run(HIDDEN_HEIGHT)), MAX_HEIGHT));
  await page.run(SETTLE);
  await page.screenshot(out);
};
