"""Before version 22.21, Node's `fetch` cannot be told of a proxy. NODE_OPTIONS loads a script that can."""

SCRIPT = r"""'use strict';
// Sends `fetch` through the proxy that the environment names. It loads nothing until the first call.
const { env } = process;
const plainFetch = globalThis.fetch;

if (process.allowedNodeEnvironmentFlags.has('--use-env-proxy')) {
  // This Node does so itself, but may warn that it is an experiment.
  const { emit } = process;
  process.emit = function (name, detail) {
    const isThatWarning = name === 'warning' && detail && detail.code === 'UNDICI-EHPA';
    return isThatWarning ? false : emit.apply(this, arguments);
  };
} else if (plainFetch && env.NODE_USE_ENV_PROXY === '1') {
  const twins = new WeakMap();
  globalThis.fetch = async function fetch(input, init) {
    new Headers(); // Loads Node's HTTP client, which then has a global agent.
    const agent = globalThis[Symbol.for('undici.globalDispatcher.1')];
    const isChosen = (init && init.dispatcher) || !agent || !/^_?Agent$/.test(agent.constructor.name);
    if (isChosen) return plainFetch(input, init);
    if (!twins.has(agent)) twins.set(agent, twinOf(agent));
    const dispatcher = twins.get(agent);
    if (input instanceof Request) return plainFetch(new Request(input, init), { dispatcher });
    return plainFetch(input, Object.create(init || null, { dispatcher: { value: dispatcher } }));
  };
}

// An agent with the same options, whose connections go through the proxy.
function twinOf(agent) {
  const key = Object.getOwnPropertySymbols(agent).find((symbol) => symbol.description === 'options');
  const options = agent[key] || {};
  if (typeof options.connect === 'function') return agent;
  const connect = (target, done) => open(target, options.connect).then((socket) => done(null, socket), done);
  return new agent.constructor({ ...options, connect });
}

async function open({ protocol, hostname, port, servername }, options = {}) {
  const net = require('net');
  const { once } = require('events');
  const isSecure = protocol === 'https:';
  const host = hostname.replace(/^\[|\]$/g, '');
  port = Number(port) || (isSecure ? 443 : 80);
  const proxy = variable(isSecure ? 'https_proxy' : 'http_proxy');
  let socket;
  if (proxy.startsWith('http://') && !options.socketPath && !isDirect(host, port)) {
    socket = await tunnel(new URL(proxy), net.isIPv6(host) ? `[${host}]:${port}` : `${host}:${port}`);
  } else {
    socket = net.connect(options.socketPath ? { path: options.socketPath } : { ...options, host, port });
    await once(socket, 'connect');
  }
  socket.setNoDelay(true);
  if (!isSecure) return socket;
  servername = options.servername || servername || (net.isIP(host) ? undefined : host);
  socket = require('tls').connect({ ...options, socket, host, servername, ALPNProtocols: ['http/1.1'] });
  await once(socket, 'secureConnect');
  return socket;
}

async function tunnel(proxy, path) {
  const headers = { host: path };
  if (proxy.username) {
    const login = decodeURIComponent(`${proxy.username}:${proxy.password}`);
    headers['proxy-authorization'] = `Basic ${Buffer.from(login).toString('base64')}`;
  }
  const request = require('http').request(proxy.origin, { method: 'CONNECT', path, headers, agent: false });
  const [response, socket] = await require('events').once(request.end(), 'connect');
  if (response.statusCode === 200) return socket;
  socket.destroy();
  throw new Error(`the proxy answered ${response.statusCode} for ${path}; the sandbox's log says why`);
}

function isDirect(host, port) {
  return variable('no_proxy').toLowerCase().split(/[\s,]+/).some((entry) => {
    if (entry === '127.0.0.0/8') return /^127(\.\d+){3}$/.test(host);
    const name = entry.replace(/^\*?\./, '');
    return name === '*' || name === `${host}:${port}` || (name && `.${host}`.endsWith(`.${name}`));
  });
}

function variable(name) {
  return env[name] || env[name.toUpperCase()] || '';
}
"""
