#!/usr/bin/env node
// @ts-check
// Usage: perfetto-open OUT.png SCRIPT WEFT open FILE...
//
// Runs `weft open` with a local copy of Perfetto's UI, follows its link in headless
// Chromium and saves a screenshot. SCRIPT is JavaScript to run in the page once the
// trace has loaded, and what it returns is printed as JSON. The UI fetches only
// from port 9001, so run this in a network namespace of its own.
// Exits 1 on errors, 2 on bad usage.
// Needs Node 20, `chromium` on PATH and, on first use, pip.
'use strict';
const { spawn } = require('node:child_process');
const { once } = require('node:events');
const { withPage } = require('./chromium.cjs');
const { INDEX, serveUi, show } = require('./perfetto-ui.cjs');

const PORT = 9001;

/** @param {string} out @param {string} script @param {string[]} command */
async function main(out, script, [program, ...args]) {
  /** @param {import('./chromium.cjs').Page} page */
  const follow = async (page) => {
    const weft = spawn(program, [...args, '--no-browser', '--ui', page.origin], {
      stdio: ['ignore', 'pipe', 'inherit'],
    });
    const exited = once(weft, 'exit');
    try {
      const [link] = await Promise.race([once(weft.stdout.setEncoding('utf8'), 'data'), exited]);
      if (typeof link !== 'string') throw new Error('weft printed no link');
      await show(page, INDEX + new URL(link.trim()).hash, script, out);
      if ((await exited)[0] !== 0) throw new Error('weft failed');
    } finally {
      weft.kill();
    }
  };
  await withPage(serveUi(), follow, PORT);
}

const [out, script, ...command] = process.argv.slice(2);
if (command.length === 0) {
  console.error('usage: perfetto-open OUT.png SCRIPT WEFT open FILE...');
  process.exit(2);
}
main(out, script, command).catch((error) => {
  console.error(`perfetto-open: ${error.message}`);
  process.exitCode = 1;
});
