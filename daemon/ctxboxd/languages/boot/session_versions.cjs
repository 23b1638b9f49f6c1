// A module hook for sessions on Node, which never unloads an ES module. It reports each of the user's files that is
// imported, and gives one that has been unloaded a new URL.
"use strict";
const { receiveMessageOnPort } = require("worker_threads");
const { fileURLToPath } = require("url");
let port, versions = new Map();

exports.initialize = (data) => {
  port = data.port;
};

exports.resolve = (specifier, context, next) => {
  const versioned = (result) => {
    if (!result.url.startsWith("file:") || result.url.includes("/node_modules/")) return result;
    for (let news; (news = receiveMessageOnPort(port)); ) versions = news.message;
    const file = fileURLToPath(result.url);
    port.postMessage([file, context.parentURL?.startsWith("file:") && fileURLToPath(context.parentURL)]);
    if (!versions.has(file)) return result;
    const url = new URL(result.url);
    url.searchParams.set("version", versions.get(file));
    return { ...result, url: url.href };
  };
  const result = next(specifier, context);
  if (![...context.conditions].includes("import")) return result;
  return result instanceof Promise ? result.then(versioned) : versioned(result);
};
