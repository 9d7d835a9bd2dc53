#!/usr/bin/env node
// @ts-check
// Usage: perfetto-shot TRACE OUT.png [SCRIPT]
//
// Opens TRACE in Perfetto's UI in headless Chromium, expands the track groups
// and saves a screenshot. SCRIPT is JavaScript to run in the page before that,
// such as "app.trace.selection.selectSqlEvent('slice', 7)" to show a slice's
// flow arrows. Exits 1 on errors, 2 on bad usage.
// Needs Node 20, `chromium` on PATH and, on first use, pip.
'use strict';
const fs = require('node:fs');
const { withPage } = require('./chromium.cjs');
const { INDEX, serveUi, show } = require('./perfetto-ui.cjs');

const EXPAND = `app.commands.runCommand('dev.perfetto.ExpandAllGroups');`;

/** @param {string} trace @param {string} out @param {string} script */
async function main(trace, out, script) {
  if (!fs.statSync(trace).isFile()) throw new Error(`${trace} is not a file`);
  await withPage(serveUi(trace), (page) => show(page, INDEX, EXPAND + script, out));
}

const [trace, out, script = '', ...extra] = process.argv.slice(2);
if (!out || extra.length > 0) {
  console.error('usage: perfetto-shot TRACE OUT.png [SCRIPT]');
  process.exit(2);
}
main(trace, out, script).catch((error) => {
  console.error(`perfetto-shot: ${error.message}`);
  process.exitCode = 1;
});
