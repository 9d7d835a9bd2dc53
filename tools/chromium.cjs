// @ts-check
// Drives one page in headless Chromium, which can reach nothing but a server of the caller's own.
'use strict';
const { spawn } = require('node:child_process');
const { EventEmitter, once } = require('node:events');
const fs = require('node:fs');
const http = require('node:http');
const os = require('node:os');
const path = require('node:path');

const TIMEOUT_MS = 300_000;

/**
 * @typedef {object} Page
 * @property {(path: string) => Promise<void>} open Navigates to a path of the server.
 * @property {(body: string) => Promise<any>} run Runs statements in the page and returns what they return.
 * @property {(width: number, height: number) => Promise<void>} resize
 * @property {(out: string) => Promise<void>} screenshot
 * @property {(method: string, params: object) => Promise<any>} send Sends the page any DevTools command.
 * @property {(method: string, listener: (params: any) => void) => void} on Listens for a DevTools event.
 * @property {string} origin The server's.
 */

/** @typedef {(path: string, response: import('node:http').ServerResponse) => unknown} Handler */

/**
 * Starts the server. It is also the browser's proxy and it forwards
 * nothing, which blocks every other host and every other local port.
 * @param {Handler} handle @returns {Promise<string>} The origin.
 */
async function serve(handle) {
  const server = http.createServer((request, response) => {
    const url = new URL(request.url ?? '', origin);
    if (url.origin === origin) handle(url.pathname, response);
    else response.destroy();
  });
  await once(server.listen(0, '127.0.0.1').unref(), 'listening');
  const origin = `http://127.0.0.1:${/** @type {import('node:net').AddressInfo} */ (server.address()).port}`;
  return origin;
}

/**
 * Returns a function that sends one DevTools command at a time over the browser's pipes.
 * @param {import('node:child_process').ChildProcess} browser @param {EventEmitter} events Gets the browser's events.
 * @returns {(method: string, params: object, sessionId?: string) => Promise<any>}
 */
function devTools(browser, events) {
  const [stderr, input, output] = /** @type {import('node:stream').Duplex[]} */ (browser.stdio.slice(2));
  let [unread, log] = ['', ''];
  stderr.on('data', (text) => (log += text));
  output.setEncoding('utf8').on('data', (text) => {
    const messages = (unread + text).split('\0');
    unread = messages.pop() ?? '';
    for (const message of messages.map((json) => JSON.parse(json))) {
      if (message.id) output.emit('reply', message);
      else events.emit(message.method, message.params);
    }
  });
  for (const pipe of [input, output]) pipe.on('error', () => {}); // `gone` reports a dead browser.
  const gone = once(browser, 'close').then(() => ({ error: { message: `Chromium exited or timed out\n${log}` } }));
  return async (method, params, sessionId) => {
    input.write(`${JSON.stringify({ id: 1, method, params, sessionId })}\0`);
    const reply = await Promise.race([new Promise((resolve) => output.once('reply', resolve)), gone]);
    if (reply.error) throw new Error(`${method}: ${reply.error.message}`);
    return reply.result;
  };
}

/**
 * Gives `use` a page whose requests `handle` answers.
 * @param {Handler} handle @param {(page: Page) => Promise<void>} use
 * @param {number} [port] A port on 127.0.0.1 that the page may reach too.
 */
exports.withPage = async (handle, use, port) => {
  const origin = await serve(handle);
  const profile = fs.mkdtempSync(path.join(os.tmpdir(), 'weft-chromium-'));
  const flags = [
    ...['--headless', '--disable-gpu', '--remote-debugging-pipe', `--user-data-dir=${profile}`],
    ...['--disable-background-networking', '--disable-component-update', '--disable-sync', '--no-first-run'],
    ...[
      `--proxy-server=${origin}`,
      `--proxy-bypass-list=<-loopback>${port ? `;127.0.0.1:${port}` : ''}`,
      '--disable-quic',
    ],
    '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1',
    ...(process.getuid?.() === 0 ? ['--no-sandbox'] : []),
  ];
  const browser = spawn('chromium', flags, { stdio: ['ignore', 'ignore', 'pipe', 'pipe', 'pipe'] });
  // Chromium's children share its stderr, so 'close' means that all have left the profile.
  const closed = new Promise((resolve) => browser.on('close', resolve));
  setTimeout(() => browser.kill(), TIMEOUT_MS).unref();
  try {
    await once(browser, 'spawn');
    const events = new EventEmitter();
    const send = devTools(browser, events);
    const { targetId } = await send('Target.createTarget', { url: 'about:blank' });
    const { sessionId } = await send('Target.attachToTarget', { targetId, flatten: true });
    await use({
      origin,
      send: (method, params) => send(method, params, sessionId),
      on: (method, listener) => events.on(method, listener),
      open: (path) => send('Page.navigate', { url: origin + path }, sessionId),
      async run(body) {
        const params = { expression: `(async () => {${body}\n})()`, awaitPromise: true, returnByValue: true };
        const { result, exceptionDetails } = await send('Runtime.evaluate', params, sessionId);
        if (exceptionDetails) throw new Error(exceptionDetails.exception?.description ?? result.value);
        return result.value;
      },
      resize: (width, height) =>
        send('Emulation.setDeviceMetricsOverride', { width, height, deviceScaleFactor: 1, mobile: false }, sessionId),
      async screenshot(out) {
        fs.writeFileSync(out, (await send('Page.captureScreenshot', {}, sessionId)).data, 'base64');
      },
    });
  } finally {
    browser.kill();
    await closed;
    fs.rmSync(profile, { recursive: true, force: true });
  }
};
