// Sends Node's HTTP through the sandbox's proxy, on versions that ignore the proxy variables.
"use strict";
if (!process.versions.bun && !process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  const net = require("net");
  const proxy = { host: "127.0.0.1", port: Number(new URL(process.env.CTXBOX_PROXY).port) };
  const direct = (process.env.NO_PROXY || "").split(",");

  const dial = (host, port, secure, options, done) => {
    const wrap = (socket) =>
      secure ? require("tls").connect({ servername: net.isIP(host) ? "" : host, ...options, host, socket }) : socket;
    if (direct.includes(host.replace(/[[\]]/g, ""))) return done(null, wrap(net.connect(port, host.replace(/[[\]]/g, ""))));
    // The proxy reads a plain request's Host header, so only TLS needs a tunnel.
    if (!secure) return done(null, net.connect(proxy));
    require("http")
      .request({ ...proxy, method: "CONNECT", path: `${host}:${port}`, agent: false })
      .on("connect", ({ statusCode }, socket) =>
        statusCode === 200 ? done(null, wrap(socket)) : done(new Error(`proxy refused ${host}:${port}`), socket.destroy() && null))
      .on("error", done)
      .end();
  };

  for (const scheme of ["http", "https"]) {
    require(scheme).globalAgent.createConnection = (options, done) =>
      options.socketPath ? net.connect(options.socketPath) : void dial(options.host, options.port, scheme === "https", options, done);
  }

  const original = globalThis.fetch;
  let dispatcher;
  const connect = ({ hostname, port, protocol }, done) => {
    const secure = protocol === "https:";
    dial(hostname, Number(port) || (secure ? 443 : 80), secure, {}, (error, socket) =>
      error ? done(error) : socket.once(secure ? "secureConnect" : "connect", () => done(null, socket)).once("error", done));
  };
  if (original) {
    globalThis.fetch = (input, init) => {
      new Headers(); // Loads Node's own HTTP client, which then publishes its dispatcher.
      dispatcher ??= new globalThis[Symbol.for("undici.globalDispatcher.1")].constructor({ connect, pipelining: 0 });
      return original(input, { dispatcher, ...init });
    };
  }
}
